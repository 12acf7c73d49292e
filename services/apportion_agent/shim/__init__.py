"""The parent of one attempt's processes, which outlives the agent.

It confines the job as its folder's spec says, keeps its output, and takes orders on stdin, one byte each. As a
subreaper it inherits every orphan of the job, so once it has no children the job is gone. Only then does it clean up
and write the folder's `end`: the event (`finished`, `exited` or `lost`), the exit code and a message.

The lease is a file with a time on CLOCK_BOOTTIME. If the agent lets that time pass, the shim stops the job by itself.

Every job waits for this package to load, so it imports little, and nothing from outside the standard library.
"""
