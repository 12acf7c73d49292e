"""Checking messages against the AsyncAPI document, as a program that has only the document would."""

import json
import re
from functools import reduce

from jsonschema import Draft7Validator

from apportion_reports.schemas import asyncapi


class Api:
    def __init__(self):
        self.document = json.loads(json.dumps(asyncapi.document()))
        self._validator = Draft7Validator(self.document)

    def resolved(self, part):
        while "$ref" in part:
            part = reduce(dict.__getitem__, part["$ref"].split("/")[1:], self.document)
        return part

    def channel(self, subject):
        """The name of the one channel that the subject belongs to."""
        names = [
            name
            for name, channel in self.document["channels"].items()
            if channel["address"] and re.fullmatch(re.sub(r"{\w+}", "[^.]+", channel["address"]), subject)
        ]
        assert len(names) == 1, f"{subject} has the channels {names}"
        return names[0]

    def sent(self, subject, body, headers=None):
        return self._one_of(self.document["channels"][self.channel(subject)]["messages"].values(), body, headers)

    def reply(self, subject, body, headers):
        return self._one_of(self.document["operations"][self.channel(subject)]["reply"]["messages"], body, headers)

    def _one_of(self, messages, body, headers):
        """The name of the one message that fits, since AsyncAPI allows no more."""
        problems = {
            message["name"]: [
                error.message
                for part, value in (("payload", body), ("headers", headers or {}))
                for error in self._validator.evolve(schema=message.get(part, {})).iter_errors(value)
            ]
            for message in map(self.resolved, messages)
        }
        fitting = [name for name, found in problems.items() if not found]
        assert len(fitting) == 1, (body, problems)
        return fitting[0]
