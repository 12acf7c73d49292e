"""The blocking client on a running cluster, and its example."""

import re
import signal
import subprocess
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest

from apportion.blocking import Client
from apportion.cluster import Job
from apportion.errors import BadInputError, NotFoundError, UnavailableError
from tests.support.paths import ROOT
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "infra" / "examples" / "sweep.py"


@pytest.fixture(scope="module")
def submitter(cluster):
    return cluster.json("credential", "issue", "a-team", "--role", "submitter", "--queue", "q")["url"]


def python(url, home, *arguments):
    """As on a machine that has nothing but the credential."""
    environment = {"APPORTION_NATS_URL": url, "APPORTION_HOME": str(home)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-W", "error", *arguments], env=environment, **pipes)


@pytest.mark.parametrize("is_owner", [True, False])
async def test_it_works_in_a_running_loop_as_in_a_notebook(cluster, submitter, is_owner):
    name = f"blocking-{is_owner}"
    with Client.connect(cluster.nats_url if is_owner else submitter) as client:
        client.submit(Job(name=name, queue="q", command=["echo", "hi"]))
        assert next(it for it in client.events(job=name, follow=True) if it.kind == "succeeded").subject == name
        assert (client.wait(name).state, client.logs(name).data) == ("succeeded", b"hi\n")
        with pytest.raises(NotFoundError):
            client.job("unknown")
    with pytest.raises(UnavailableError, match="has been closed"):
        client.jobs()
    assert "apportion-client" not in [it.name for it in threading.enumerate()]


def test_it_enters_a_job_and_forwards_a_port_between_its_calls(submitter):
    serve = f"echo page > page; exec {sys.executable} -u -m http.server --bind 127.0.0.1 $APPORTION_PORT_WEB"
    with Client.connect(submitter) as client:
        client.submit(Job(name="serves", queue="q", ports=["web"], command=["sh", "-c", serve]))
        wait_until(lambda: client.job("serves").state == "running" and client.logs("serves").data)
        assert client.exec("serves", ["cat"], stdin=b"in")[:2] == (0, b"in")
        with client.enter("serves", ["cat"], stdin=True) as process:
            process.write(b"typed")
            process.close_stdin()
            assert (list(process), process.exit_code) == ([("stdout", b"typed")], 0)
        with client.forward("serves", "web") as port, closing(HTTPConnection("127.0.0.1", port)) as browser:
            browser.request("GET", "/page")
            assert browser.getresponse().read() == b"page\n"
        client.cancel("serves")


def test_it_changes_jobs(submitter):
    with Client.connect(submitter) as client:
        client.submit(Job(name="changed", queue="q", paused=True, command=["true"]))
        client.update("changed", priority=7)
        client.resume("changed")
        assert client.wait("changed").priority == 7
        client.rerun("changed")
        assert client.wait("changed").run == 2


def test_a_bad_address_raises_at_once_and_leaves_no_thread():
    with pytest.raises(BadInputError, match="cannot use the address"):
        Client.connect("http://127.0.0.1")
    assert "apportion-client" not in [it.name for it in threading.enumerate()]


def test_a_program_that_is_interrupted_and_never_closes_it_ends_quietly(submitter, home):
    program = """
from apportion.blocking import Client
from apportion.cluster import Job
client = Client.connect()
client.submit(Job(name="never", queue="q", resources={"gpu": 64}, command=["true"]))
events = client.events(job="never", follow=True)
try:
    print(next(events).kind, flush=True)
    client.wait("never")
except KeyboardInterrupt:
    print(client.cancel("never").results[0].effect)
"""
    with python(submitter, home, "-c", program) as process:
        assert process.stdout.readline() == "submitted\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == ("cancelled\n", "")


def test_a_submitter_can_run_the_example(submitter, home):
    with python(submitter, home, EXAMPLE, "q") as process, python(submitter, home, EXAMPLE, "sim-a") as refused:
        printed, errors = process.communicate(timeout=60)
        assert "may not submit to queue 'sim-a'" in refused.communicate(timeout=60)[1]
    assert (process.returncode, errors, refused.returncode) == (0, "", 1)
    assert re.sub(r"sweep-\w+", "sweep", printed).splitlines() == [
        *(f"sweep.{index} succeeded: trained at the rate {10 ** -(index + 1)}" for index in range(3)),
        "sweep-report succeeded: all runs have succeeded",
    ]
