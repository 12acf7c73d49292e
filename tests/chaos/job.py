"""A real job, which keeps its own record: job.py FOLDER SECONDS BEHAVIOUR [NODE].

It appends a line to FOLDER/marks when it starts, while it runs and when it ends, since SIGKILL gives no warning. It
also takes a lock on its replica and on each of its GPUs, and records any that another process has.

A `flaky` job fails its first attempt, a `broken` one fails them all, and a `stubborn` one ignores SIGTERM. With NODE, a
first attempt on that node runs until it is stopped.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

FAILURE = 7
_TICK_S = 0.25


def main(folder, seconds, behaviour, stays_on=None):
    folder, env = Path(folder), os.environ
    job, replica, node = env["APPORTION_JOB"], int(env["APPORTION_REPLICA"]), env["APPORTION_NODE"]
    gpus = [int(gpu) for gpu in env["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    who = {"job": job, "replica": replica, "attempt": env["APPORTION_ATTEMPT"], "pid": os.getpid(), "node": node}
    marks = os.open(folder / "marks", os.O_WRONLY | os.O_APPEND)

    def mark(what, **more):
        os.write(marks, f"{json.dumps({'what': what, 'time': time.time(), **who, 'gpus': gpus, **more})}\n".encode())

    def lock(name, mode):
        try:
            fcntl.flock(os.open(folder / "locks" / name, os.O_RDWR | os.O_CREAT), mode | fcntl.LOCK_NB)
        except BlockingIOError:
            mark("clash", over=name)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    is_first = not (folder / "locks" / f"{job}.{replica}").exists()
    mark("start")
    lock(f"{job}.{replica}", fcntl.LOCK_EX)
    for gpu in gpus:
        lock(f"{node}.gpu{gpu}", fcntl.LOCK_SH if "SHARES_ITS_GPU" in env else fcntl.LOCK_EX)

    status = FAILURE if behaviour == "broken" or (behaviour == "flaky" and is_first) else 0
    until_s = time.monotonic() + float("inf" if is_first and node == stays_on else seconds)
    while (left_s := until_s - time.monotonic()) > 0 and (folder / "running").exists():
        if signal.sigtimedwait([signal.SIGTERM], min(left_s, _TICK_S)) and behaviour != "stubborn":
            status = 128 + signal.SIGTERM
            break
        mark("alive")
    mark("end", status=status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
