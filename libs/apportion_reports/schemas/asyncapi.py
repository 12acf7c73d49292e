"""The NATS API as an AsyncAPI 3.0 document, generated from the subjects that the client and the services use.

Its operations are seen from the side of the cluster, which receives requests and sends events. Internal subjects are
channels without messages or operations, so that a generated client ignores them.
"""

from collections.abc import Iterable, Mapping
from importlib.metadata import metadata
from types import NoneType
from typing import Any, get_args

from pydantic.alias_generators import to_camel

from apportion import subjects
from apportion.callers import as_user
from apportion.errors import KINDS
from apportion.events import TYPE_PREFIX, EventKind
from apportion.messages import ErrorReply, Exit, TerminalSize
from apportion.subjects import PARAMETER, Subject
from apportion.wire.channel import FRAME_BYTES, FRAME_HEADER, SILENCE_S, WINDOW
from apportion.wire.transport import DOWNLOAD_HEADER, ERROR_HEADER, PART_BYTES, UPLOAD_HEADER
from apportion_protocol import internal, log_messages, roles
from apportion_reports.schemas.amounts import Schema
from apportion_reports.schemas.models import definitions

_ABOUT = f"""\
Commands and queries are NATS requests in JSON. A command is taken whole or not at all, and is answered once it is
committed. Later releases may add fields, states, event types and subjects, so ignore what you do not know.

The cluster's owner uses the subjects under `{subjects.PREFIX}`. An issued credential sends each request under
`{as_user("{user}", subjects.PREFIX)}`, with a reply subject that starts with `_INBOX.{{user}}.`.

A body of more than {PART_BYTES >> 10} KiB travels in parts, which the schemas describe once they are joined.
"""
_PART = {"type": "string", "pattern": r"^\S+ \d+ \d+$"}
_UPLOAD = "`ID INDEX COUNT`, on each part of a large request. Only the last part gets a reply with a body."
_DOWNLOAD = "`ID INDEX COUNT`. A large reply comes as its part 0. To get another, send this back with its index."
_STREAMS = {subjects.INBOX: subjects.INBOX_STREAM, subjects.JOB_EVENTS: subjects.EVENTS_STREAM}
_FRAMES = f"""\
The frames of a stream that `enter` has opened. Each has at most {FRAME_BYTES >> 10} KiB, and the header \
`{FRAME_HEADER}: KIND NUMBER TAKEN`. Each end numbers its own frames from 0, but for `ack`, `resend` and `close`. \
TAKEN counts those of the other end that it has read. No end may be more than {WINDOW} ahead of the other's TAKEN.\
"""
# By kind: who may send it, its body, and what it means.
_FRAME_KINDS: dict[str, tuple[tuple[str, ...], type | None, str]] = {
    "data": (("in", "out"), bytes, "Bytes of standard input or output, of a terminal, or of a connection."),
    "stderr": (("out",), bytes, "Bytes of standard error."),
    "eof": (("in", "out"), None, "No more `data` follows in this direction."),
    "resize": (("in",), TerminalSize, "The terminal has a new size."),
    "exit": (("out",), Exit, "The process has exited. No output follows."),
    "ack": (
        ("in", "out"),
        None,
        f"Send one first, and then each second: {SILENCE_S} s of silence end the stream. NUMBER is your next frame's.",
    ),
    "resend": (("in", "out"), None, "Frames were lost. Send them again, from NUMBER on."),
    "close": (("in", "out"), bytes, "Ends the stream. The body is empty, or that of an ErrorReply."),
}
_PARAMETERS = {
    "user": "The credential's user name, such as submitter~team~vision, with each dot written %2E.",
    "stream": "The stream's id. The reply to `enter` has the whole subject.",
}
_ERRORS = {
    "badInput": "Refused, and nothing has changed.",
    "notFound": "Refused, because something that it names does not exist.",
    "forbidden": "Refused, because the credential's role does not allow it.",
    "unavailable": "It may or may not have been committed. Send it again.",
    "internal": "A fault in Apportion. The service's log has the cause.",
}
_EVENTS: dict[EventKind, str] = {
    "submitted": "The job was accepted and stored.",
    "rejected": "A submission to the inbox was refused.",
    "held": "Resources are held for a waiting job, so that later ones cannot delay it.",
    "placed": "A replica was given a node.",
    "lent": "A replica was placed in room that is held for another job, and is stopped when that can start.",
    "started": "A replica has started on its node.",
    "evicted": "A replica was told to stop: to make room, for a drain or a reservation, or because its gang broke.",
    "exited": "A replica has exited.",
    "requeued": "The job has no replicas left, and is pending again.",
    "reassigned": "Its queue was given children, and the job has moved to one of them. What runs is not disturbed.",
    "updated": "The job's priority, time limit or queue was changed.",
    "paused": "The job starts nothing until it is resumed.",
    "resumed": "The job may start again.",
    "succeeded": "The job has succeeded.",
    "failed": "The job has failed, and will not be retried.",
    "cancelled": "The job was cancelled.",
    "deleted": "The job was deleted, so its name can be used again.",
}


