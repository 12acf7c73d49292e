"""Judges the record of a chaos run. It knows only the public JSON, and what users and jobs wrote down.

`python tests/chaos/checker.py record.json` judges a run again.
"""

import json
import sys
from collections import Counter, defaultdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

OUTCOMES = "succeeded", "failed", "cancelled"
_NEVER = float("inf")
_ROUNDING_S = 0.001  # The ledger's times are whole milliseconds.


class Span(NamedTuple):
    """From `began` until `ended`, `who` had these amounts, each of which is named by a place and a resource."""

    who: str
    began: float
    ended: float
    amounts: dict


class Process(NamedTuple):
    """It ran at least until `ended`. One that was killed has no `status`."""

    job: str
    replica: int
    node: str
    gpus: list
    began: float
    ended: float
    status: int | None


def no_job_is_lost(record):
    known = {job["name"] for job in record["jobs"]}
    for submission in record["submissions"]:
        names = [job["name"] for job in submission["jobs"]]
        missing = [name for name in names if name not in known]
        if missing and submission["acknowledged"]:
            yield f"{missing} were acknowledged, and are gone"
        elif missing and missing != names:
            yield f"{missing} are missing from a submission that was taken"
    for name in sorted(known - _specs(record).keys()):
        yield f"nobody submitted {name}"


def each_job_has_one_outcome(record):
    told = _grouped(_events(record), lambda event: event["subject"])
    attempts, specs = _grouped(record["history"], lambda it: it["job"]), _specs(record)
    seen = _grouped((it for it in record["seen_jobs"] if it["state"] in OUTCOMES), lambda it: it["name"])
    for job in record["jobs"]:
        name, state, spec = job["name"], job["state"], specs.get(job["name"], {})
        kinds = [_kind(event) for event in told[name]]
        if state != ("failed" if spec.get("mustFail") else "succeeded") and not (
            state == "cancelled" and name in record["cancels"]
        ):
            yield f"{name} is {state}: {job['reason']}"
        elif [kind for kind in kinds if kind in ("submitted", *OUTCOMES)] != ["submitted", state] or kinds[-1] != state:
            yield f"{name} is {state}, and its events are {kinds}"
        elif any((it["state"], it["endedAt"]) != (state, job["endedAt"]) for it in seen[name]):
            yield f"{name} is {state}, and was seen to end otherwise"
        succeeded = sorted(it["replica"] for it in attempts[name] if it["outcome"] == "succeeded")
        failures = sum(it["outcome"] == "failed" for it in attempts[name])
        if state == "succeeded" and succeeded != list(range(job["replicas"])):
            yield f"{name} has succeeded with replicas {succeeded} of {job['replicas']}"
        if state == "failed" and failures != spec.get("retries", 0) + 1:
            yield f"{name} has failed after {failures} failures"


def the_events_are_those_of_the_history(record):
    first = {}
    for event in record["events"]:
        if first.setdefault(event["id"], event) != event:
            yield f"two different events have the id {event['id']}"
    for kind in ("placed", "started"):
        told = Counter(
            (it["subject"], it["data"]["replica"], it["data"]["placement"]["node"], _seconds(it["time"]))
            for it in first.values()
            if _kind(it) == kind
        )
        kept = Counter(
            (it["job"], it["replica"], it["node"], _seconds(it[f"{kind}At"]))
            for it in record["history"]
            if it[f"{kind}At"]
        )
        yield from (f"only an event says that {it} was {kind}" for it in told - kept)
        yield from (f"no event says that {it} was {kind}" for it in kept - told)


def no_replica_runs_twice(record):
    for replica, attempts in _grouped(record["history"], _replica).items():
        started = sorted((it for it in attempts if it["startedAt"]), key=lambda it: _seconds(it["startedAt"]))
        for earlier, later in pairwise(started):
            if _seconds(later["startedAt"]) < _seconds(earlier["endedAt"]):
                yield f"{replica} has allocations {earlier['id']} and {later['id']} at once"
            if earlier["outcome"] == "succeeded":
                yield f"{replica} ran again after it had succeeded"
    for replica, attempts in _grouped(processes(record), lambda it: (it.job, it.replica)).items():
        for earlier, later in pairwise(attempts):
            if later.began < earlier.ended:
                yield f"{replica} ran on {earlier.node} and {later.node} at once"
    for mark in record["marks"]:
        if mark["what"] == "clash":
            yield f"{_replica(mark)} found the lock {mark['over']} taken"


def each_process_has_an_allocation_of_its_own(record):
    unclaimed = _grouped(record["history"], _replica)
    for process in processes(record):
        candidates = unclaimed[process.job, process.replica]
        found = next((it for it in reversed(candidates) if _covers(it, process)), None)
        if not found:
            yield f"no allocation covers {process}"
            continue
        candidates.remove(found)
        if found["outcome"] in ("succeeded", "failed") and found["exitCode"] != process.status:
            yield f"allocation {found['id']} has {found['outcome']} with {found['exitCode']}, unlike {process}"
    real = {node["name"] for node in record["nodes"] if not node["simulated"]}
    for attempts in unclaimed.values():
        for it in attempts:
            if it["node"] in real and it["outcome"] == "succeeded":
                yield f"allocation {it['id']} of {it['job']} has succeeded, and never ran"


