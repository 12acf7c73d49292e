"""What the ledger tells an agent when it lets a client into a job. The stream itself is in `apportion.wire.channel`."""

from apportion.messages import Enter
from apportion.model import Output


class Admission(Output):
    """`user` is the client's token in the stream's subjects. From `expiresS`, a Unix time, it must be shut out."""

    allocation: int
    user: str
    expires_s: int | None
    request: Enter
