"""Everything that was public in a recorded release is still there, and the comparison notices when it is not."""

from pathlib import Path

import click
import pytest

from apportion import errors
from apportion.client import Client
from apportion_cli.main import main
from tests.e2e.compatibility import surface

RECORDS = sorted(Path(__file__).with_name("releases").glob("*/surface.txt"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda it: it.parent.name)
def test_the_public_surface_has_only_grown(record):
    recorded = set(record.read_text().splitlines())
    assert {fact.split()[0] for fact in recorded} == {"python", "command", "subject", "message", "schema", "tool"}
    missing = sorted(recorded - set(surface.facts()))
    assert not missing, "\n".join(["these no longer hold:", *missing])


def facts_in_this_process():
    return {*surface.python_facts(), *surface.command_facts("apportion", main)}


async def renamed_argument(self, job: str): ...


def add_option(patch, **settings):
    command = main.commands["cancel"]
    patch.setattr(command, "params", [*command.params, click.Option(["--why"], **settings)])


@pytest.mark.parametrize(
    ("change", "is_breaking"),
    [
        (lambda patch: patch.delattr(Client, "drain"), True),
        (lambda patch: patch.setattr(Client, "wait", renamed_argument), True),
        (lambda patch: patch.setattr(errors.NotFoundError, "code", "missing"), True),
        (lambda patch: patch.delitem(main.commands, "history"), True),
        (lambda patch: add_option(patch, required=True), True),
        (lambda patch: patch.setattr(main.commands["run"].params[0], "required", True), True),
        (add_option, False),
        (lambda patch: patch.setattr(Client, "new_method", renamed_argument, raising=False), False),
    ],
)
def test_a_breaking_change_loses_a_fact_and_an_addition_does_not(monkeypatch, change, is_breaking):
    before = facts_in_this_process()
    change(monkeypatch)
    after = facts_in_this_process()
    assert after != before
    assert bool(before - after) == is_breaking
