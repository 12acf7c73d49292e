"""The shim's part in `exec` and `run -it`. It moves no bytes: it hands the agent a terminal, or pipes.

door.py           the socket on which the agent asks, and what happens when nobody is attached
console.py        a terminal or pipes, and the few bytes that the two say about them
enter.py          the process that starts one command of `exec`, and waits for it
in_container.py   the same command, through the container's engine
"""
