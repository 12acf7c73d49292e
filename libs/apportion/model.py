"""The two base classes of every contract, and the wording of their validation errors.

What people write is an `Input`: strict about unknown fields, lenient about case and empty entries. What Apportion
writes is an `Output`, whose readers ignore fields that a later release adds.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from apportion.errors import BadInputError, did_you_mean

T = TypeVar("T")
In = TypeVar("In", bound="Input")
Place = tuple[str | int, ...]
"""The path to a value in a document, such as ("jobs", 3, "queue")."""

_NAME = r"^[A-Za-z0-9._-]+$"
_NAME_OR_PATTERN = r"^[A-Za-z0-9._*?-]+$"
_LABEL_KEY = r"^[A-Za-z0-9._/-]+$"
_VARIABLE = r"^[A-Za-z_][A-Za-z0-9_]*$"
_IMAGE = r"^[A-Za-z0-9][A-Za-z0-9._/:@-]*$"
_ADDRESS = r"^[A-Za-z0-9._:%-]+$"
_ABSOLUTE = r"^/[^\p{Cc}]*$"
_PRINTABLE = r"^[^\p{Cc}]*$"
_NO_NUL = r"^[^\x00]*$"
_PATTERN_HINTS = {
    _NAME: "a name is made of letters, digits, '-', '_' and '.'",
    _NAME_OR_PATTERN: "a name is made of letters, digits, '-', '_' and '.', and a pattern also has '*' or '?'",
    _LABEL_KEY: "a key is made of letters, digits, '-', '_', '.' and '/'",
    _VARIABLE: "a variable's name is made of letters, digits and '_', and starts with no digit",
    _IMAGE: "expected an image such as python:3.13 or registry.example.org/team/trainer:v2",
    _ADDRESS: "expected a host name or an IP address",
    _ABSOLUTE: "expected a full path on the node, starting with '/'",
    _PRINTABLE: "control characters are not allowed",
    _NO_NUL: "the NUL character is not allowed",
}
_MAX_PROBLEMS_SHOWN = 10
MAX_SCRIPT_CHARACTERS = 1_000_000

AS_WRITTEN = "as written"
"""The context of a dump that goes to the ledger, which must see a doubtful value as it was written to warn of it."""

HIDDEN = "<hidden by apportion snapshot>"
"""Stands for a value that may be a secret. `apply` puts the stored value back."""

Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=253, pattern=_NAME)]
_NAME_FORMS = [{"title": "A name", "pattern": _NAME}, {"title": "A pattern", "pattern": _NAME_OR_PATTERN}]
NameOrPattern = Annotated[
    str,
    StringConstraints(strip_whitespace=True, max_length=253, pattern=_NAME_OR_PATTERN),
    WithJsonSchema({"type": "string", "maxLength": 253, "anyOf": _NAME_FORMS}),
]
LabelKey = Annotated[str, StringConstraints(strip_whitespace=True, max_length=253, pattern=_LABEL_KEY)]
ShortText = Annotated[str, StringConstraints(strip_whitespace=True, max_length=253, pattern=_PRINTABLE)]
Text = Annotated[str, StringConstraints(max_length=100_000, pattern=_NO_NUL)]
ScriptText = Annotated[str, StringConstraints(max_length=MAX_SCRIPT_CHARACTERS, pattern=_NO_NUL)]
Variable = Annotated[str, StringConstraints(strip_whitespace=True, max_length=253, pattern=_VARIABLE)]
Image = Annotated[str, StringConstraints(strip_whitespace=True, max_length=1000, pattern=_IMAGE)]
Address = Annotated[str, StringConstraints(strip_whitespace=True, max_length=253, pattern=_ADDRESS)]
AnyPath = Annotated[str, StringConstraints(strip_whitespace=True, max_length=4000, pattern=_PRINTABLE)]
FullPath = Annotated[str, StringConstraints(strip_whitespace=True, max_length=4000, pattern=_ABSOLUTE)]


def _without_empty_entries(value: object) -> object:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return [item for item in value if item is not None] if isinstance(value, list) else value


Tidy = Annotated[T, BeforeValidator(_without_empty_entries)]
"""A list or a mapping whose null entries are dropped."""

OrBlank = Annotated[T | None, BeforeValidator(lambda value: None if value == "" else value)]
"""Blank text counts as left out."""


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number (got {str(value).lower()})")
    return value


FAIL_FAST = Field(fail_fast=True)
"""Stops at the first error in a list or a mapping, since each error takes far more memory than its entry."""

NUMERIC = BeforeValidator(_refuse_bool)
"""Goes after a number's bounds. Without it, JSON's `true` counts as 1."""


def at_most(count: int) -> BeforeValidator:
    """Refuses a longer list or mapping before its entries are checked."""

    def check(value: object) -> object:
        if isinstance(value, dict | list | tuple) and len(value) > count:
            raise ValueError(f"has {len(value):,} entries; the maximum is {count:,}")
        return value

    return BeforeValidator(check)


def fold(word: str) -> str:
    """A keyword without case and word separators, so that `min_replicas` matches `minReplicas`."""
    return re.sub(r"[\s_-]", "", word).lower()


def any_case(literal: object) -> BeforeValidator:
    """Lets the choices of a Literal be written in any case."""
    choices = {fold(choice): choice for choice in get_args(literal)}
    return BeforeValidator(lambda value: choices.get(fold(value), value) if isinstance(value, str) else value)


def _keep_unknown(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, str) else validate(value)


OR_NEWER = WrapValidator(_keep_unknown)
"""For a Literal in an `Output`, to which a later release may add choices."""


def known_fields(given: Mapping[Any, object], names: Mapping[str, str]) -> dict[str, object]:
    """Give each key its spelling from `names`, and drop empty values. Raises ValueError for an unknown key."""
    fields: dict[str, object] = {}
    for key, value in given.items():
        name = names.get(key) or names.get(fold(str(key)))
        if name is None:
            known = dict.fromkeys(names.values())
            hint = did_you_mean(str(key)[:60], known) or f"; the fields are {', '.join(known)}"
            raise ValueError(f"unknown field {str(key)[:60]!r}{hint}")
        if name in fields:
            raise ValueError(f"{name!r} is given twice")
        if value is not None:
            fields[name] = value
    return fields


class Output(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True, defer_build=True
    )


class Input(Output):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise_keys(cls, given: object) -> object:
        return known_fields(given, _field_names(cls)) if isinstance(given, dict) else given

    def to_json(self) -> str:
        """Only what differs from the defaults."""
        return self.model_dump_json(exclude_defaults=True, context=AS_WRITTEN)


def build(model: type[In], /, **fields: object) -> In:
    """The model with these fields. Raises BadInputError."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise BadInputError(describe(error)) from None


