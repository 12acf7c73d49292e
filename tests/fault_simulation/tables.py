"""The ledger's and the registry's tables, as dicts that answer the very statements which the real stores send.

A statement that is not listed here fails the run. test_tables.py holds the answers to those of a real Postgres.
"""

import asyncpg
from msgspec import json

from apportion_ledger.storage import store as ledger
from apportion_registry import store as registry
from tests.support.checker.judge import require


def _text(value):
    return json.encode(value).decode()


class LedgerTables:
    def __init__(self):
        self.epoch = self.serial = self.last_id = 0
        self.shards, self.queues, self.nodes, self.jobs, self.allocations, self.keys = {}, {}, {}, {}, {}, {}
        self.statements = {
            ledger._TAKE_OVER: self._take_over,
            ledger._DEFINE_WRITE: list,
            ledger.as_json("SELECT * FROM shards ORDER BY name"): lambda: _rows(self.shards.values(), "name"),
            ledger.as_json("SELECT * FROM queues ORDER BY position"): lambda: _rows(self.queues.values(), "position"),
            ledger.as_json("SELECT * FROM nodes ORDER BY position"): lambda: _rows(self.nodes.values(), "position"),
            ledger.as_json("SELECT * FROM allocations WHERE ended_ms IS NULL ORDER BY id"): self._live_allocations,
            ledger._LIVE_JOBS: self._live_jobs,
            ledger._PAST_ATTEMPTS: self._past_attempts,
            ledger._CLOSED_JOBS: self._closed_jobs,
            ledger._LOOK_UP: self._look_up,
            "DELETE FROM command_keys WHERE at_ms < $1": lambda _: [],  # No run lasts a day.
            "SELECT write($1, $2, $3)": self._write,
            "SELECT epoch FROM leader": lambda: [(self.epoch,)],
            ledger._SPECS: self._specs,
            ledger._RENDEZVOUS: self._rendezvous,
        }

    def _take_over(self, now_ms):
        self.epoch, self.last_id = max(self.epoch + 1, now_ms), max(self.last_id, now_ms * 1000)
        return [(self.epoch, self.serial, self.last_id)]

    def _live_allocations(self):
        return _rows(_live(self.allocations), "id")

    def _live_jobs(self, after, limit):
        jobs = [job for job in _live(self.jobs) if job["id"] > after][:limit]
        columns = (" ".join(str(job[column]) for job in jobs) for column in ("id", "submitted_ms", "name", "queue"))
        return [(*columns, "\n".join(_text(job["record"]) for job in jobs))] if jobs else []

    def _past_attempts(self):
        progress = []
        for job in _live(self.jobs):
            if ended := [it for it in self._launched(job["id"]) if "ended_ms" in it]:
                succeeded = sorted(it["replica"] for it in ended if it["outcome"] == "succeeded")
                failures = sum(it["outcome"] == "failed" for it in ended)
                progress.append((job["id"], succeeded or None, failures, max(it["ended_ms"] for it in ended)))
        return progress

    def _closed_jobs(self):
        closed = (job for job in _live(self.jobs) if "outcome" in job)
        return [(it["id"], it["queue"], it["outcome"], it["exit_code"], it["reason"]) for it in closed]

    def _look_up(self, names, keys):
        jobs = (it for it in self.jobs.values() if it["name"] in names)
        answered = (self.keys[key] for key in keys if key in self.keys)
        return [(True, it["name"], it["id"], it["queue"], _text(it["spec"])) for it in jobs] + [
            (False, it["key"], it["at_ms"], it["fingerprint"], _text(it["receipt"])) for it in answered
        ]

    def _specs(self, jobs):
        return [(job, _text(self.jobs[job]["spec"]), False) for job in jobs if job in self.jobs]

    def _rendezvous(self, jobs):
        firsts = {job: it for job in jobs for it in self._launched(job) if it["replica"] == 0}
        return [(job, it.get("rendezvous"), not it.keys() & {"started_ms", "ended_ms"}) for job, it in firsts.items()]

    def _launched(self, job):
        return [it for it in self.allocations.values() if it["job_id"] == job and "launched_ms" in it]

    def _write(self, parts):
        """The fence comes first, and any later failure ends the run, so nothing is ever rolled back."""
        for text, step, _ in parts:
            if step not in ("events", "actions"):
                self._write_step(step, json.decode(text))
        return []

    def _write_step(self, step, rows):
        match step:
            case "fence":
                if rows[:2] != [self.epoch, self.serial]:
                    raise asyncpg.SerializationError
                self.serial, self.last_id = self.serial + 1, rows[2]
            case "shards" | "queues" | "nodes":
                getattr(self, step).update((row["name"], row) for row in rows)
            case "deleted queues" | "deleted jobs":
                for key in rows:
                    getattr(self, step.split()[1]).pop(key, None)
            case "new jobs":
                taken = {job["name"] for job in self.jobs.values()}.intersection(row["name"] for row in rows)
                require(not taken, "duplicate run", f"{taken} are stored twice")
                self.jobs.update((row["id"], row) for row in rows)
            case "job ends":
                for row in rows:
                    self.jobs.get(row["id"], {}).update(row)
            case "allocations":
                for row in rows:
                    was = self.allocations.get(row["id"], {})
                    require("ended_ms" not in was, "duplicate run", f"an ended attempt of {row['job']} is changed")
                    self.allocations[row["id"]] = row
            case "keys":
                require(all(row["key"] not in self.keys for row in rows), "duplicate run", "a command ran twice")
                self.keys.update((row["key"], row) for row in rows)
            case _:
                raise NotImplementedError(f"the simulated tables have no step {step!r}")


def _live(table):
    return [row for row in table.values() if row.get("ended_ms") is None]


def _rows(rows, order):
    return [(_text(row),) for row in sorted(rows, key=lambda row: row[order])]


class RegistryTables:
    def __init__(self):
        self.version, self.unanswered, self.nodes = 0, None, {}
        self.statements = {
            "SELECT": lambda: [()],
            "SELECT version, facts FROM push": lambda: [(self.version, self.unanswered)],
            registry._ALL_FACTS: lambda: [(_text({"facts": [self.nodes[name] for name in sorted(self.nodes)]}),)],
            "UPDATE push SET version = version + 1, facts = $1": self._propose,
            registry._ACCEPT: self._accept,
            "UPDATE push SET facts = NULL": self._discard,
        }

    def _propose(self, facts):
        self.version, self.unanswered = self.version + 1, facts
        return []

    def _accept(self):
        facts = json.decode(self.unanswered)["facts"] if self.unanswered else ()
        self.nodes = {name: it for name, it in (self.nodes | {it["name"]: it for it in facts}).items() if it["spec"]}
        return self._discard()

    def _discard(self):
        self.unanswered = None
        return []
