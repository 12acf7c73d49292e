"""Prints the public surface of the installed Apportion, as one fact a line. To record a release:

    python tests/e2e/compatibility/surface.py > tests/e2e/compatibility/releases/NAME/surface.txt

A later release is compatible if it still prints every line. The facts are worded so that an addition only adds lines,
unless old callers would have to know of it: all that an input requires is on one line, which a new requirement changes.
What is optional may still be given, so it also has the lines that it would have if it were required.
Descriptions and help are left out, since wording is not public.
"""

import ast
import asyncio
import importlib
import inspect
import json
import os
import subprocess
import sys
import typing
from types import UnionType

import click
from mcp import Client, StdioServerParameters
from pydantic import BaseModel

from apportion.model import Input
from apportion_cli.main import main

MODULES = "client", "blocking", "cluster", "clusterfile", "interactive", "messages", "views", "events", "errors"
_PLAIN = str, int, float, bool
_WORDING = "description", "title", "examples"


def facts():
    return sorted({*python_facts(), *command_facts("apportion", main), *subject_facts(), *asyncio.run(tool_facts())})


def python_facts():
    for module in (importlib.import_module(f"apportion.{name}") for name in MODULES):
        for name in _public_names(module):
            yield from _object_facts(f"python {module.__name__}.{name}", getattr(module, name))


def _public_names(module):
    """The names that it defines or lists in `__all__`, and not those that it only imports."""
    names = set(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names.update(ast.unparse(it) for it in getattr(node, "targets", None) or [node.target])
    return [it for it in names if not it.startswith("_") and not isinstance(getattr(module, it), typing.TypeVar)]


def _object_facts(path, value):
    yield f"{path} exists"
    if inspect.isclass(value) and not typing.get_origin(value):
        yield from _class_facts(path, value)
    elif inspect.isroutine(value):
        yield from _signature_facts(path, value)
    elif isinstance(value, _PLAIN):
        yield f"{path} = {value!r}"
    elif typing.get_origin(value):
        yield from (f"{path} may be {it}" for it in _alternatives(value))


def _class_facts(path, cls):
    bases = [it for it in cls.__mro__[1:] if it.__module__.removeprefix("apportion.") in MODULES]
    yield from (f"{path} is a {base.__name__}" for base in bases)
    for name in set(dir(cls)) - {*dir(BaseModel), *dir(Exception), *dir(dict) * typing.is_typeddict(cls)}:
        if not name.startswith("_"):
            yield from _object_facts(f"{path}.{name}", getattr(cls, name))
    if issubclass(cls, BaseModel):
        if issubclass(cls, Input):  # Programs build the inputs, and only read the other models.
            required = [name for name, it in cls.model_fields.items() if it.is_required()]
            yield from (f"{path} requires {it}" for it in _enough(required, sorted(cls.model_fields)))
        for name, field in cls.model_fields.items():
            default = "" if field.is_required() else f" = {field.get_default(call_default_factory=True)!r}"
            for it in {default, ""} if issubclass(cls, Input) else {default}:
                yield f"{path} field {name} (JSON {field.serialization_alias or name}){it}"
            yield from (f"{path} field {name} may be {it}" for it in _alternatives(field.annotation))
    elif typing.is_typeddict(cls):
        yield f"{path} requires {sorted(cls.__required_keys__)}"
        for name, annotation in cls.__annotations__.items():
            yield from (f"{path} key {name} may be {it}" for it in _alternatives(annotation))
    elif inspect.isfunction(cls.__init__):
        yield from _signature_facts(path, cls)


def _signature_facts(path, function):
    signature = inspect.signature(function)
    named = [it for it in signature.parameters.values() if it.kind is not it.VAR_KEYWORD]
    required = [it.name for it in named if it.default is it.empty]
    for given in _enough(required, list(signature.parameters)):
        yield f"{path} requires {given}{', and is async' * inspect.iscoroutinefunction(function)}"
    yield f"{path} returns {_type_name(signature.return_annotation)}"
    for position, it in enumerate(signature.parameters.values()):
        place = "by keyword" if it.kind is it.KEYWORD_ONLY else f"at {position} ({it.kind.description})"
        default = "" if it.default is it.empty else f" = {it.default!r}"
        for kind in {_type_name(it.annotation), *_alternatives(it.annotation)}:
            yield from {f"{path} takes {it.name}: {kind}{default} {place}", f"{path} takes {it.name}: {kind} {place}"}


def _enough(required, names):
    """What is required, alone and with each one of the others, in the order of `names`."""
    return [[it for it in names if it in required or it == more] for more in (None, *names)]


def _alternatives(annotation):
    """The members of a union or of a Literal, one by one."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    if origin is typing.Literal:
        return list(map(repr, arguments))
    if origin in (typing.Union, UnionType):
        return [it for each in arguments for it in _alternatives(each)]
    return [_type_name(annotation)]


def _type_name(annotation):
    """Without modules, validators and a Literal's values, so that moving a class or adding a state changes nothing."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type_name(arguments[0])
    if origin is typing.Literal:
        return "Literal"
    if origin in (typing.Union, UnionType):
        return " | ".join(map(_type_name, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(_type_name, arguments))}]"
    return getattr(annotation, "__name__", str(annotation)).replace("NoneType", "None").replace("_empty", "Any")


