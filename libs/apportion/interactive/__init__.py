"""The client's end of a stream into a job. `Process` and `Completed` are public, as `Client` returns them.

process.py      a command in a job, or the job's own, with its input and output
forwarding.py   a port on this machine that leads to one of a job's
"""

from apportion.interactive.process import Completed, Process

__all__ = ["Completed", "Process"]
