"""How a shell in a job feels: the time from a key to its echo, through the real command on a real terminal."""

import asyncio
import os
import select
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter, sleep

from apportion import home
from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import ApportionError
from apportion.model import Output
from apportion_bench.timings import machine
from apportion_ops.supervisor import AGENT, Component, Supervisor, services
from apportion_ops.temporary_cluster import temporary_components

_APPORTION = sys.executable, "-m", "apportion_cli"
_NAME, _PROMPT = "bench", b"ready> "
_BETWEEN_KEYS_S = 0.02
_KEYS_PER_LINE = 40
_ERASE_LINE = b"\x15"
_TIMEOUT_S = 60
_BULK_BYTES = 256 << 20


class Figures(Output):
    keys: int
    echo_p50_ms: float
    echo_p99_ms: float
    echo_max_ms: float
    exec_ms: float
    output_mib_per_second: float


async def measure(keys: int) -> Figures:
    """The cluster is private, with this machine as its one node. Its jobs run as the user of this process."""
    with temporary_components([]):
        settings = Path(home.home(), "agent.yaml")
        settings.write_text(f"{{user: {os.geteuid()}, containerEngine: none, pressure: {{load: 0, disk: 0}}}}")
        arguments = ["agent", "--stop-jobs-on-exit", "--name", _NAME, "--config", str(settings)]
        components = [*services("cpu"), Component(AGENT, arguments, f"agent.{_NAME}")]
        async with Supervisor.running(components, any_port=True), Client.connect() as client:
            job = Job(name=_NAME, queue=_NAME, command=["sleep", "3600"], resources={"cpu": "50%"})
            await client.apply(Cluster(queues=[Queue(name=_NAME)], jobs=[job]))
            echoes = await asyncio.to_thread(_echoes_ms, keys)
            starts = []
            for _ in range(20):
                started_s = perf_counter()
                await client.exec(_NAME, ["true"])
                starts.append(1000 * (perf_counter() - started_s))
            rate = await asyncio.to_thread(_output_rate)
    return Figures(
        keys=keys,
        echo_p50_ms=statistics.median(echoes),
        echo_p99_ms=statistics.quantiles(echoes, n=100, method="inclusive")[98],
        echo_max_ms=max(echoes),
        exec_ms=statistics.median(starts),
        output_mib_per_second=rate,
    )


def lines(it: Figures) -> list[str]:
    return [
        f"a key is echoed in p50 {it.echo_p50_ms:.1f} ms, p99 {it.echo_p99_ms:.1f} ms, at most {it.echo_max_ms:.1f} ms "
        f"({it.keys} keys, typed into bash under `apportion run -it`)",
        f"`Client.exec` runs `true` in {it.exec_ms:.0f} ms",
        f"`apportion exec` passes on {it.output_mib_per_second:,.0f} MiB of output a second",
        f"Machine: {machine()}.",
    ]


def _echoes_ms(keys: int) -> list[float]:
    """The local terminal is raw by the time of the prompt, so each echo is that of the job's bash."""
    near, far = os.openpty()
    run = "run", "-q", _NAME, "-it", "-e", f"PS1={_PROMPT.decode()}", "--", "bash", "--norc"
    times = []
    with subprocess.Popen([*_APPORTION, *run], stdin=far, stdout=far, stderr=far, start_new_session=True) as command:
        try:
            _read_until(near, _PROMPT)
            for number in range(1, keys + 1):
                sleep(_BETWEEN_KEYS_S)
                typed_s = perf_counter()
                os.write(near, b"z")
                _read_until(near, b"z")
                times.append(1000 * (perf_counter() - typed_s))
                if not number % _KEYS_PER_LINE:
                    os.write(near, _ERASE_LINE)
        finally:
            command.terminate()
    for descriptor in (near, far):
        os.close(descriptor)
    return times


def _read_until(terminal: int, wanted: bytes) -> None:
    shown = b""
    while wanted not in shown:
        if not select.select([terminal], [], [], _TIMEOUT_S)[0]:
            raise ApportionError(f"the shell does not answer; it has shown {shown.decode(errors='replace')!r}")
        shown += os.read(terminal, 1 << 16)


def _output_rate() -> float:
    """From the first byte to the last, so that the command's start does not count."""
    command = *_APPORTION, "exec", _NAME, "--", "head", "-c", str(_BULK_BYTES), "/dev/zero"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        count, started_s = len(process.stdout.read(1)), perf_counter()
        while count < _BULK_BYTES and (data := process.stdout.read(min(1 << 20, _BULK_BYTES - count))):
            count += len(data)
        took_s = perf_counter() - started_s
    if count != _BULK_BYTES:
        raise ApportionError(f"exec passed on {count:,} of {_BULK_BYTES:,} bytes")
    return count / (1 << 20) / took_s
