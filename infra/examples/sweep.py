"""A small sweep, and a job that follows it. It needs only a credential that may submit to the queue: sweep.py QUEUE."""

import secrets
import sys

from apportion.blocking import Client
from apportion.cluster import Array, Job
from apportion.errors import ApportionError

RATES = "0.1", "0.01", "0.001"
TRAIN = 'shift "$APPORTION_ARRAY_INDEX"; echo "trained at the rate $1"'


def main(queue: str) -> int:
    name = f"sweep-{secrets.token_hex(3)}"
    array = Array(indices=f"0-{len(RATES) - 1}", parallel=2)
    sweep = Job(name=name, queue=queue, array=array, command=["sh", "-c", TRAIN, "train", *RATES])
    report = Job(name=f"{name}-report", queue=queue, after=[name], command=["echo", "all runs have succeeded"])
    with Client.connect() as client:
        client.submit([sweep, report])  # From here on, the cluster needs this program no more.
        ended = client.wait(report.name)
        client.wait(sweep.name)  # If one run fails, the report is cancelled while others may still run.
        for job in client.jobs([sweep.name, report.name]):
            said = client.logs(job.name).data.decode().strip() if job.state == "succeeded" else job.reason
            print(f"{job.name} {job.state}: {said}")
    return ended.state != "succeeded"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        sys.exit(main(sys.argv[1]))
    except ApportionError as error:
        sys.exit(str(error))
