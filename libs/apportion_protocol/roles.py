"""What each role may do on NATS. The server enforces all of it, and the services check the requests again.

Of the issued credentials, only the ledger's may use JetStream. JetStream sends acknowledgements and stored messages to
whatever subject a client names, which would let that client publish anywhere.
"""

from typing import NamedTuple

from apportion import subjects
from apportion.callers import OWNER, Caller, Role, as_user
from apportion_protocol import credential_messages, internal
from apportion_protocol.internal import LogAddress

REFUSALS = "refused"  # A request with someone else's reply subject is refused at this name in the sender's inbox.

_CHECKUPS = internal.LEDGER_CHECKUP, internal.REGISTRY_CHECKUP
_QUERIES = (
    *(subjects.JOBS, subjects.QUEUES, subjects.NODES, subjects.HISTORY, subjects.SNAPSHOT),
    *(subjects.EVENTS, subjects.ACTIONS, subjects.RESERVATIONS, subjects.USAGE, internal.ATTEMPTS),
    *(LogAddress.ASK_HEADS, LogAddress.FETCH, internal.EVICTIONS, internal.WINDOW, internal.UTILISATION),
    subjects.SCRIPT_JOB,
    *_CHECKUPS,
)
_JOB_READS = (subjects.OUTPUT_FILES,)
_JOB_CHANGES = subjects.CANCEL, subjects.UPDATE, subjects.PAUSE, subjects.RESUME, subjects.REQUEUE, subjects.RERUN
_JOB_REQUESTS = subjects.SUBMIT, subjects.APPLY, *_JOB_CHANGES, subjects.DELETE, subjects.ENTER, subjects.logs("*")
_NODE_COMMANDS = subjects.CORDON, subjects.DRAIN, subjects.UNCORDON, subjects.DELETE_NODES
_CREDENTIAL_REQUESTS = credential_messages.ISSUE, credential_messages.REVOKE, credential_messages.LIST
_AGENT_REQUESTS = internal.OFFER, internal.HEARTBEAT, internal.READINGS, internal.SYNC, *_CHECKUPS
_PROPOSER_REQUESTS = LogAddress.ASK_HEADS, LogAddress.FETCH, LogAddress.LEASE, LogAddress.PROPOSE
_LOG = LogAddress.HEADS, f"{LogAddress.ENTRIES}.*"
_REQUESTS: dict[Role, tuple[str, ...]] = {
    "admin": (*_QUERIES, *_JOB_READS, *_JOB_REQUESTS, *_NODE_COMMANDS, *_CREDENTIAL_REQUESTS),
    "submitter": (*_QUERIES, *_JOB_READS, *_JOB_REQUESTS),
    "viewer": _QUERIES,
    "agent": _AGENT_REQUESTS,
    "simulator": _AGENT_REQUESTS,
    "ledger": (),
    "registry": (internal.NODE_FACTS, internal.SHARD_TIMERS),
    "placement": _PROPOSER_REQUESTS,
    "preemption": _PROPOSER_REQUESTS,
}
_REGISTRY_SERVES = (
    *_NODE_COMMANDS,
    *(internal.OFFER, internal.HEARTBEAT, internal.READINGS, internal.UTILISATION, internal.REGISTRY_CHECKUP),
)
_LEDGER_SERVES = tuple(
    sorted({it for each in _REQUESTS.values() for it in each}.difference(_REGISTRY_SERVES, _CREDENTIAL_REQUESTS))
)
_STREAM_CALLS = (
    *("$JS.API.STREAM.INFO.{}", "$JS.API.STREAM.CREATE.{}", "$JS.API.STREAM.UPDATE.{}", "$JS.API.STREAM.MSG.GET.{}"),
    *("$JS.API.CONSUMER.INFO.{}.*", "$JS.API.CONSUMER.CREATE.{}.>", "$JS.API.CONSUMER.DURABLE.CREATE.{}.*"),
    *("$JS.API.CONSUMER.MSG.NEXT.{}.*", "$JS.ACK.{}.>"),
    # From 2.14, a server may put its domain and a hash of the account before the stream. Flow control, `$JS.FC`, has
    # two such forms too, but only push consumers use it, and the ledger has none.
    "$JS.ACK.*.*.{}.>",
)
_WEBHOOK_CALLS = *_STREAM_CALLS, "$JS.API.STREAM.PURGE.{}", "$JS.API.CONSUMER.DELETE.{}.*"