@cache
def _field_names(model: type[BaseModel]) -> dict[str, str]:
    aliases = {name: field.alias or name for name, field in model.model_fields.items()}
    return {spelling: alias for name, alias in aliases.items() for spelling in (alias, name, fold(alias))}


def dotted(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{repr(part[:60])[1:-1]}" for part in place).lstrip(".")


def describe(error: ValidationError, name_place: Callable[[Place], str] = dotted) -> str:
    """One line for each problem: the place, then the cause."""
    problems = error.errors(include_url=False)
    shown = problems[:_MAX_PROBLEMS_SHOWN]
    lines = [": ".join(filter(None, (name_place(problem["loc"]), _cause(problem)))) for problem in shown]
    if len(problems) > len(shown):
        lines.append(f"and {len(problems) - len(shown)} more problems")
    return "\n".join(lines)


def _cause(problem: ErrorDetails) -> str:
    context, given = problem.get("ctx", {}), problem["input"]
    is_long = isinstance(given, Mapping | Sequence) and not isinstance(given, str)
    # These messages reach events and logs.
    may_be_secret = not {"env", "webhook", "script", "text"}.isdisjoint(problem["loc"])
    got = "" if is_long or may_be_secret else f" (got {given!r:.60})"
    match problem["type"]:
        case "value_error":
            return str(context["error"])
        case "string_pattern_mismatch":
            return _PATTERN_HINTS[context["pattern"]] + got
        case "missing":
            return "this field is required"
        case "model_type" | "dict_type":
            return f"expected a mapping of keys to values{got}"
        case "list_type":
            return f"expected a list{got}"
        case "json_invalid":
            return problem["msg"]
    return problem["msg"].replace("Input should", "should").replace(" after validation", "") + got
