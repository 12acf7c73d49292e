"""`apportion explain`, for a job and for a queue."""
