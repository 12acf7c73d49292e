"""What the ledger and the proposers tell each other.

A shard's log is numbered without gaps inside an epoch, which is one ledger's time as leader. An entry holds all that
one transaction changed in the shard, so a replica never shows half of a command or of a decision.
"""

from typing import Literal, NamedTuple

from msgspec import Struct, msgpack

from apportion_engine import Change, Decision

Proposing = Literal["placement", "preemption"]
TURN_LASTS_S = 3

decode_changes = msgpack.Decoder(list[Change]).decode


class Head(NamedTuple):
    epoch: int
    position: int


class Heads(Struct):
    shards: dict[str, Head]


class Entry(Struct):
    """`changes` is an encoded list of them. It is left out if it is too large for a message, and must be fetched."""

    head: Head
    changes: bytes | None


class Fetch(Struct):
    """Asks for what comes after a head."""

    shard: str
    after: Head | None


class Fetched(Struct):
    """Encoded lists of changes that lead to `head`: from nothing in a `snapshot`, else from the head asked for."""

    head: Head
    snapshot: bool
    entries: list[bytes]


class Claim(Struct):
    """Asks for a shard's turn, or renews it."""

    shard: str
    service: Proposing
    proposer: str


class Turn(Struct):
    is_granted: bool


class Plan(Struct):
    """Nothing is taken of one whose claim is not granted."""

    claim: Claim
    decisions: list[Decision]


class Verdict(Struct):
    """The proposer must reach `head` before it plans again."""

    head: Head
    taken: int
