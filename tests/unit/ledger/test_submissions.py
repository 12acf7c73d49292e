"""The quick way to read a submission gives what the models give, or their refusal."""

import json
import random

import pytest

from apportion.errors import BadInputError
from apportion.messages import Apply
from apportion_ledger.api import submissions
from apportion_ledger.api.submissions import read_command
from apportion_ledger.machine.jobs.intake import Submission
from apportion_protocol.bodies import decode

FIELDS = {
    "name": ["a", "b.c", "d", "e", " f ", "g\n", 'h"', 7, None, "x" * 254],
    "queue": ["q", "q", "q", "R-1", 1.5, ""],
    "resources": [{"gpu": 1}, {"gpu": 1.0}, {"gpu": True}, {"GPU": "500m", "cpu": 0.1}, {"memory": 10**30}, None],
    "command": [["é", 1], ["x" * 5000], "text", []],
    "priority": [1, "2", 1.5],
    "user": ["ann", " bob ", "", "a b"],
    "Name": ["z", None],
    "min_replicas": [1, 2],
    "running": [[{"node": "n"}]],
}


def outcome(read):
    try:
        command, jobs = read()
        return command.key, command.queues, jobs
    except BadInputError as error:
        return str(error)


def plainly(body):
    command = decode(Apply, body)
    return command, list(map(Submission.of, command.jobs))


def random_job(rng):
    chosen = [name for number, name in enumerate(FIELDS) if rng.random() < (0.95 if number < 2 else 0.15)]
    return {name: rng.choice(FIELDS[name][: rng.choice([2, 4, 99])]) for name in rng.sample(chosen, len(chosen))}


def test_on_random_commands():
    rng, accepted = random.Random(0), 0
    for _ in range(3000):
        jobs = [random_job(rng) if rng.random() < 0.97 else None for _ in range(rng.randrange(3))]
        more = rng.choice([{}, {}, {"key": "k"}, {"queues": [{"name": "q"}]}, {"Jobs": []}, {"other": 1}])
        body = json.dumps({"jobs": jobs, **more}).encode()
        expected = outcome(lambda body=body: plainly(body))
        assert outcome(lambda body=body: read_command(Apply, body)) == expected, body
        accepted += not isinstance(expected, str) and bool(expected[2])
    assert accepted > 300


@pytest.mark.parametrize(
    "change", [{}, {"name": "j3"}, {"name": "bad name"}, {"name": " j77 "}, {"resources": {"gpu": -2}}]
)
def test_a_huge_command_is_read_in_slices_with_the_same_result(monkeypatch, change):
    monkeypatch.setattr(submissions, "_MAX_UNSLICED_BYTES", 800)
    jobs = [{"name": f"j{number}", "queue": "q"} for number in range(50)]
    jobs[41] |= change
    body = json.dumps({"key": "k", "queues": [{"name": "q"}], "jobs": [*jobs, None]}).encode()
    assert outcome(lambda: read_command(Apply, body)) == outcome(lambda: plainly(body))


def test_what_cannot_be_sliced_is_refused_above_a_size():
    with pytest.raises(BadInputError, match="more than 32 MiB"):
        read_command(Apply, b'{"queues": [%b0]}' % (b"0," * (17 << 20)))


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b'{"jobs": {"a": 1}}', b'{"jobs": "ab"}', b'{"jobs": [[]]}', b"\xff"]
)
def test_on_bodies_that_are_not_commands(body):
    assert outcome(lambda: read_command(Apply, body)) == outcome(lambda: plainly(body))
