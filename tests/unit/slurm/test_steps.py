"""The parts of `srun` and `scontrol` that need no job."""

import ast
import socket
import sys

import pytest

from apportion_agent.drivers.scripts import _modules
from apportion_agent.steps import link
from apportion_agent.steps.layout import Layout, Node, Request, Share
from apportion_agent.steps.scontrol import expand

NODES = [Node("a", "a", "", 4, ["0", "1"]), Node("a", "a", "", 4, ["2", "3"]), Node("b", "10.0.0.2", "", 4, ["0", "1"])]


def step(nodes=1, tasks=1, named=(), **more):
    return Request(nodes, tasks, list(named), [0, 1, 2], **more)


def test_steps_go_to_the_least_busy_replicas_also_of_one_node():
    layout = Layout(NODES)
    assert [layout.take(step(named=["a"]))[0].node for _ in range(3)] == [0, 1, 0]
    assert layout.take(step()) == layout.take(step(named=["10.0.0.2"])) == [Share(2, 1, 1, None)]


def test_a_step_waits_until_its_share_is_given_back():
    layout, whole = Layout(NODES), step(3, 5, gpus_per_task=1)
    shares = layout.take(whole)
    assert [(it.tasks, it.gpus) for it in shares] == [(2, ["0", "1"]), (2, ["2", "3"]), (1, ["0"])]
    assert layout.take(step(gpus_per_node=2)) is None
    assert layout.take(step(gpus_per_node=2, overlaps=True)) == [Share(0, 1, 1, ["0", "1"])]
    layout.give_back(whole, shares)
    assert layout.take(step(gpus_per_node=2))


@pytest.mark.parametrize(
    ("asked", "cause"),
    [(step(4, 4), "4 nodes"), (step(1, 5), "5 CPUs"), (step(gpus_per_node=3), "3 GPUs"), (step(named="c"), "node 'c'")],
)
def test_a_step_that_could_never_start_is_refused(asked, cause):
    with pytest.raises(ValueError, match=cause):
        Layout(NODES).take(asked)


def test_lists_of_nodes():
    assert expand("a[08-10,3],b[1-2]c[1-2] d") == ["a08", "a09", "a10", "a3", "b1c1", "b1c2", "b2c1", "b2c2", "d"]
    for bad in ("a[1-", "a[x]", "a[0-999999999999]"):
        with pytest.raises(ValueError, match="list of nodes"):
            expand(bad)


def test_a_proof_for_one_endpoint_opens_no_other():
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"127.0.0.1:{server.getsockname()[1]}"

        def answer_as(claimed):
            with pytest.raises(ConnectionError):
                link.Link(server.accept()[0], link._key("secret", claimed), is_server=True)

        link.in_background(answer_as, "127.0.0.1:1")
        with pytest.raises(ConnectionError, match="no part of this job"):
            link.connect(endpoint, "secret")


def test_what_is_copied_into_a_job_needs_only_python_3_9():
    copied = {path.removesuffix(".py").replace("/", ".") for path in _modules()}
    assert len(copied) > 10
    for text in _modules().values():
        for node in ast.walk(ast.parse(text, feature_version=(3, 9))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = getattr(node, "module", None)
                for name in (f"{source}.{it.name}" if source else it.name for it in node.names):
                    assert name.partition(".")[0] in sys.stdlib_module_names or {name, source} & copied
