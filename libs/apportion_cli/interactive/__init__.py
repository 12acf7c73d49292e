"""Lending this terminal, or these pipes, to a process in a job.

own_terminal.py   raw mode, the window's size, and copying both ways
attached.py       `run -it`: waiting for the job, and what becomes of it when either side goes
"""
