"""The subjects that the services and the agents use among themselves, but for the log's, which are in `log_messages`.

A subject in lower case ends in a parameter, and is called with its value: `nudge("node-3")`.
"""

from types import NoneType

from apportion.messages import Entrance, Query
from apportion.subjects import Subject
from apportion_protocol.audit_messages import Evictions, Lookback, MeasuredAttempts, Readings, UtilisationReport, Window
from apportion_protocol.checkup_messages import Checkup
from apportion_protocol.node_messages import Desired, Heartbeat, Lease, NodeFacts, Offer, ShardTimers, Sync
from apportion_protocol.stream_messages import Admission

PREFIX = "apportion.internal.v1"

OFFER = Subject(f"{PREFIX}.registry.offer", Offer, Lease, "An agent offers its nodes.")
HEARTBEAT = Subject(f"{PREFIX}.registry.heartbeat", Heartbeat, Lease, "An agent renews the lease of its nodes.")
READINGS = Subject(f"{PREFIX}.registry.readings", Readings, bytes, "An agent reports how busy its GPUs are.")
UTILISATION = Subject(
    f"{PREFIX}.registry.usage", Lookback, UtilisationReport, "The audit asks how busy each queue's GPUs were."
)

NODE_FACTS = Subject(f"{PREFIX}.ledger.nodes", NodeFacts, bytes, "The registry tells the ledger of changed nodes.")
SHARD_TIMERS = Subject(f"{PREFIX}.ledger.timers", Query, ShardTimers, "The registry asks for each shard's `lostAfter`.")
SYNC = Subject(f"{PREFIX}.ledger.sync", Sync, Desired, "An agent reports starts and exits, and learns what to run.")
EVICTIONS = Subject(f"{PREFIX}.ledger.evictions", Lookback, Evictions, "The audit asks for recent evictions.")
WINDOW = Subject(f"{PREFIX}.ledger.window", Lookback, Window, "The audit asks for each queue's GPUs over time.")
ATTEMPTS = Subject(f"{PREFIX}.ledger.attempts", Query, MeasuredAttempts, "The audit asks how busy each attempt is.")

LEDGER_CHECKUP = Subject(f"{PREFIX}.ledger.checkup", Query, Checkup, "`doctor` asks for the ledger and the proposers.")
REGISTRY_CHECKUP = Subject(f"{PREFIX}.registry.checkup", Query, Checkup, "`doctor` asks for the registry.")

nudge = Subject(f"{PREFIX}.nudge.node.{{node}}", bytes, NoneType, "The ledger tells a real node's agent to sync now.")
nudge_simulator = Subject(
    f"{PREFIX}.nudge.simulator.{{agent}}", bytes, NoneType, "The ledger tells a simulating agent to sync now."
)
admit = Subject(f"{PREFIX}.admit.{{node}}", Admission, Entrance, "The ledger lets a client into a job of a node.")
blocked = Subject(f"{PREFIX}.blocked.{{shard}}", bytes, NoneType, "Placement tells preemption of a blocked job.")
status = Subject(f"{PREFIX}.status.{{service}}", bytes, bytes, "A service that is ready answers with a line of text.")

webhook_events = Subject(f"{PREFIX}.webhooks.{{webhook}}", bytes, NoneType, "The ledger keeps an event for a webhook.")
ALL_WEBHOOK_EVENTS = f"{PREFIX}.webhooks.*"
WEBHOOKS_STREAM = "APPORTION_WEBHOOKS"
WEBHOOK_EVENTS_KEPT_DAYS = 30


class LogAddress:
    """The addresses of the subjects in `log_messages`, for code that must not import the engine."""

    FETCH = f"{PREFIX}.ledger.fetch"
    PROPOSE = f"{PREFIX}.ledger.propose"
    LEASE = f"{PREFIX}.ledger.claim"
    ASK_HEADS = f"{PREFIX}.ledger.heads"
    HEADS = f"{PREFIX}.heads"
    ENTRIES = f"{PREFIX}.log"
