"""Two people in one queue, with real Unix accounts, on a root agent.

Their commands run with their folder and environment, but as root, since they may be unable to reach the tests' Python.
The cluster never learns who runs a command: it goes by the credential.
"""

import json
import subprocess
from types import SimpleNamespace

import pytest

from apportion import subjects
from apportion.callers import as_user
from apportion.client import Client
from apportion.errors import BadInputError, ForbiddenError
from apportion.wire import transport
from apportion_protocol import log_messages
from apportion_protocol.bodies import encode
from tests.e2e.access.conftest import NODE
from tests.e2e.access.test_roles import connected_with_errors, settle
from tests.support.unix_accounts import SYSTEM_PYTHON, unix_accounts
from tests.support.up import APPORTION
from tests.support.waiting import wait_until

SCRIPT = """
import getpass, os, pathlib, sys, mylib
pathlib.Path("result").write_text(mylib.OWNER)
print(os.getuid(), getpass.getuser(), sys.prefix, os.getcwd(), os.environ["HOME"], os.environ["TOKEN"])
"""


class Person:
    """Has logged in, and has a script and an active virtual environment with a library that nobody else has."""

    def __init__(self, up, account, *options):
        self.account, self.name, self.folder = account, account.name, account.home / "project"
        self.secret = f"s3cret-of-{account.name}"
        issue = "credential", "issue", f"{self.name}-laptop", "--role", "submitter", "--queue", "vision"
        self.url = up.json(*issue, "--user", self.name, *options)["url"]
        setup = """
            mkdir -m 700 project && cat >project/train.py && "$0" -m venv --without-pip venv &&
            echo "OWNER = '$USER'" >"$(echo venv/lib/*/site-packages)/mylib.py"
        """
        assert not account.run("sh", "-c", setup, SYSTEM_PYTHON, input=SCRIPT).returncode
        self._env = {"HOME": str(account.home), "PATH": f"{account.home}/venv/bin:/usr/bin:/bin", "TOKEN": self.secret}
        self.cli("login", input=self.url)

    def cli(self, *arguments, status=0, **options):
        done = subprocess.run(
            [*APPORTION, *arguments], cwd=self.folder, env=self._env, capture_output=True, text=True, **options
        )
        assert done.returncode == status, done.stderr
        return done


@pytest.fixture(scope="module")
def lab(guarded):
    """Ann's job `private` runs, with her secret in its command, its variables and its output."""
    with unix_accounts() as add:
        ann, bob = Person(guarded, add("ann")), Person(guarded, add("bob"))
        line = "run", "-d", "--name", "private", "--output-file", "%j.out"
        ann.cli(*line, "--", "sh", "-c", f"echo $$ {ann.secret}; sleep 600; :")
        pid = wait_until(lambda: ann.cli("logs", "private").stdout).split()[0]
        [attempt] = guarded.json("history", "--job", "private")
        yield SimpleNamespace(ann=ann, bob=bob, add=add, pid=pid, allocation=attempt["id"])
        guarded.cli("cancel", "private")
        guarded.cli("wait", "private", check=False)


@pytest.fixture
def untouched(guarded, lab):
    yield
    assert [it["outcome"] for it in guarded.json("history", "--job", "private")] == [None]


@pytest.mark.parametrize("who", ["ann", "bob"])
def test_each_runs_a_script_from_their_own_folder_and_owns_its_output(lab, who):
    person = getattr(lab, who)
    account, result = person.account, person.folder / "result"
    printed = person.cli("run", "--", "python", "train.py").stdout.split()
    expected = account.uid, account.name, account.home / "venv", person.folder, account.home, person.secret
    assert printed == list(map(str, expected))
    assert (result.read_text(), result.stat().st_uid, result.stat().st_gid) == (account.name, account.uid, account.gid)


def test_the_command_line_gives_bob_nothing_of_anns(lab, untouched, elsewhere, call):
    with elsewhere(lab.bob.url):
        for line in "logs private", "cancel private", "delete job private":
            assert f"belongs to {lab.ann.name}" in call(*line.split(), status=2).err
        assert "belongs to" in call("run", "--name", "private", "--", "true", status=2).err
        assert "only an admin may name another" in call("run", "--user", lab.ann.name, "--", "true", status=2).err
        for line in "get jobs private", "history", "events", "snapshot --show-env", "explain job private", "actions":
            shown = call(*line.split(), "-o", "json").out
            assert "private" in shown
            assert lab.ann.secret not in shown, line
    with elsewhere(lab.ann.url):
        assert lab.ann.secret in json.loads(call("get", "jobs", "private", "-o", "json").out)[0]["command"][-1]


