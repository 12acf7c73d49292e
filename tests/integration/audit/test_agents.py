"""The MCP server, through the SDK's own client, and the skills."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from mcp import Client, StdioServerParameters

from apportion_cli.main import main
from tests.support.audit import kai_exports as kai


def connect(*arguments, environment=None):
    command = ["-m", "apportion_cli", "mcp", *map(str, arguments)]
    return Client(StdioServerParameters(command=sys.executable, args=command, env=environment))


async def test_every_tool_answers_and_a_mistake_is_only_an_error(example):
    before = example.read_bytes()
    async with connect("--from", example) as client:

        async def ask(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return result.content[0].text if result.is_error else result.structured_content

        tools = (await client.list_tools()).tools
        assert {it.name: it.annotations.read_only_hint for it in tools} == dict.fromkeys(
            ["audit", "list_queues", "explain_queue", "explain_job"], True
        )
        assert "did you mean 'batch'" in await ask("explain_queue", name="btach")
        assert "length of time" in await ask("audit", window="a week")
        report = await ask("audit", most=2)
        assert [(it["starved"], it["borrower"], it["reclaimable"]) for it in report["pairs"]] == [
            ("team-a", "batch", 12)
        ]
        assert report["unknown"] == ["queues lists 2 of 4; raise `most` for more."]
        assert (await ask("explain_queue", name="team-a"))["fairShare"] == 19
        assert "evicting batch-job" in (await ask("explain_job", name="team-a-job"))["remedies"][0]
        assert [it["borrowed"] for it in (await ask("list_queues", name="batch"))["queues"]] == [18]
    assert example.read_bytes() == before


async def test_every_tool_says_what_is_not_modelled(tmp_path):
    items = kai.queue("a", 4), kai.queue("b"), kai.node("n"), kai.group("wants", "a"), kai.pod("w", "wants", 4)
    borrower, config = (kai.group("has", "b"), kai.pod("h", "has", 8, "n")), {"usageDBConfig": {"clientType": "x"}}
    (file := tmp_path / "snapshot.json").write_text(kai.snapshot(*items, *borrower, config=config))
    async with connect("--from", file) as client:
        answers = (await client.call_tool("audit", {})).structured_content["pairs"]
        for tool, name in (("list_queues", "a"), ("explain_queue", "a"), ("explain_job", "ns.wants")):
            answers.append((await client.call_tool(tool, {"name": name})).structured_content)
    assert [["past usage" in each for each in it["notModelled"]] for it in answers] == [[True]] * 4


async def test_it_reads_the_live_cluster(cluster):
    async with connect(environment=cluster.environment) as client:
        report = (await client.call_tool("audit", {"window": "1h"})).structured_content
        cluster.apply(
            {"jobs": [{"name": "used", "queue": "sim-a", "user": "ann", "resources": {"gpu": 1}, "duration": "1s"}]}
        )
        cluster.cli("wait", "used")
        usage = (await client.call_tool("usage", {"by": ["user", "queue"]})).structured_content
        assert (await client.call_tool("usage", {"since": "soon"})).is_error
    assert [(it["user"], it["queue"], it["gpuHours"] > 0) for it in usage["items"]] == [("ann", "sim-a", True)]
    assert {"sim", "sim-a"} <= {it["name"] for it in report["queues"]}


@pytest.mark.parametrize("name", ["apportion-audit", "apportion-explain-fair-share"])
def test_a_skill_meets_the_specification_and_its_commands_parse(call, tmp_path, name):
    file = tmp_path / "skills" / name / "SKILL.md"
    assert file in map(Path, call("skills", tmp_path / "skills").out.splitlines())
    _, front, body = file.read_text().split("---\n", 2)
    fields = yaml.safe_load(front)
    assert (fields["name"], len(fields["description"]) <= 1024, len(fields["compatibility"]) <= 500) == (
        name,
        True,
        True,
    )
    assert "Do not use it" in fields["description"]
    for line in re.findall(r"(?:^|`)apportion ([^`\n]+)", body, re.MULTILINE):
        command, words = main, shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)] if words else None
        assert command is None or command.make_context("apportion", words if words else ["NAME"]).params
