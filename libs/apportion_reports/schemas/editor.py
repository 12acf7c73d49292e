"""The cluster file's schema for editors: the models' schema, widened to accept all that the reader accepts.

The reader keeps YAML's scalars as text until a model converts them, but an editor gives them a type before it
validates. So the schema must accept `name: 010` as a number, and `preemptible: no` as a string.
"""

from apportion.cluster import Cluster
from apportion_reports.schemas.amounts import NUMBER, Schema, caseless
from apportion_reports.schemas.models import definitions

_PLACE = "#/definitions"
_BOOLEAN = "|".join((*map(caseless, ("true", "false", "yes", "no", "on", "off")), "[01tTfFyYnN]"))


def cluster_file() -> Schema:
    models = definitions([Cluster], _PLACE)[1]
    root = _widened(models.pop("Cluster"), "#")
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **root,
        "title": "Apportion cluster file",
        "definitions": {name: _widened(model, f"{_PLACE}/{name}") for name, model in models.items()},
    }


def _widened(given: Schema, place: str, *, may_be_empty: bool = True) -> Schema:
    schema = dict(given)
    if "type" not in schema and "anyOf" in schema:
        forms = [form for form in schema.pop("anyOf") if form != {"type": "null"}]
        if len(forms) == 1:
            return _widened(forms[0] | schema, place)
        return schema | {"anyOf": [_widened(form, f"{place}/anyOf/{n}") for n, form in enumerate(forms)]}
    if "$ref" in schema:
        return {"allOf": [{"$ref": schema.pop("$ref")}]} | schema  # Draft 7 ignores the siblings of a $ref.
    types = [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])
    match schema["type"]:
        case "object":
            schema |= _widened_members(schema, place)
        case "array":
            schema["items"] = _widened(schema["items"], f"{place}/items")
        case "string" if "enum" in schema:
            choices = schema.pop("enum")
            schema |= {
                "pattern": f"^({'|'.join(map(caseless, choices))})$",
                "patternErrorMessage": f"Expected one of {', '.join(choices)}.",
                "examples": choices,
            }
        case "string":
            types += ["number", "boolean"]
        case "integer" | "number":
            types.append("string")
            schema |= {"pattern": f"^-?{NUMBER}$", "patternErrorMessage": "Expected a number."}
        case "boolean":
            types += ["integer", "string"]
            schema |= {"minimum": 0, "maximum": 1, "pattern": f"^({_BOOLEAN})$"}
            schema["patternErrorMessage"] = "Expected true or false."
        case _:  # An amount or a duration.
            schema["patternErrorMessage"] = f"Write it like {' or '.join(map(str, schema['examples']))}."
    return schema | {"type": types + ["null"] * may_be_empty}


def _widened_members(schema: Schema, place: str) -> Schema:
    members: Schema = {}
    if fields := schema.get("properties"):
        members["properties"] = {
            name: _widened(field, f"{place}/properties/{name}", may_be_empty=name not in schema.get("required", ()))
            for name, field in fields.items()
        }
        members["patternProperties"] = {f"^{caseless(it)}$": {"$ref": f"{place}/properties/{it}"} for it in fields}
    if others := schema["additionalProperties"]:
        members["additionalProperties"] = _widened(others, f"{place}/additionalProperties")
        members["additionalProperties"].pop("examples", None)  # Editors would offer them for every key.
    return members
