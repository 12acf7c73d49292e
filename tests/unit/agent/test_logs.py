import errno
import random
from io import FileIO

import pytest

from apportion_agent.shim import logs
from apportion_agent.shim.logs import Log, read_chunk


def read_all(folder, offset=0):
    skipped, kept, is_last = 0, b"", False
    while not is_last:
        gap, data, is_last = read_chunk(str(folder), "stdout", offset + skipped + len(kept), 37)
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


def test_a_full_disk_drops_only_the_failed_writes_and_readers_see_the_gap(tmp_path, monkeypatch):
    class File(FileIO):
        def write(self, data):
            if b"!" in data:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data)

    monkeypatch.setattr(logs, "FileIO", File)
    log = Log(str(tmp_path), "stdout", 800)
    for data in (b"one ", *[b"!"] * 20):
        log.write(data)
    assert read_chunk(str(tmp_path), "stdout", 4, 99) == (20, b"", True)
    log.write(b"two")
    assert read_all(tmp_path) == (20, b"one two")


@pytest.mark.parametrize("seed", range(20))
def test_the_tail_starts_at_a_line_across_blocks_and_segments(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(logs, "_BLOCK_BYTES", 7)
    rng = random.Random(seed)
    written = bytes(rng.choices(b"ab\n", k=rng.randrange(1, 300)))
    Log(str(tmp_path), "stdout", 400).write(written)
    lines = written.splitlines(keepends=True)
    for count in range(len(lines) + 2):
        tail = written[logs.start_of_tail(str(tmp_path), "stdout", count) :]
        assert tail == b"".join(lines[max(len(lines) - count, 0) :])
