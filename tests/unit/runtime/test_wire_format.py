"""The encoded form of the private messages, which agents of earlier releases send and expect.

A class or an attribute may be renamed, but nothing in these tables may. A new field goes at the end, with a default.
"""

import msgspec
import pytest

from apportion.subjects import Subject
from apportion_protocol import audit_messages as audit
from apportion_protocol import checkup_messages as checkup
from apportion_protocol import internal
from apportion_protocol import log_messages as log
from apportion_protocol import node_messages as node

JSON = {
    node.Offer: "agent simulated again nodes condition follows",
    node.Condition: "pressure faults enforces",
    node.Heartbeat: "agent leaving follows",
    node.Following: "terms hasFixedGrace",
    node.Lease: "nodes terms",
    node.Terms: "id lostAfterS extensionS",
    node.ShardTimers: "lostAfterS",
    node.Status: "order reason condition",
    node.NodeFact: "name version spec agent simulated presence status",
    node.NodeFacts: "facts guarded action",
}
MAPS = {
    node.Sync: "agent since reports measures knows_accounts features",
    node.Desired: "stamp full nodes",
    audit.Readings: "agent readings",
    audit.Lookback: "length_ms",
    audit.UtilisationReport: "now hours",
    audit.Evictions: "now_ms counts",
    audit.Window: "since_ms totals step_ms steps",
    audit.MeasuredAttempts: "attempts",
    checkup.Checkup: "release now_ms proposers webhooks",
    checkup.WebhookState: "queue waiting behind_s cause is_refusal",
    checkup.Proposer: "release ahead_ms",
    log.Heads: "shards",
    log.Entry: "head changes",
    log.Fetch: "shard after",
    log.Fetched: "head snapshot entries",
    log.LeaseRequest: "shard service proposer release now_ms",
    log.LeaseReply: "is_granted",
    log.Plan: "claim decisions",
    log.PlanResult: "head taken",
}
ARRAYS = {  # Only the order of these is encoded.
    node.Report: "allocation event exit_code message rendezvous by_itself",
    node.Assignment: "allocation state launch time_limit_ms",
    node.Launch: "job queue replica replicas command gpus grace_ms duration_ms started_ms exit_code share gpu_usage"
    " terms job_id array unlimited_end",
    node.ArrayPlace: "name id index count first last",
    node.OutputFile: "path streams is_shared",
    node.ProcessSpec: "cpu pooled burst_cpu memory disk time_limit_ms env workdir image rendezvous is_kept_apart"
    " resources account keeps_running output_files is_repeat ports stdin tty script",
    node.Measure: "allocation cpu_ms peak_memory gpu_utilisation",
    audit.Reading: "queue job gpus utilisation",
    audit.MeasuredAttempt: "job queue user gpus age_ms utilisation",
    audit.Evicted: "rule replicas queue lost_gpu_hours",
    audit.Totals: "hours allocated starved borrowed peak_requested",
    audit.WindowStep: "queue number allocated requested quota",
}
ADDRESSES = """
    registry.offer registry.heartbeat registry.readings registry.usage ledger.nodes ledger.sync ledger.fetch
    ledger.propose ledger.claim ledger.heads ledger.evictions ledger.window heads log.{shard} nudge.node.{node}
    nudge.simulator.{agent} blocked.{shard} status.{service} ledger.checkup registry.checkup ledger.timers
    admit.{node} ledger.attempts webhooks.{webhook}
"""


@pytest.mark.parametrize("kind", JSON)
def test_the_fields_of_a_json_message(kind):
    assert [it.serialization_alias or name for name, it in kind.model_fields.items()] == JSON[kind].split()


@pytest.mark.parametrize("kind", MAPS | ARRAYS)
def test_the_fields_of_a_messagepack_message(kind):
    assert [it.encode_name for it in msgspec.structs.fields(kind)] == (MAPS | ARRAYS)[kind].split()
    assert (kind.__struct_config__.array_like, kind.__struct_config__.tag) == (kind in ARRAYS, None)


def test_every_message_is_listed():
    modules = audit, checkup, log, node
    classes = {it for module in modules for it in vars(module).values() if isinstance(it, type)}
    assert {it for it in classes if it.__module__.startswith("apportion_protocol.")} == {
        *JSON,
        *MAPS,
        *ARRAYS,
        log.Head,
        node.Feature,
        internal.LogAddress,
    }


def test_the_names_of_features():
    assert set(node.Feature) >= {"accounts", "scripts", "output-files", "ports", "interactive", "new-time-limits"}


def test_the_addresses():
    declared = {it for module in (internal, log) for it in vars(module).values() if isinstance(it, Subject)}
    assert declared == {f"apportion.internal.v1.{it}" for it in ADDRESSES.split()}
