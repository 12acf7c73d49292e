import pytest

from apportion_ledger.api.agent_features import refusals
from apportion_protocol.node_messages import Assignment, Feature, Sync
from tests.support.registry_rig import launch


@pytest.mark.parametrize(
    ("terms", "task"),
    [
        ({"ports": ["web"]}, "give a job ports"),
        ({"tty": True}, "run an interactive job"),
        ({"stdin": True}, "run an interactive job"),
    ],
)
def test_an_older_agent_is_not_left_to_ignore_it(terms, task):
    nodes = {"n": [Assignment(1, "starting", launch("sh", **terms))]}
    [end] = refusals(Sync("old"), nodes)
    assert end.message == f"the agent of node n is too old to {task}; upgrade it"
    assert not refusals(Sync("new", features=list(Feature)), nodes)
