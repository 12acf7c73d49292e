"""The user's choice of input: files, a Prometheus server or both, or else the live cluster."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion.client import Client
from apportion.errors import BadInputError
from apportion_audit.explain.job import JobExplanation, explain_job
from apportion_audit.sources.files import Prometheus, read_survey
from apportion_audit.sources.live import survey_live
from apportion_audit.survey import Survey
from apportion_audit.wording import gpus


class Source(NamedTuple):
    """`gpus` gives the size of shards whose nodes are unknown. An empty name means the only shard."""

    files: Sequence[str]
    prometheus: Prometheus | None
    window: timedelta | None
    gpus: dict[str, int]
    shard_label: str

    @property
    def is_live(self) -> bool:
        return not self.files and self.prometheus is None

    def survey(self) -> Survey:
        if self.is_live:
            survey = asyncio.run(survey_live(self.window))
        else:
            survey = read_survey(
                self.files, self.prometheus, self.window, self.shard_label, sum(self.gpus.values()) * MILLI
            )
        if self.gpus and survey.queues:
            shards = list(dict.fromkeys(it.shard for it in survey.queues))
            if not survey.is_kai or survey.states:
                raise BadInputError("--gpus: not needed, because this cluster's nodes are known; leave it out")
            sizes = {shard or shards[0]: size * MILLI for shard, size in self.gpus.items()}
            if sizes.keys() != set(shards) or ("" in self.gpus and shards[1:]):
                raise BadInputError(f"--gpus: give it as SHARD=N, once for each of {', '.join(shards)}")
            survey.gpus |= sizes
            for shard, size in sizes.items():
                allocated = sum(it.allocated or 0 for it in survey.queues if it.shard == shard and it.parent is None)
                if survey.has_tree and allocated > size:
                    raise BadInputError(
                        f"--gpus: too few. The queues of shard {shard} use {gpus(allocated)}; give at least that"
                    )
        return survey

    def explain_job(self, name: str) -> JobExplanation:
        async def explain_live() -> JobExplanation:
            async with Client.connect() as client:
                record, history = await client.job(name), await client.history(job=name, current=True)
            return explain_job(await survey_live(), name, record, history)

        return asyncio.run(explain_live()) if self.is_live else explain_job(self.survey(), name)
