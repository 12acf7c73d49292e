"""Everything that was public in a recorded release is still there, and the comparison notices when it is not."""

from collections.abc import Iterable
from pathlib import Path

import click
import pytest

from apportion import errors
from apportion.client import Client
from apportion.messages import Receipt
from apportion.views import LiveJobView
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


async def optional_argument(self, name: str = "") -> LiveJobView: ...


async def wider_argument(self, name: str | int) -> LiveJobView: ...


async def other_argument(self, name: int) -> LiveJobView: ...


async def second_argument(self, name: str, timeout: int) -> LiveJobView: ...


async def lost_default(self, nodes: Iterable[str], reason: str | None) -> Receipt: ...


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
        (lambda patch: patch.setattr(main.commands["cancel"].params[0], "required", True), True),
        (lambda patch: patch.setattr(Client, "wait", other_argument), True),
        (lambda patch: patch.setattr(Client, "wait", second_argument), True),
        (lambda patch: patch.setattr(Client, "drain", lost_default), True),
        (lambda patch: patch.setattr(Client, "wait", optional_argument), False),
        (lambda patch: patch.setattr(Client, "wait", wider_argument), False),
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
