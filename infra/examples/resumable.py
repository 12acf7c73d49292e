"""A gang that counts in step, saves its place on SIGTERM, and goes on from there: resumable.py CHECKPOINT STEPS."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

checkpoint, steps = Path(sys.argv[1]), int(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def lead() -> None:
    with socket.create_server(("", master[1])) as server:
        peers = [server.accept()[0].makefile("rw") for _ in range(size - 1)]
    step = int(checkpoint.read_text()) if checkpoint.exists() else 0
    print(f"{size} replicas have met; starting at step {step}")
    try:
        while step < steps:
            for peer in peers:
                print(step, file=peer, flush=True)
            if not all(peer.readline() for peer in peers):
                sys.exit("a peer has gone")
            step += 1
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        checkpoint.with_suffix(".new").write_text(str(step))
        checkpoint.with_suffix(".new").replace(checkpoint)
        print(f"saved step {step}")


def follow() -> None:
    while (connection := socket.socket()).connect_ex(master):  # Rank 0 may not listen yet.
        time.sleep(0.1)
    with connection.makefile("rw") as leader:
        while step := leader.readline():
            time.sleep(0.1)  # The work.
            print("done", file=leader, flush=True)
            if int(step) == steps - 1:
                return
    sys.exit("rank 0 has gone")


signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
if rank == 0:
    lead()
else:
    follow()
