"""The commands that create and change jobs.

known.py       the stored jobs that a batch names
intake.py      checking new jobs
creation.py    adding jobs and arrays, and what they wait for
reruns.py      running ended jobs again
selection.py   which live jobs a command means
updates.py     update, pause, resume, requeue and cancel
gate_rows.py   storing and restoring the engine's gates
"""