class Permissions(NamedTuple):
    """With `answers`, the role may publish once to the reply subject of each message that it receives.

    Such a role must not subscribe to a subject on which it can publish, or it could choose that reply subject itself.
    """

    publish: tuple[str, ...]
    subscribe: tuple[str, ...]
    answers: bool = False


def require(caller: Caller, subject: str) -> None:
    if caller is not OWNER and subject not in _REQUESTS[caller.role]:
        raise caller.refusal(f"send to {subject}")


def senders(subject: str) -> list[Role]:
    return [role for role, allowed in _REQUESTS.items() if subject in allowed]


def permissions(caller: Caller) -> Permissions:
    more = _beyond_requests(caller)
    return Permissions(
        (*map(caller.subject, _REQUESTS[caller.role]), *more.publish),
        (f"{caller.inbox}.>", subjects.TAKEOVERS, *more.subscribe),
        more.answers,
    )


def stream_user(user: str) -> str:
    """The second user name of an agent's credential, which has the same password."""
    return f"streams~{user}"


def stream_permissions(agent: Caller) -> Permissions:
    """Those of an agent's second user, which carries the streams of its own node and can do nothing else.

    The first user must not hear from clients. It `answers`, so a client's reply subject would let it publish anywhere.
    """
    to_jobs, from_jobs = subjects.stream(agent.name, "*", "*")
    return Permissions((from_jobs,), (to_jobs, subjects.TAKEOVERS))


def denied_subjects(caller: Caller) -> tuple[str, ...]:
    """The subjects on which the ledger or the registry may not publish.

    They need a deny list instead of an allow list, because the owner's programs may name any subject for their replies.
    """
    others = sorted({it for each in _REQUESTS.values() for it in each}.difference(_REQUESTS[caller.role]))
    plain = [it for it in (*others, *_REQUESTS["registry"], subjects.INBOX) if it != subjects.logs("*")]
    ledger_only = (
        "$JS.>",
        internal.admit("*"),
        subjects.ALL_EVENTS,
        internal.ALL_WEBHOOK_EVENTS,
        subjects.logs("*"),
        *_LOG,
    )
    plain += subjects.stream("*", "*", "*")
    return *plain, *(as_user("*", it) for it in others), *(ledger_only if caller.role == "registry" else ())


def _beyond_requests(caller: Caller) -> Permissions:
    status = internal.status(caller.role)
    # NATS drops the `answers` permission of open requests whenever a credential is issued or revoked. A command must
    # still get its reply then, so the leaders may publish to every inbox.
    leader_subjects = "_INBOX.>", subjects.takeover(caller.role)
    match caller.role:
        case "admin" | "submitter":
            to_jobs, from_jobs = subjects.stream("*", caller.stream_token, "*")
            return Permissions((to_jobs,), (subjects.ALL_EVENTS, from_jobs))
        case "viewer":
            return Permissions((), (subjects.ALL_EVENTS,))
        case "agent":
            own = internal.nudge(caller.name), subjects.logs(caller.name), internal.status(f"agent.{caller.name}")
            return Permissions((), (*own, internal.admit(caller.name)), answers=True)
        case "simulator":
            return Permissions((), (internal.nudge_simulator("*"), internal.status("agent.simulated")), answers=True)
        case "placement":
            return Permissions((internal.blocked("*"),), (status, *_LOG), answers=True)
        case "preemption":
            return Permissions((), (status, *_LOG, internal.blocked("*")), answers=True)
        case "registry":
            return Permissions(
                leader_subjects, (status, *_REGISTRY_SERVES, *(as_user("*", it) for it in _REGISTRY_SERVES))
            )
        case "ledger":
            streams = (
                it.format(name) for it in _STREAM_CALLS for name in (subjects.EVENTS_STREAM, subjects.INBOX_STREAM)
            )
            announcements = *_LOG, internal.nudge("*"), internal.nudge_simulator("*"), subjects.ALL_EVENTS
            webhooks = internal.ALL_WEBHOOK_EVENTS, *(it.format(internal.WEBHOOKS_STREAM) for it in _WEBHOOK_CALLS)
            served = *_LEDGER_SERVES, *(as_user("*", it) for it in _LEDGER_SERVES)
            publish = *leader_subjects, *announcements, subjects.logs("*"), internal.admit("*"), *streams, *webhooks
            return Permissions(publish, (status, *served))
