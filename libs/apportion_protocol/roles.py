"""What each role may do on NATS. The server enforces all of it, and the services check the requests again.

No issued credential but the ledger's reaches JetStream: it sends acknowledgements and stored messages to whatever
subject a client names, which would let that client publish anywhere.
"""

from typing import NamedTuple

from apportion import subjects
from apportion.callers import OWNER, Caller, Role, as_user
from apportion_protocol import internal

REFUSALS = "refused"  # Under a caller's inbox: where it hears of a request whose reply subject was not its own.

_READING = (
    *(subjects.JOBS, subjects.QUEUES, subjects.NODES, subjects.HISTORY, subjects.SNAPSHOT),
    *(subjects.EVENTS, subjects.ACTIONS),
    *(internal.ASK_HEADS, internal.FETCH, internal.EVICTIONS, internal.WINDOW, internal.USAGE),
)
_JOBS = subjects.SUBMIT, subjects.APPLY, subjects.CANCEL, subjects.DELETE, subjects.logs("*")
_NODES = subjects.CORDON, subjects.DRAIN, subjects.UNCORDON, subjects.DELETE_NODES
_SERVING = internal.OFFER, internal.HEARTBEAT, internal.READINGS, internal.SYNC
_PROPOSING = internal.ASK_HEADS, internal.FETCH, internal.CLAIM, internal.PROPOSE
_REQUESTS: dict[Role, tuple[str, ...]] = {
    "admin": (*_READING, *_JOBS, *_NODES),
    "submitter": (*_READING, *_JOBS),
    "viewer": _READING,
    "agent": _SERVING,
    "simulator": _SERVING,
    "ledger": (),
    "registry": (internal.NODE_FACTS,),
    "placement": _PROPOSING,
    "preemption": _PROPOSING,
}
_OF_THE_REGISTRY = *_NODES, internal.OFFER, internal.HEARTBEAT, internal.READINGS, internal.USAGE
_OF_THE_LEDGER = tuple(sorted({it for each in _REQUESTS.values() for it in each}.difference(_OF_THE_REGISTRY)))
_STREAM_CALLS = (
    *("$JS.API.STREAM.INFO.{}", "$JS.API.STREAM.CREATE.{}", "$JS.API.STREAM.UPDATE.{}", "$JS.API.STREAM.MSG.GET.{}"),
    *("$JS.API.CONSUMER.INFO.{}.*", "$JS.API.CONSUMER.CREATE.{}.>", "$JS.API.CONSUMER.DURABLE.CREATE.{}.*"),
    *("$JS.API.CONSUMER.MSG.NEXT.{}.*", "$JS.ACK.{}.>"),
)


class Permissions(NamedTuple):
    """With `answers`, it may publish once to the reply subject of each message that it gets.

    Such a role must not hear itself, or it could choose that subject.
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


def withheld(caller: Caller) -> tuple[str, ...]:
    """For a leader that may publish on all other subjects, since the owner's programs name any for their replies."""
    others = sorted({it for each in _REQUESTS.values() for it in each}.difference(_REQUESTS[caller.role]))
    plain = [it for it in (*others, internal.NODE_FACTS, subjects.INBOX) if it != subjects.logs("*")]
    of_the_ledger = "$JS.>", subjects.ALL_EVENTS, subjects.logs("*"), internal.HEADS, internal.log("*")
    return *plain, *(as_user("*", it) for it in others), *(of_the_ledger if caller.role == "registry" else ())


def _beyond_requests(caller: Caller) -> Permissions:
    status, log = internal.status(caller.role), (internal.HEADS, internal.log("*"))
    # Leave to answer is forgotten whenever a credential is issued or revoked, which a command must outlast.
    leading = "_INBOX.>", subjects.takeover(caller.role)
    match caller.role:
        case "admin" | "submitter" | "viewer":
            return Permissions((), (subjects.ALL_EVENTS,))
        case "agent":
            own = internal.nudge(caller.name), subjects.logs(caller.name), internal.status(f"agent.{caller.name}")
            return Permissions((), own, answers=True)
        case "simulator":
            return Permissions((), (internal.nudge_simulator("*"), internal.status("agent.simulated")), answers=True)
        case "placement":
            return Permissions((internal.blocked("*"),), (status, *log), answers=True)
        case "preemption":
            return Permissions((), (status, *log, internal.blocked("*")), answers=True)
        case "registry":
            return Permissions(leading, (status, *_OF_THE_REGISTRY, *(as_user("*", it) for it in _OF_THE_REGISTRY)))
        case "ledger":
            streams = (
                it.format(name) for it in _STREAM_CALLS for name in (subjects.EVENTS_STREAM, subjects.INBOX_STREAM)
            )
            news = *log, internal.nudge("*"), internal.nudge_simulator("*"), subjects.ALL_EVENTS
            served = *_OF_THE_LEDGER, *(as_user("*", it) for it in _OF_THE_LEDGER)
            return Permissions((*leading, *news, subjects.logs("*"), *streams), (status, *served))
