"""Run a job and show its output, with any credential that may submit to the queue: submit.py QUEUE."""

import secrets
import sys

from apportion.blocking import Client
from apportion.cluster import Job
from apportion.errors import ApportionError


def main(queue: str) -> int:
    job = Job(name=f"hello-{secrets.token_hex(3)}", queue=queue, command=["echo", "hello"])
    with Client.connect() as client:
        client.submit(job)
        ended = client.wait(job.name)
        print(client.logs(job.name).data.decode(), end="")
    return ended.state != "succeeded"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        sys.exit(main(sys.argv[1]))
    except ApportionError as error:
        sys.exit(str(error))