def nothing_is_overbooked(record):
    sizes = {(it["name"], name): size for it in record["nodes"] for name, size in it["resources"].items()}
    sizes |= {(it["name"], f"GPU {n}"): 1 for it in record["nodes"] for n in range(it["resources"]["gpu"])}
    limits = {(it["name"], name): size for it in record["queues"] for name, size in it["limit"].items()}
    for what, spans in {"started": _started, "promised": _promised, "running": _running}.items():
        yield from (f"{what}: {excess}" for excess in _excesses(spans(record), sizes))
    yield from _excesses(_started(record), limits)
    for node in record["seen_nodes"]:
        if any(amount > node["resources"].get(name, 0) for name, amount in node["allocated"].items()):
            yield f"{node['name']} was seen with {node['allocated']} of {node['resources']}"


def all_usage_returns_to_zero(record):
    for node in record["nodes"]:
        if node["replicas"] or any(node["allocated"].values()) or any(node["reserved"].values()):
            yield f"node {node['name']} has {node['replicas']} replicas, {node['allocated']} and {node['reserved']}"
    for queue in record["queues"]:
        if any(queue["allocated"].values()) or any(queue["requested"].values()):
            yield f"queue {queue['name']} has {queue['allocated']}, and asks for {queue['requested']}"
    for it in record["history"]:
        if not it["endedAt"]:
            yield f"allocation {it['id']} of {it['job']} is still {it['state']}"


CHECKS = (
    no_job_is_lost,
    each_job_has_one_outcome,
    the_events_are_those_of_the_history,
    no_replica_runs_twice,
    each_process_has_an_allocation_of_its_own,
    nothing_is_overbooked,
    all_usage_returns_to_zero,
)


def processes(record):
    """In the order of their starts."""
    found = []
    for first, *rest in _grouped(record["marks"], lambda it: (it["attempt"], it["pid"])).values():
        last = [first, *rest][-1]
        found.append(
            Process(*_replica(first), first["node"], first["gpus"], first["time"], last["time"], last.get("status"))
        )
    return sorted(found, key=lambda it: it.began)


def _started(record):
    for it in record["history"]:
        if it["startedAt"]:
            yield Span(it["job"], _seconds(it["startedAt"]), _seconds(it["endedAt"]), _amounts_of(it))


def _promised(record):
    """A victim's room may be promised again once it is told to stop. No event says when a cancelled one was."""
    evictions = _grouped((it for it in _events(record) if _kind(it) == "evicted"), lambda it: _replica(it["data"]))
    for it in record["history"]:
        if it["outcome"] != "cancelled":
            began = _seconds(it["placedAt"])
            stops = [time for event in evictions[_replica(it)] if (time := _seconds(event["time"])) >= began]
            yield Span(it["job"], began, min([_seconds(it["endedAt"]), *stops]), _amounts_of(it))


def _running(record):
    specs = _specs(record)
    for it in processes(record):
        share = min(specs[it.job].get("resources", {}).get("gpu", 0), 1)
        yield Span(it.job, it.began, it.ended, {(it.node, f"GPU {gpu}"): share for gpu in it.gpus})


def _amounts_of(allocation):
    node, resources = allocation["node"], allocation["resources"]
    amounts = {(place, name): amount for name, amount in resources.items() for place in (node, allocation["queue"])}
    return amounts | {(node, f"GPU {gpu}"): resources["gpu"] / len(allocation["gpus"]) for gpu in allocation["gpus"]}


def _excesses(spans, sizes):
    steps = [(time, sign, it) for it in spans if it.began < it.ended for time, sign in ((it.began, 1), (it.ended, -1))]
    in_use = Counter()
    for time, sign, span in sorted(steps, key=lambda step: step[:2]):
        for key, amount in span.amounts.items():
            in_use[key] += sign * round(1000 * amount)
            if sign > 0 and in_use[key] > 1000 * sizes.get(key, _NEVER):
                yield f"{span.who} takes {key} to {in_use[key] / 1000:g} of {sizes[key]} at {time}"


def _covers(allocation, process):
    return (
        (allocation["node"], allocation["gpus"]) == (process.node, process.gpus)
        and _seconds(allocation["placedAt"]) <= process.began
        and process.ended <= _seconds(allocation["endedAt"]) + _ROUNDING_S
    )


def _specs(record):
    return {job["name"]: job for submission in record["submissions"] for job in submission["jobs"]}


def _events(record):
    """One that was sent again counts once."""
    return {event["id"]: event for event in record["events"]}.values()


def _kind(event):
    return event["type"].removeprefix("apportion.job.")


def _replica(item):
    return item["job"], item["replica"]


def _seconds(moment):
    return datetime.fromisoformat(moment).timestamp() if moment else _NEVER


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    sys.exit("\n".join(f"{check.__name__}: {finding}" for check in CHECKS for finding in check(saved)) or 0)