def command_facts(line, command):
    options = [it for it in command.params if isinstance(it, click.Option)]
    arguments = [it for it in command.params if isinstance(it, click.Argument)]
    for given in _enough([it.opts[0] for it in options if it.required], sorted(it.opts[0] for it in options)):
        for count in range(sum(it.required for it in arguments), len(arguments) + 1):
            yield f"command {line} requires {given} and {count} arguments"
    named = [(name, it) for it in options for name in (*it.opts, *it.secondary_opts)]
    for name, it in [*named, *((f"argument {n}", it) for n, it in enumerate(arguments, 1))]:
        values = "no" if getattr(it, "is_flag", False) else "any number of" if it.nargs < 0 else it.nargs
        default = f", by default {it.default!r}" if isinstance(it.default, _PLAIN) and it.default is not False else ""
        for repeats in {"", ", and repeats" * it.multiple}:  # An option that repeats may still be given once.
            yield f"command {line} {name} takes {values} value{'s' * (values != 1)}{repeats}{default}"
        yield from (f"command {line} {name} may be {choice}" for choice in getattr(it.type, "choices", ()))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{line} {name}", subcommand)


def subject_facts():
    document = json.loads(subprocess.check_output([sys.executable, "-m", "apportion_cli", "schema", "asyncapi"]))
    for operation in document["operations"].values():
        channel = document["channels"][_referred(operation["channel"])]
        subject = f"subject {channel['address']}"
        yield from (f"{subject} carries {name}" for name in channel["messages"])
        yield from (f"{subject} replies {_referred(it)}" for it in operation.get("reply", {}).get("messages", ()))
        yield from (f"{subject} is open to {tag['name']}" for tag in operation.get("tags", ()))
    for name, message in document["components"]["messages"].items():
        for part in ("payload", "headers"):
            yield from _schema_facts(f"message {name} {part}", message.get(part, {}))
    for name, schema in document["components"]["schemas"].items():
        yield from _schema_facts(f"schema {name}", schema)


async def tool_facts():
    arguments = ["-m", "apportion_cli", "mcp", "--from", os.devnull]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        tools = (await client.list_tools()).tools
    return [
        fact
        for tool in tools
        for part, schema in (("arguments", tool.input_schema), ("result", tool.output_schema))
        for fact in _schema_facts(f"tool {tool.name} {part}", schema, schema.get("$defs"), is_input=part == "arguments")
    ]


def _schema_facts(path, schema, private_definitions=None, is_input=False):
    """A reference is given by its name, unless it is among `private_definitions`, whose names may change."""

    def below(suffix, part):
        return _schema_facts(path + suffix, part, private_definitions, is_input)

    if "properties" in schema:
        required = sorted(schema.get("required", ()))
        if is_input or schema.get("additionalProperties") is False:
            yield from (f"{path} requires {it}" for it in _enough(required, sorted(schema["properties"])))
        else:
            yield from (f"{path} always has {name}" for name in required)
    for key, value in schema.items():
        if key == "$ref":
            name = _referred(schema)
            yield from below("", private_definitions[name]) if private_definitions else [f"{path} may be {name}"]
        elif key == "properties":
            for name, part in value.items():
                yield from list(below(f".{name}", part)) or [f"{path}.{name} exists"]
        elif key in ("anyOf", "oneOf", "allOf"):
            yield from (fact for part in value for fact in below("", part))
        elif key == "enum":
            yield from (f"{path} may be {it!r}" for it in value)
        elif key in ("items", "additionalProperties", "propertyNames") and isinstance(value, dict):
            yield from below(" keys" if key == "propertyNames" else "[]", value)
        elif key not in (*_WORDING, "required", "$defs"):
            yield f"{path} {key} {json.dumps(value, sort_keys=True)}"


def _referred(reference):
    return reference["$ref"].rpartition("/")[2]


if __name__ == "__main__":
    print(*facts(), sep="\n")
