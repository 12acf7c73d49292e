"""JSON Schema for the models, with each field in its usual spelling, using only the keywords of draft 7."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import core_schema

from apportion.amounts import GPU
from apportion.durations import parse_duration, parse_duration_or_unlimited, parse_time, write_duration
from apportion.model import Input
from apportion.resources import read_bounds, read_cap, read_gpu_bounds, read_offer, read_request, read_size
from apportion_reports.schemas import amounts
from apportion_reports.schemas.amounts import Schema

_READERS = {
    read_request: amounts.request,
    read_offer: amounts.offer,
    read_bounds: amounts.bounds,
    read_cap: amounts.cap,
}
_OF_TIME = {parse_duration: amounts.DURATION, parse_duration_or_unlimited: amounts.MOVE_LOSS, parse_time: amounts.TIME}


def definitions(models: Iterable[type[BaseModel]], place: str) -> tuple[dict[type, Schema], dict[str, Schema]]:
    """A reference to each model, and the definitions to put at `place`, such as "#/definitions"."""
    references, found = models_json_schema(
        [(model, "validation") for model in models], ref_template=f"{place}/{{model}}", schema_generator=_Generator
    )
    return {model: reference for (model, _), reference in references.items()}, found["$defs"]


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        is_strict = issubclass(schema["cls"], Input)
        return super().model_schema(schema) | ({"additionalProperties": False} if is_strict else {})

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> Schema:
        read = schema["function"]["function"]
        if read in _OF_TIME:
            return dict(_OF_TIME[read])
        if read is read_gpu_bounds:
            return amounts.bounds(GPU)
        assert isinstance(read, partial), f"{read} has no schema"
        return amounts.size(read.args[0]) if read.func is read_size else amounts.resources(_READERS[read.args[0]])

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        described = super().function_before_schema(schema)
        if schema["schema"]["type"] == "nullable" and "pattern" in described["anyOf"][0]:  # It is `OrBlank`.
            described["anyOf"][0]["pattern"] += "|^$"
        return described

    def dict_schema(self, schema: core_schema.DictSchema) -> Schema:
        """Pydantic's own schema would accept any value under a key that does not match the pattern."""
        described = super().dict_schema(schema)
        for pattern, values in described.pop("patternProperties", {}).items():
            described["additionalProperties"] = values
            described.setdefault("propertyNames", {})["pattern"] = pattern
        return described

    def str_schema(self, schema: core_schema.StringSchema) -> Schema:
        described = super().str_schema(schema)
        if "pattern" in described:  # Few validators know Unicode's categories.
            described["pattern"] = described["pattern"].replace(r"\p{Cc}", r"\x00-\x1f\x7f-\x9f")
        return described

    def encode_default(self, dft: Any) -> Any:
        return write_duration(dft) if isinstance(dft, timedelta) else super().encode_default(dft)

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name.replace("[", "Of").replace("]", ""))
