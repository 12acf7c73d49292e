import os
import socket
import subprocess
import sys

from apportion.home import NATS_URL_VARIABLE
from apportion_cli.commands import completion
from tests.support.commands import completions


def test_an_absent_or_silent_cluster_gives_nothing_and_says_nothing(monkeypatch, capfd, caplog):
    monkeypatch.setattr(completion, "_TIMEOUT_S", 0.1)
    assert completions("cancel ") == []
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        monkeypatch.setenv(NATS_URL_VARIABLE, f"nats://127.0.0.1:{server.getsockname()[1]}")
        assert completions("cancel ") == []
        server.listen()
        assert completions("cancel ") == []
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
