"""Output that is appended to a file, by a real shim."""

import asyncio
import os
import re
import time
from pathlib import Path

import psutil
import pytest

from apportion_protocol.node_messages import OutputFile, Report
from tests.support.registry_rig import launch, until

SUCCESS = Report(1, "exited", 0, by_itself=True)
MARK = r"--- apportion: job job, replica 0, starts on node at \S+Z \(allocation {}\) ---\n"


def both(path, is_shared=False):
    return [OutputFile(str(path), ["stdout", "stderr"], is_shared)]


def writers_of(path):
    def has_it_open(process):
        try:
            return any(it.readlink() == path for it in Path(f"/proc/{process.pid}/fd").iterdir())
        except OSError:
            return False

    return [it for it in psutil.process_iter() if it.pid != os.getpid() and has_it_open(it)]


async def test_both_streams_go_to_one_file_in_order_and_its_folders_are_made(node, tmp_path):
    file = tmp_path / "a" / "b" / "out"
    script = "for i in $(seq 200); do echo $i; echo e$i >&2; done; printf end"
    assert await node.run("sh", "-c", script, output_files=both(file)) == SUCCESS
    assert file.read_text() == node.output() == "".join(f"{i}\ne{i}\n" for i in range(1, 201)) + "end"


async def test_each_stream_can_have_a_file_of_its_own_or_none(node, tmp_path):
    files = [OutputFile(str(tmp_path / it), [it]) for it in ("stdout", "stderr")]
    await node.run("sh", "-c", "echo out; echo err >&2", output_files=files)
    assert [(tmp_path / it).read_text() for it in ("stdout", "stderr")] == ["out\n", "err\n"]
    await node.run("sh", "-c", "echo out; echo err >&2", number=2, output_files=files[1:])
    assert (tmp_path / "stdout").read_text() == node.output(2) == "out\n"
    assert node.log("stderr", number=2).data == b"err\n"


async def test_a_later_attempt_appends_after_a_mark(node, tmp_path):
    file = tmp_path / "out"
    await node.run("printf", "one", output_files=both(file))
    await node.run("echo", "two", number=2, output_files=both(file))
    await node.run("echo", "peer", number=3, output_files=both(file, is_shared=True))
    await node.run("echo", "again", number=4, output_files=both(file, is_shared=True), is_repeat=True)
    assert re.fullmatch(f"one\n{MARK.format(2)}two\npeer\n{MARK.format(4)}again\n", file.read_text())


async def test_the_file_has_all_of_a_flood_of_which_the_node_keeps_only_the_end(node_with, tmp_path):
    node = node_with(log_size="64Ki")
    assert await node.run("seq", "500000", output_files=both(tmp_path / "out")) == SUCCESS
    assert (tmp_path / "out").read_text().split() == list(map(str, range(1, 500_001)))
    assert node.log().skipped


async def test_jobs_that_share_a_file_keep_their_lines_whole(node, tmp_path):
    for number in (1, 2, 3):
        script = f"for i in $(seq 300); do printf {number}-; printf $i; echo; done"
        node.driver.start(number, launch("sh", "-c", script, output_files=both(tmp_path / "out", is_shared=True)))
    for number in (1, 2, 3):
        await node.end(number)
    expected = [f"{number}-{i}" for number in (1, 2, 3) for i in range(1, 301)]
    assert sorted((tmp_path / "out").read_text().splitlines()) == sorted(expected)


async def test_a_prompt_and_the_last_words_of_a_stopped_job_reach_the_file(node, tmp_path):
    file = tmp_path / "out"
    script = "trap 'echo saved; exit' TERM; printf 'working '; sleep 600 & wait"
    node.driver.start(1, launch("sh", "-c", script, output_files=both(file)))
    await until(lambda: file.exists() and file.read_text() == "working ")
    node.restart()
    node.driver.stop(1)
    await node.end()
    assert (file.read_text(), writers_of(file)) == ("working saved\n", [])


async def test_why_a_job_failed_is_in_its_file(node, tmp_path):
    await node.run("no-such-program", output_files=both(tmp_path / "out"))
    await node.run("sleep", "600", number=2, time_limit_ms=300, output_files=both(tmp_path / "out2"))
    assert (tmp_path / "out2").read_text() == "apportion: the job was stopped: it reached its time limit of 300ms\n"
    assert "cannot run 'no-such-program'" in (tmp_path / "out").read_text()


