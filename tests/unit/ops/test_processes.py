import pytest

from apportion.errors import ApportionError
from apportion_ops.child_process import Child, kill_leftovers
from apportion_ops.servers import programs


def test_a_missing_program_gets_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setattr(programs.shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(programs, "_DEBIAN_POSTGRES", tmp_path)
    with pytest.raises(ApportionError, match="apt-get install -y nats-server"):
        programs.nats_server()
    with pytest.raises(ApportionError, match="apt-get install -y postgresql"):
        programs.postgres_folder(None)


def test_a_leftover_is_killed_but_not_another_process_with_its_pid(tmp_path, monkeypatch):
    monkeypatch.setattr("apportion_ops.child_process._LEFTOVER_TIMEOUT_S", 0)
    leftover, stranger = Child(tmp_path, "leftover"), Child(tmp_path, "stranger")
    try:
        for child in (leftover, stranger):
            child.start(["sleep", "600"])
        record = tmp_path / "run" / "stranger.pid"
        record.write_text(record.read_text() + "0")  # The same pid, with another start time.
        assert kill_leftovers(tmp_path) == ["leftover"]
        assert (leftover.status, stranger.status) == (137, None)
    finally:
        leftover.stop()
        stranger.stop()
