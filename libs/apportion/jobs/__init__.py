"""The small languages of a job's fields, such as the indices of an array. `cluster.py` checks jobs with these."""