def test_bobs_job_cannot_reach_anns_job_or_her_files(guarded, lab, untouched):
    tries = f"cat /proc/{lab.pid}/environ", f"kill -0 {lab.pid}", f"ls {lab.ann.folder}", f"ls {guarded.home}"
    lab.bob.cli("run", "--", "sh", "-c", " || ".join([*tries, "exit 7"]), status=7)
    assert "Permission denied" in lab.bob.cli("run", "-w", lab.ann.folder, "--", "true", status=126).stderr


async def test_a_raw_client_gives_bob_nothing_of_anns(lab, untouched):
    job = {"name": "forged", "queue": "detect", "command": ["id"]}
    async with transport.connected(lab.bob.url) as bob:

        def ask(subject, **body):
            return transport.request(bob, subject, json.dumps(body).encode())

        for request in (
            ask(subjects.logs(NODE), allocation=lab.allocation),
            ask(subjects.OUTPUT_FILES, allocations=[lab.allocation]),
            ask(subjects.CANCEL, jobs=["private"]),
            ask(subjects.DELETE, jobs=["private"]),
            ask(subjects.SUBMIT, jobs=[job | {"user": lab.ann.name}]),
            ask(subjects.APPLY, jobs=[job | {"user": "root"}]),
        ):
            with pytest.raises(ForbiddenError):
                await request
        with pytest.raises(BadInputError, match="unknown field 'account'"):
            await ask(subjects.SUBMIT, jobs=[job | {"account": lab.ann.name}])
        seen = [await ask(it) for it in (subjects.JOBS, subjects.HISTORY, subjects.SNAPSHOT, subjects.EVENTS)]
        seen.append(await ask(subjects.JOBS, names=["private"]))
        seen.append(await transport.request(bob, log_messages.FETCH, encode(log_messages.Fetch("default", None))))
    for reply in seen:
        assert (b"private" in reply, lab.ann.secret.encode() in reply) == (True, False)


async def test_nats_lets_bob_use_no_other_user_name(lab, untouched):
    async with transport.connected(lab.ann.url) as ann, connected_with_errors(lab.bob.url) as (bob, errors):
        own = bob.caller
        others = ann.caller, own._replace(account=lab.ann.name), own._replace(account=None), own._replace(is_lead=True)
        for it in others:
            await bob.publish(it.subject(subjects.CANCEL), b'{"jobs": ["private"]}')
            await bob.subscribe(f"{it.inbox}.>")
        await bob.subscribe(as_user("*", subjects.SUBMIT))
        await settle(bob)
    assert ["permissions violation" in it for it in errors] == [True] * (2 * len(others) + 1)


async def test_ann_owns_her_output_file_and_is_told_where_it_is(lab):
    async with Client.connect(lab.ann.url) as client:
        [files] = await client.output_files("private")
    assert files.stdout == str(file := lab.ann.folder / "private.out")
    assert (file.read_text().split(), file.stat().st_uid) == ([lab.pid, lab.ann.secret], lab.ann.account.uid)


def test_a_lead_reads_and_cancels_a_teammates_job_and_the_job_says_so(guarded, lab, elsewhere, call):
    lead = Person(guarded, lab.add("lea"), "--lead")
    lab.bob.cli("run", "-d", "--name", "runaway", "--", "sh", "-c", "echo hello; exec sleep 600")
    with elsewhere(lead.url):
        assert wait_until(lambda: call("logs", "runaway").out) == "hello\n"
        call("cancel", "runaway")
    assert f"was cancelled by {lead.name}" in lab.bob.cli("wait", "runaway", status=1).stderr


def test_a_run_without_a_priority_is_within_its_queues_maximum(guarded, issue, elsewhere, call):
    guarded.apply({"queues": [{"name": "modest", "maxPriority": 10}]})
    with elsewhere(issue("submitter", "student", "modest")):
        assert call("run", "-q", "modest", "--", "echo", "hi").out == "hi\n"
        for priority in "11", "50":
            assert "maxPriority" in call("run", "-q", "modest", "--priority", priority, "--", "true", status=2).err


@pytest.mark.parametrize(("account", "cause"), [("no-such-account", "no-such-account"), ("daemon", "minUid")])
def test_a_job_of_an_unknown_or_a_system_account_does_not_run(lab, issue, elsewhere, call, account, cause):
    with elsewhere(issue("submitter", account, options=["--user", account])):
        refused = call("run", "--no-here", "--", "id", status=126)
    assert (refused.out, cause in refused.err) == ("", True)
