"""The subjects that the services use among themselves. One in lower case is called with the name that ends it."""

from types import NoneType

from apportion.messages import Query
from apportion.subjects import Subject
from apportion_protocol.audit_messages import Evictions, Lookback, Readings, Usage, Window
from apportion_protocol.log_messages import Claim, Entry, Fetch, Fetched, Heads, Plan, Turn, Verdict
from apportion_protocol.node_messages import Desired, Heartbeat, Lease, NodeFacts, Offer, Sync

PREFIX = "apportion.internal.v1"

OFFER = Subject(f"{PREFIX}.registry.offer", Offer, Lease, "An agent offers its nodes.")
HEARTBEAT = Subject(f"{PREFIX}.registry.heartbeat", Heartbeat, Lease, "An agent renews the lease of its nodes.")
READINGS = Subject(f"{PREFIX}.registry.readings", Readings, bytes, "An agent reports how busy its GPUs are.")
USAGE = Subject(f"{PREFIX}.registry.usage", Lookback, Usage, "The audit asks how busy each queue's GPUs were.")

NODE_FACTS = Subject(f"{PREFIX}.ledger.nodes", NodeFacts, bytes, "The registry tells the ledger of changed nodes.")
SYNC = Subject(f"{PREFIX}.ledger.sync", Sync, Desired, "An agent reports starts and exits, and learns what to run.")
FETCH = Subject(f"{PREFIX}.ledger.fetch", Fetch, Fetched, "A replica asks for the entries that it lacks.")
PROPOSE = Subject(f"{PREFIX}.ledger.propose", Plan, Verdict, "Placement or preemption proposes decisions.")
CLAIM = Subject(f"{PREFIX}.ledger.claim", Claim, Turn, "Placement or preemption asks for a shard's turn.")
ASK_HEADS = Subject(f"{PREFIX}.ledger.heads", Query, Heads, "A replica asks where each shard's log ends.")
EVICTIONS = Subject(f"{PREFIX}.ledger.evictions", Lookback, Evictions, "The audit asks for recent evictions.")
WINDOW = Subject(f"{PREFIX}.ledger.window", Lookback, Window, "The audit asks for each queue's GPUs over time.")

HEADS = Subject(f"{PREFIX}.heads", Heads, NoneType, "The ledger announces where each shard's log ends.")
log = Subject(f"{PREFIX}.log.{{shard}}", Entry, NoneType, "The ledger publishes what it has committed in a shard.")
nudge = Subject(f"{PREFIX}.nudge.node.{{node}}", bytes, NoneType, "The ledger tells a real node's agent to sync now.")
nudge_simulator = Subject(
    f"{PREFIX}.nudge.simulator.{{agent}}", bytes, NoneType, "The ledger tells a simulating agent to sync now."
)
blocked = Subject(f"{PREFIX}.blocked.{{shard}}", bytes, NoneType, "Placement tells preemption of a blocked job.")
status = Subject(f"{PREFIX}.status.{{service}}", bytes, bytes, "A service that is ready answers with a line of text.")
