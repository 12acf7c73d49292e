"""Everything that a quiet cluster reports, except what depends on the clock, to compare it with its restored copy."""

from typing import Any

from pydantic_core import to_jsonable_python

from apportion.client import Client
from apportion_audit.audit import audit
from apportion_audit.sources.live import survey_live


async def read_state(client: Client) -> dict[str, Any]:
    snapshot = (await client.snapshot()).model_dump(mode="json", exclude_defaults=True)
    for job in snapshot.get("jobs", ()):
        for replica in job.get("running", ()):
            replica.pop("age", None)
    report = audit(await survey_live()).model_dump(mode="json", exclude={"at"})
    for finding in report["idle"]:  # The hours that were measured grow while jobs run.
        finding["details"] = [it for it in finding["details"] if not it.endswith("of measurements.")]
    lists = {
        "jobs": await client.jobs(),
        "history": await client.history(),
        "actions": await client.actions(),
        "queues": await client.queues(),
        "nodes": await client.nodes(),
    }
    return {"snapshot": snapshot, "audit": report} | {name: to_jsonable_python(it) for name, it in lists.items()}
