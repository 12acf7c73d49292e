import errno
import random
from io import FileIO

import pytest

from apportion_agent.shim import logs
from apportion_agent.shim.logs import Log, read_piece


def read_all(folder, offset=0):
    skipped, kept, is_last = 0, b"", False
    while not is_last:
        gap, data, is_last = read_piece(str(folder), "stdout", offset + skipped + len(kept), 37)
        skipped, kept = skipped + gap, kept + data
    return skipped, kept


@pytest.mark.parametrize("seed", range(20))
def test_the_end_of_a_stream_is_kept_within_the_bound_and_the_rest_is_accounted_for(tmp_path, seed):
    rng, written = random.Random(seed), b""
    log = Log(str(tmp_path), "stdout", 800)
    for _ in range(rng.randrange(40)):
        log.write(data := rng.randbytes(rng.randrange(300)))
        written += data
        offset = rng.randrange(len(written) + 1)
        skipped, kept = read_all(tmp_path, offset)
        assert kept == written[offset + skipped :]
    assert min(len(written), 700) <= len(read_all(tmp_path)[1]) <= 800


def test_a_full_disk_costs_only_what_it_did_not_take_and_readers_hear_of_that(tmp_path, monkeypatch):
    class File(FileIO):
        def write(self, data):
            if b"!" in data:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data)

    monkeypatch.setattr(logs, "FileIO", File)
    log = Log(str(tmp_path), "stdout", 800)
    for data in (b"one ", *[b"!"] * 20):
        log.write(data)
    assert read_piece(str(tmp_path), "stdout", 4, 99) == (20, b"", True)
    log.write(b"two")
    assert read_all(tmp_path) == (20, b"one two")


async def test_a_chatty_job_keeps_its_last_words_and_old_jobs_give_way_to_new(machine_with):
    machine = machine_with(log_size="64Ki", kept_logs="200Ki")
    for number in range(1, 6):
        await machine.run("sh", "-c", "yes | head -c 1m; echo end", number=number)
        machine.runner.forget(number)
    assert machine.log(number=5).skipped >= (1 << 20) - (64 << 10)
    assert machine.log(number=5, offset=1 << 20).data == b"end\n"
    assert [bool(machine.log(number=number).data) for number in range(1, 6)] == [False, False, True, True, True]
