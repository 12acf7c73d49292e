"""The agent's settings, from its file and its flags. docs/nodes.md describes each field."""

import socket
from functools import partial
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError

from apportion import clusterfile, documents
from apportion.amounts import (
    CPU,
    DISK,
    GPU,
    GPU_MEMORY,
    HUNDRED_PERCENT,
    MEMORY,
    MILLI,
    UNLIMITED,
    Amount,
    parse_amount,
)
from apportion.cluster import DEFAULT_SHARD, Environment, Labels, Node, Overcommit
from apportion.errors import BadInputError
from apportion.model import (
    FAIL_FAST,
    NUMERIC,
    Address,
    FullPath,
    Input,
    Name,
    OrBlank,
    ShortText,
    Tidy,
    any_case,
    build,
    describe,
)
from apportion.resources import read_each, read_offer, read_size, size_of
from apportion.wire.addresses import Endpoint

_MAX_FILE_BYTES = 1 << 20
_EngineChoice = Literal["auto", "docker", "podman", "none"]


def _percentage(resource: str, written: object) -> Amount | None:
    amount = parse_amount(resource, written)
    if amount.percent and amount.value > HUNDRED_PERCENT:
        raise ValueError(f"{written} is more than the machine has; write at most 100%, or a plain amount")
    return amount if amount.percent else None


def _size_or_percentage(resource: str, written: object) -> Amount:
    return _percentage(resource, written) or read_size(resource, written)


def _offered(resource: str, written: object) -> Amount | None:
    return None if written is None else _percentage(resource, written) or read_offer(resource, written)


def _whole_threads(written: object) -> Amount:
    amount = _size_or_percentage(CPU, written)
    if not amount.percent and amount.value % MILLI:
        raise ValueError(f"the pool needs a whole number of threads, not {written}")
    return amount


def _log_size(written: object) -> Amount:
    if (amount := read_size(DISK, written)).value < 64 << 10:
        raise ValueError(f"{written} is too small; the minimum is 64Ki")
    return amount


def _host(written: object) -> object:
    if not isinstance(written, str):
        return written
    try:
        endpoint = Endpoint.parse(written)
    except BadInputError as error:
        raise ValueError(str(error)) from None
    if endpoint.port:
        raise ValueError("give the host without a port; each gang gets its own")
    if endpoint.is_wildcard:
        raise ValueError("it stands for all addresses; name the one at which other nodes reach this one")
    return endpoint.host


def _memlock(written: object) -> Amount:
    return UNLIMITED if parse_amount(MEMORY, written) == UNLIMITED else read_size(MEMORY, written)


class PoolSettings(Input):
    cores: Annotated[Amount, PlainValidator(_whole_threads)] | None = None
    overcommit: Overcommit = 1


class Thresholds(Input):
    """The minimum free memory and disk, and the maximum of runnable threads for each CPU. 0 switches a check off."""

    memory: Annotated[Amount, PlainValidator(partial(_size_or_percentage, MEMORY))] = parse_amount(MEMORY, "2%")
    disk: Annotated[Amount, PlainValidator(partial(_size_or_percentage, DISK))] = parse_amount(DISK, "1Gi")
    load: Annotated[float, Field(ge=0), NUMERIC] = 4


class Settings(Input):
    name: Name | None = None
    shard: Name = DEFAULT_SHARD
    node_class: OrBlank[ShortText] = Field(default=None, alias="class")
    labels: Labels = Field(default_factory=dict)
    resources: Annotated[dict[str, Amount], PlainValidator(partial(read_each, _offered))] = Field(default_factory=dict)
    gpu_memory: Annotated[Amount, PlainValidator(partial(_size_or_percentage, GPU_MEMORY))] | None = None
    shared_cpu: PoolSettings = PoolSettings()
    user: OrBlank[ShortText] = None
    users: Tidy[dict[Name, ShortText]] = Field(default_factory=dict)
    min_uid: Annotated[int, Field(ge=0, lt=1 << 32), NUMERIC] = 1000
    work_dir: FullPath = "/var/tmp"
    address: OrBlank[Annotated[Address, BeforeValidator(_host)]] = None
    env: Environment = Field(default_factory=dict)
    container_engine: Annotated[_EngineChoice, any_case(_EngineChoice)] = "auto"
    mounts: Tidy[Annotated[list[FullPath], FAIL_FAST]] = Field(default_factory=list)
    devices: Tidy[Annotated[list[FullPath], FAIL_FAST]] | None = None
    memlock: Annotated[Amount, PlainValidator(_memlock)] = UNLIMITED
    private_shm: bool = True
    log_size: Annotated[Amount, PlainValidator(_log_size)] = parse_amount(DISK, "64Mi")
    kept_logs: Annotated[Amount, size_of(DISK)] = parse_amount(DISK, "1Gi")
    pressure: Thresholds = Thresholds()

    @property
    def gpu_count(self) -> int:
        """How many GPUs the admin offers as a plain amount, or 0."""
        amount = self.resources.get(GPU)
        return amount.value // MILLI if amount and not amount.percent else 0

    @property
    def node_name(self) -> str:
        return build(Node, name=self.name or socket.gethostname()).name


def read_settings(file: str | None, flags: dict[str, object]) -> Settings:
    """A flag wins over the file, entry by entry. Raises BadInputError."""
    settings = Settings()
    if file is not None:
        with clusterfile.blaming(file):
            found = documents.read(file, _MAX_FILE_BYTES)
            if found[1:]:
                raise BadInputError("has more than one YAML document; an agent's file describes one machine")
            try:
                settings = Settings.model_validate(found[0] if found else {})
            except ValidationError as error:
                raise BadInputError(describe(error)) from None
    given, changes = build(Settings, **flags), {}
    for field in given.model_fields_set:
        old, new = getattr(settings, field), getattr(given, field)
        if isinstance(new, PoolSettings):
            new = old.model_copy(update={name: getattr(new, name) for name in new.model_fields_set})
        changes[field] = old | new if isinstance(new, dict) else old + new if isinstance(new, list) else new
    return settings.model_copy(update=changes)