@pytest.mark.parametrize(("path", "cause"), [("folder", "Is a directory"), ("file/out", "Not a directory")])
async def test_a_path_that_cannot_be_opened_fails_the_job_before_it_runs(node, tmp_path, path, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    end = await node.run("touch", str(tmp_path / "ran"), output_files=both(tmp_path / path))
    assert end == Report(1, "exited", 126, f"cannot write its output to '{tmp_path / path}': {cause}")
    assert not (tmp_path / "ran").exists()


async def test_a_missing_workdir_is_not_made_for_the_file(node, tmp_path):
    end = await node.run("true", workdir=str(tmp_path / "gone"), output_files=both(tmp_path / "gone" / "logs" / "out"))
    assert end.message.startswith("cannot work in")
    assert not (tmp_path / "gone").exists()


async def test_a_full_disk_is_reported_and_does_not_stop_the_job(node):
    assert await node.run("seq", "100000", output_files=both("/dev/full")) == SUCCESS
    assert node.log("stderr").data == b"apportion: some output is missing from '/dev/full': No space left on device\n"


async def test_a_file_that_never_opens_does_not_stop_the_time_limit(node, tmp_path):
    os.mkfifo(tmp_path / "out")
    end = await node.run("touch", str(tmp_path / "ran"), time_limit_ms=300, output_files=both(tmp_path / "out"))
    assert (end.exit_code, (tmp_path / "ran").exists()) == (124, False)


async def test_a_file_that_hangs_holds_up_the_job_but_not_its_signals(node, tmp_path):
    file = tmp_path / "out"
    [pid] = await node.shell("echo $$; sleep 0.5; exec yes", output_files=both(file))
    [writer] = writers_of(file)
    writer.suspend()
    await until(lambda: len(node.log().data) > 60_000)
    await asyncio.sleep(0.3)
    assert len(node.log().data) < 250_000
    node.driver.stop(1)
    await until(lambda: not psutil.pid_exists(int(pid)))
    writer.resume()
    assert (await node.end()).exit_code == 143
    assert file.read_bytes() == (node.data_dir.folder(1) / "stdout").read_bytes()


async def test_a_file_that_still_hangs_after_the_job_is_given_up(node, tmp_path):
    file = tmp_path / "out"
    await node.shell("echo one; exec sleep 600", output_files=both(file))
    writers_of(file)[0].suspend()
    node.driver.stop(1)
    await node.end()
    assert b"the end of the output is missing from" in node.log("stderr").data
    await until(lambda: not writers_of(file))


async def test_a_personal_job_writes_with_its_own_rights_only(work_dir, node_with, alice):
    node = node_with(work_dir=str(work_dir), user="daemon")
    file = alice.home / "logs" / "out"
    assert await node.run("echo", "hi", account=alice.name, output_files=both(file)) == SUCCESS
    assert [(it.stat().st_uid, it.stat().st_mode & 0o777) for it in (file, file.parent)] == [
        (alice.uid, 0o644),
        (alice.uid, 0o755),
    ]
    (closed := work_dir / "closed").write_text("root's\n")
    (alice.home / "link").symlink_to(closed)
    for number, path in enumerate((alice.home / "link", work_dir / "new" / "out"), 2):
        end = await node.run("echo", "hi", number=number, account=alice.name, output_files=both(path))
        assert end.message == f"cannot write its output to '{path}' as the user {alice.name}: Permission denied"
    end = await node.run("echo", "hi", number=4, output_files=both(closed))
    assert end.message.endswith("as the user daemon: Permission denied")
    assert closed.read_text() == "root's\n"


class TestANewTimeLimit:
    async def test_a_raised_one_outlasts_the_old_and_a_restart_and_is_named(self, node):
        started_s = time.monotonic()
        await node.shell("echo; exec sleep 600", time_limit_ms=1500)
        node.driver.set_time_limit(1, 2500)
        node.restart()
        assert await node.end() == Report(1, "exited", 124, "it reached its time limit of 2s500ms")
        assert time.monotonic() - started_s >= 2.5

    async def test_a_first_one_that_has_already_passed_stops_the_job(self, node):
        await node.shell("sleep 0.2; echo; exec sleep 600")
        node.restart()
        node.driver.set_time_limit(1, 100)
        assert await node.end() == Report(1, "exited", 124, "it reached its time limit of 100ms")

    async def test_it_can_be_removed_before_the_shim_has_started(self, node):
        node.driver.start(1, launch("sleep", "1.5", time_limit_ms=1000))
        node.driver.set_time_limit(1, 0)
        assert await node.end() == SUCCESS
