"""The parts of `job_output.JobOutput`.

attempts.py    which attempts a job or an array has, kept up to date
node_logs.py   reading their output from the agents
files.py       reading it from the job's output files, when an agent cannot give it
marks.py       saying whose output follows
"""
