import os
import socket
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

from apportion.home import NATS_URL_VARIABLE
from apportion_cli.commands import completion
from apportion_cli.main import main


def offered(line):
    *words, incomplete = line.split(" ")
    return [it.value for it in ShellComplete(main, {}, "apportion", "").get_completions(words, incomplete)]


@pytest.fixture
def connected(cluster, monkeypatch):
    monkeypatch.setenv(NATS_URL_VARIABLE, cluster.nats_url)
    monkeypatch.setattr(completion, "_PATIENCE_S", 60)


def test_names_come_from_the_cluster(connected, call, cluster):
    call("apply", "-f", cluster.file({"jobs": [{"name": "to-complete", "queue": "sim-a", "duration": 0}]}))
    for line in ("run --queue sim-", "get queues sim-", "delete queue q sim-", "explain queue sim-"):
        assert offered(line) == ["sim-a", "sim-b"], line
    for line in ("logs to-c", "get jobs to-c", "events --job to-c"):
        assert offered(line) == ["to-complete"], line
    for line in ("drain n", "history --node n"):
        assert {"n1", "n2"} <= set(offered(line)), line
    assert offered("get nonsense ") == []


def test_an_absent_or_silent_cluster_gives_nothing_and_says_nothing(monkeypatch, capfd, caplog):
    monkeypatch.setattr(completion, "_PATIENCE_S", 0.1)
    assert offered("cancel ") == []
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv(NATS_URL_VARIABLE, f"nats://127.0.0.1:{server.getsockname()[1]}")
        assert offered("cancel ") == []
        server.listen()
        assert offered("cancel ") == []
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_the_script_completes_in_bash(tmp_path):
    program = tmp_path / "apportion"
    program.write_text(f"#!{sys.executable}\nfrom apportion_cli.main import main\nmain()\n")
    program.chmod(0o755)
    script = """
    eval "$(_APPORTION_COMPLETE=bash_source apportion)"
    COMP_WORDS=(apportion schema as) COMP_CWORD=2
    _apportion_completion apportion
    echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("asyncapi\n", "")
