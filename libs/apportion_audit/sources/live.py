"""A survey of the live cluster. It copies each shard's state from the ledger, and makes its dry runs on the copy."""

import asyncio
from collections import defaultdict
from datetime import timedelta
from statistics import fmean
from typing import TypeVar

from nats.aio.client import Client as Connection

from apportion import home
from apportion.durations import milliseconds
from apportion.errors import ForbiddenError, UnavailableError
from apportion.messages import Query
from apportion.subjects import Subject
from apportion.views import moment
from apportion.wire import transport
from apportion_audit.report import Series
from apportion_audit.sources.engine_states import add_readings, set_mean_utilisation, survey_states
from apportion_audit.survey import Evictions, JobUtilisation, Survey, WindowTotals
from apportion_audit.wording import span, the_last
from apportion_engine import State
from apportion_protocol import internal
from apportion_protocol.audit_messages import Lookback, MeasuredAttempt, UtilisationReport, Window, WindowStep
from apportion_protocol.bodies import decode, encode
from apportion_protocol.log_messages import ASK_HEADS, FETCH, Fetch, decode_changes

T = TypeVar("T")
R = TypeVar("R")
_UTILISATION_PERIOD, _EVICTIONS_PERIOD = timedelta(hours=1), timedelta(days=1)
_TIMEOUT_S, _RETRY_S = 120, 3


async def survey_live(window: timedelta | None = None) -> Survey:
    async with transport.connected(home.nats_url()) as connection:
        heads = await _ask(connection, ASK_HEADS, Query())
        lookback = Lookback(milliseconds(window or _EVICTIONS_PERIOD))
        evictions, measured, attempts, fetched, records = await asyncio.gather(
            _ask(connection, internal.EVICTIONS, lookback),
            ask_utilisation(connection, window),
            _ask_attempts(connection),
            asyncio.gather(*(_ask(connection, FETCH, Fetch(shard, None)) for shard in heads.shards)),
            _ask(connection, internal.WINDOW, lookback) if window else asyncio.sleep(0),
        )
    states = {shard: state_of(it.entries) for shard, it in zip(heads.shards, fetched, strict=True)}
    survey = survey_states(states, "the live cluster", evictions.now_ms)
    survey.at, survey.reader = moment(evictions.now_ms), connection.caller
    survey.evictions = [Evictions(it.rule, it.replicas, it.queue, it.lost_gpu_hours) for it in evictions.counts]
    survey.evictions_period = f"in {the_last(window or _EVICTIONS_PERIOD)}"
    _add_utilisation(survey, measured, window)
    _add_jobs(survey, attempts)
    if records and window:
        _add_window(survey, records, window)
    return survey


async def ask_utilisation(connection: Connection, window: timedelta | None) -> UtilisationReport | None:
    try:
        return await _ask(connection, internal.UTILISATION, Lookback(milliseconds(window or _UTILISATION_PERIOD)))
    except UnavailableError:
        return None


async def _ask_attempts(connection: Connection) -> list[MeasuredAttempt] | None:
    try:
        return (await _ask(connection, internal.ATTEMPTS, Query())).attempts
    except (ForbiddenError, UnavailableError):  # The cluster runs an earlier release.
        return None


def _add_jobs(survey: Survey, attempts: list[MeasuredAttempt] | None) -> None:
    if attempts is None:
        survey.unknown.append("Idle jobs are unknown, because the ledger did not list its attempts.")
    by_job = defaultdict[str, list[MeasuredAttempt]](list)
    for it in attempts or ():
        by_job[it.job].append(it)
    for job, its in by_job.items():
        mean = fmean([it.utilisation for it in its], [it.gpus * max(it.age_ms, 1) for it in its])
        gpus, age_ms = sum(it.gpus for it in its), max(it.age_ms for it in its)
        survey.jobs.append(JobUtilisation(job, its[0].queue, its[0].user, gpus, mean, age_ms))


def _add_utilisation(survey: Survey, measured: UtilisationReport | None, window: timedelta | None) -> None:
    if measured is None:
        survey.unknown.append("Utilisation is unknown, because the registry did not answer.")
        return
    survey.utilisation_period = f"over {the_last(window)}" if window else f"within {the_last(_UTILISATION_PERIOD)}"
    add_readings(survey, ((it.queue, it.job, it.gpus, it.utilisation) for it in measured.now))
    for info in survey.queues:
        set_mean_utilisation(info, *measured.hours.get(info.name, (0, 0)))


def _add_window(survey: Survey, records: Window, window: timedelta) -> None:
    survey.since = moment(records.since_ms)
    for info in survey.queues:
        if it := records.totals.get(info.name):
            info.window = WindowTotals(it.hours, it.allocated, it.starved, it.borrowed, it.peak_requested)
    observed = timedelta(hours=max((it.hours for it in records.totals.values()), default=0))
    if observed < 0.95 * window:
        survey.unknown.append(f"The ledger has records for only {span(observed)} of {the_last(window)}.")
        survey.utilisation_period = survey.utilisation_period and f"over {span(observed)}"
    by_queue = defaultdict[str, dict[int, WindowStep]](dict)
    for step in records.steps:
        by_queue[step.queue][step.number] = step
    count = (survey.now_ms - records.since_ms) // records.step_ms + 1
    for queue, steps in by_queue.items():
        every = [steps.get(number) for number in range(count)]
        lists = {name: [it and getattr(it, name) for it in every] for name in ("allocated", "requested", "quota")}
        survey.history.append(Series(queue=queue, step_seconds=records.step_ms / 1000, **lists))


def state_of(snapshot: list[bytes]) -> State:
    state = State()
    for page in snapshot:
        for change in decode_changes(page):
            state.apply(change)
    return state


async def _ask(connection: Connection, subject: Subject[T, R], message: T) -> R:
    answer = await transport.request(connection, subject, encode(message), timeout_s=_TIMEOUT_S, retry_s=_RETRY_S)
    return decode(subject.reply, answer)
