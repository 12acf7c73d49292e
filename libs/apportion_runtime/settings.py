"""The environment variables that configure the services. A variable that is empty counts as not set.

Each service reads only the class that concerns it, so a bad value stops only the services that would use it:

    LedgerSettings.read().history_s   # 7776000.0 with APPORTION_KEEP_HISTORY=90d

pydantic-settings is slow to import, so everyday commands must not import this module. They need only the addresses of
the servers, which `apportion.home` reads.
"""

import re
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from apportion.durations import parse_duration
from apportion.errors import BadInputError

HEALTH_FILE = "APPORTION_HEALTH_FILE"
KEEP_HISTORY = "APPORTION_KEEP_HISTORY"
KEEP_SAMPLES = "APPORTION_KEEP_SAMPLES"
KEEP_EVENTS = "APPORTION_KEEP_EVENTS"
KEEP_EVENT_COUNT = "APPORTION_KEEP_EVENT_COUNT"
STREAM_REPLICAS = "APPORTION_STREAM_REPLICAS"
MAX_JOBS = "APPORTION_MOST_JOBS"

_NO_LIMIT = "unlimited", "forever", "-1"
_MIN_RETENTION_S = 60  # A client that waits for a job must have time to see how it ended.


def _seconds(text: str) -> float:
    """Refuses `90` and `6m`: if they meant 90 days or 6 months, reading them as usual would delete all history."""
    seconds = parse_duration(text).total_seconds()
    if re.fullmatch(r"[\d.]+\s*m?", text):
        raise ValueError(f"{text!r} is easily misread; write it in days, hours or seconds, like 90d, 12h or 600s")
    if seconds < _MIN_RETENTION_S:
        raise ValueError(f"{text!r} is too short; the minimum is {_MIN_RETENTION_S}s")
    return seconds


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,14}", text):
        raise ValueError(f"expected a number from 1, in at most 15 plain digits, not {text[:100]!r}")
    return int(text)


def _stream_replicas(text: str) -> int:
    if not re.fullmatch(r"[1-5]", text):
        raise ValueError(f"expected a number from 1 to 5, not {text[:100]!r}")
    return int(text)


def _optional(parse: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda text: parse(text.strip()) if text and text.strip() else None)


def _optional_limit(parse: Callable[[str], float]) -> BeforeValidator:
    def limit(text: str) -> float:
        try:
            return inf if text.lower() in _NO_LIMIT else parse(text.lower())
        except ValueError as error:
            raise ValueError(f"{error}; `unlimited` sets no limit") from None

    return _optional(limit)


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(case_sensitive=True, frozen=True)

    @classmethod
    def read(cls) -> Self:
        """Raises BadInputError, which names each variable that is wrong."""
        try:
            return cls()
        except ValidationError as error:
            lines = (f"{it['loc'][0]}: {it.get('ctx', {}).get('error', it['msg'])}" for it in error.errors())
            raise BadInputError("\n".join(lines)) from None


class HealthSettings(_Settings):
    """For every service."""

    file: Annotated[Path | None, _optional(Path)] = Field(None, validation_alias=HEALTH_FILE)


class RetentionSettings(_Settings):
    """For the ledger and the registry: how much of the past is kept. Each is infinite for `unlimited`."""

    history_s: Annotated[float | None, _optional_limit(_seconds)] = Field(None, validation_alias=KEEP_HISTORY)
    samples_s: Annotated[float | None, _optional_limit(_seconds)] = Field(None, validation_alias=KEEP_SAMPLES)
    events_s: Annotated[float | None, _optional_limit(_seconds)] = Field(None, validation_alias=KEEP_EVENTS)
    event_count: Annotated[float | None, _optional_limit(_count)] = Field(None, validation_alias=KEEP_EVENT_COUNT)


class LedgerSettings(RetentionSettings):
    """`stream_replicas` is the number of NATS servers that keep each stream. `max_jobs` counts jobs not yet ended."""

    stream_replicas: Annotated[int | None, _optional(_stream_replicas)] = Field(None, validation_alias=STREAM_REPLICAS)
    max_jobs: Annotated[int | None, _optional(_count)] = Field(None, validation_alias=MAX_JOBS)