def document() -> Schema:
    modules = subjects, internal, log_messages
    declared = [it for module in modules for it in vars(module).values() if isinstance(it, Subject)]
    public = [it for it in declared if it.startswith(subjects.PREFIX)]
    requests = [it for it in public if it.reply is not NoneType]
    replies: list[Any] = [*(it.reply for it in requests), ErrorReply]
    payloads, schemas = definitions([*(it.body for it in public), *replies, TerminalSize, Exit], "#/components/schemas")
    names = {model: payload["$ref"].rpartition("/")[2] for model, payload in payloads.items()}

    messages = {names[it.body]: _message(payloads[it.body], UPLOAD_HEADER, DOWNLOAD_HEADER) for it in requests}
    messages |= {names[reply]: _message(payloads[reply], DOWNLOAD_HEADER) for reply in replies}
    messages[names[ErrorReply]] = _error(payloads[ErrorReply])
    messages["InboxSubmit"] = {"payload": payloads[subjects.INBOX.body]}
    events = {f"Job{it.title()}": _event(it, payloads[subjects.JOB_EVENTS.body]) for it in get_args(EventKind)}

    channels, operations = {}, {}

    def add(subject: Subject[Any, Any], address: str, action: str, carried: Iterable[str], **more: object) -> None:
        name = _name(address)
        channels[name] = _channel(address, carried)
        if stream := _STREAMS.get(subject):
            channels[name]["description"] = f"The JetStream stream {stream} keeps these messages."
        operations[name] = {"action": action, "summary": subject.summary, "channel": _ref(f"channels/{name}"), **more}

    for it in requests:
        answers = [_ref(f"channels/replies/messages/{names[model]}") for model in (it.reply, ErrorReply)]
        reply = {"channel": _ref("channels/replies"), "messages": answers}
        add(it, it, "receive", [names[it.body]], reply=reply, tags=[{"name": "owner"}])
        allowed = [{"name": role} for role in roles.senders(PARAMETER.sub("*", it))]
        add(it, as_user("{user}", it), "receive", [names[it.body]], reply=reply, tags=allowed)
    add(subjects.INBOX, subjects.INBOX, "receive", ["InboxSubmit"], tags=[{"name": "owner"}])
    add(subjects.JOB_EVENTS, subjects.JOB_EVENTS, "send", events)
    for address, action in zip(subjects.stream("{node}", "{user}", "{stream}"), ("receive", "send"), strict=True):
        kinds = [kind for kind, (ways, _, _) in _FRAME_KINDS.items() if address.rpartition(".")[2] in ways]
        frames = {f"{kind.title()}Frame": _frame(kind, payloads) for kind in kinds}
        messages |= frames
        name = f"stream{address.rpartition('.')[2].title()}"
        channels[name] = _channel(address, frames) | {"description": _FRAMES}
        tags = [{"name": role} for role in ("owner", *roles.senders(subjects.ENTER))]
        operations[name] = {"action": action, "channel": _ref(f"channels/{name}"), "tags": tags}
    channels["replies"] = _channel(None, [names[it] for it in replies]) | {
        "description": "The request's reply subject."
    }
    for it in declared:
        if it not in public and "*" not in it:
            remark = {"summary": it.summary, "description": "Private: any release may change it."}
            channels[_name(it)] = _channel(it, ()) | remark | {"tags": [{"name": "internal"}]}

    package = metadata("apportion")
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "Apportion", "version": package["Version"], "description": _ABOUT},
        "defaultContentType": "application/json",
        "servers": {"nats": {"host": "localhost:4222", "protocol": "nats", "security": [{"type": "userPassword"}]}},
        "channels": channels,
        "operations": operations,
        "components": {
            "messages": {name: {"name": name} | message for name, message in (messages | events).items()},
            "schemas": schemas,
        },
    }


def _name(address: str) -> str:
    """`apportion.as.{user}.v1.get.jobs` is `asUserGetJobs`."""
    words = [it for it in address.replace("{user}", "user").split(".")[1:] if it != "v1" and "{" not in it]
    return to_camel("_".join(words).replace("-", "_"))


def _channel(address: str | None, messages: Iterable[str]) -> Schema:
    channel: Schema = {"address": address and str(address)}
    for name in PARAMETER.findall(address or ""):
        meaning = _PARAMETERS.get(name, f"The {name}'s name, with each dot written %2E.")
        channel.setdefault("parameters", {})[name] = {"description": meaning}
    return channel | {"messages": {name: _ref(f"components/messages/{name}") for name in messages}}


def _message(payload: Schema, *headers: str) -> Schema:
    meanings = {UPLOAD_HEADER: _UPLOAD, DOWNLOAD_HEADER: _DOWNLOAD}
    described = {name: _PART | {"description": meanings[name]} for name in headers}
    return {"headers": {"type": "object", "properties": described}, "payload": payload}


def _frame(kind: str, payloads: Mapping[Any, Schema]) -> Schema:
    _, body, summary = _FRAME_KINDS[kind]
    header = {FRAME_HEADER: {"type": "string", "pattern": rf"^{kind} \d+ \d+$"}}
    message: Schema = {"summary": summary, "headers": {"type": "object", "properties": header, "required": [*header]}}
    if body is bytes:
        return message | {"contentType": "application/octet-stream", "payload": {"type": "string", "format": "binary"}}
    return message | ({"payload": payloads[body]} if body else {})


def _error(payload: Schema) -> Schema:
    meanings = "\n".join(f"- `{code}`: {_ERRORS[code]}" for code in KINDS)
    header = {"type": "string", "enum": list(KINDS), "description": f"The same as the body's code.\n\n{meanings}"}
    return {
        "summary": "The reply to a request that has failed.",
        "headers": {"type": "object", "properties": {ERROR_HEADER: header}, "required": [ERROR_HEADER]},
        "payload": payload,
    }


def _event(kind: EventKind, payload: Schema) -> Schema:
    typed = {"type": "object", "properties": {"type": {"const": TYPE_PREFIX + kind}}}
    content_type = "application/cloudevents+json"
    return {"summary": _EVENTS[kind], "contentType": content_type, "payload": {"allOf": [payload, typed]}}


def _ref(path: str) -> Schema:
    return {"$ref": f"#/{path}"}
