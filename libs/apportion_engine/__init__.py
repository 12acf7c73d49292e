"""The scheduling engine: every decision that Apportion makes. It has no I/O, no clock and no randomness.

This module is its front door. Other packages import from here, and from none of its inner modules.

    State ---> Scheduler ---> Decision ---> Applier ---> Change ---> State
               searches in a                rechecks
               Session

Its parts, each of which uses only those above it:

    arrays.py      tables that grow
    compiling.py   how Numba compiles the kernels
    records/       what is sent and stored: the job record, the changes of the log, decisions
    model/         what a shard consists of
    scoring/       ranking nodes for a replica, on the CPU or a GPU
    fairshare.py   dividing the shard among the queues
    turns.py       whose turn it is among the users of a queue
    session.py     the shares, the backlog and undo, for one round
    policy/        the rules: order, admission, who may evict whom
    sieve/         which of all the waiting jobs are worth a search, and on which nodes
    actions/       the searches: allocate, evict and hold. `actions/evict.py` follows one eviction through.
    reporting/     pending reasons, eviction messages, and views
    applier/       rechecking decisions, the life cycles, and the gates of jobs that may not start yet
    scheduler.py   runs the actions, for the services, `plan` and `simulate` alike
    what_if.py     dry runs, for the audit
    offline/       loading a cluster file, and `plan`
    warming.py     compiling the kernels before the first round

docs/glossary.md defines the words.
"""

from apportion_engine.applier import edits
from apportion_engine.applier.applier import Applier
from apportion_engine.applier.gates import Awaited, GateObserver, Gates, Unit
from apportion_engine.applier.observer import Ending, Observer
from apportion_engine.fairshare import Grant, divide_gpus, trace_division
from apportion_engine.model.columns import GPU as GPU_COLUMN
from apportion_engine.model.columns import UNBOUNDED, plus, within
from apportion_engine.model.entities import LONG_AGO_MS, NEVER, Allocation, Job, Node
from apportion_engine.model.job_table import as_added
from apportion_engine.model.layout import Fit
from apportion_engine.model.life_cycle import JobProgress, allocation_state, job_state
from apportion_engine.model.queues import FACTOR_ONE, Queue, Shares, Tree, UserCap
from apportion_engine.model.requests import with_exact_share
from apportion_engine.model.reservations import access_of, is_for
from apportion_engine.model.snapshot import snapshot
from apportion_engine.model.state import State
from apportion_engine.model.users import RUNNING
from apportion_engine.offline.file_gates import FileGates, close_gates
from apportion_engine.offline.loading import load, load_without_gates, require_few_replicas, require_few_resources
from apportion_engine.offline.planning import plan, settle
from apportion_engine.policy.admission import counted_by_cap, is_capped
from apportion_engine.records import changes, translate
from apportion_engine.records.changes import Change
from apportion_engine.records.decisions import Decision, Placement, Victim
from apportion_engine.records.job_batch import JobBatch
from apportion_engine.records.job_record import JOB_RECORD_VERSION, JobRecord
from apportion_engine.records.values import (
    CLASS_LABEL,
    WEIGHT_ONE,
    AllocatedResources,
    Hardware,
    QueueBounds,
    QueueSpec,
    Request,
    ReservationSpec,
)
from apportion_engine.reporting import views
from apportion_engine.reporting.evictions import gpu_seconds
from apportion_engine.reporting.outlook import Outlook
from apportion_engine.reporting.reasons import PendingReasons
from apportion_engine.scheduler import Mode, Scheduler
from apportion_engine.scoring.backends import Scoring, describe_backend, gpu_problem
from apportion_engine.turns import turn_of_job, turn_of_user
from apportion_engine.warming import warm_up, warm_up_preemption
from apportion_engine.what_if import WhatIf

__all__ = [
    "CLASS_LABEL",
    "FACTOR_ONE",
    "GPU_COLUMN",
    "JOB_RECORD_VERSION",
    "LONG_AGO_MS",
    "NEVER",
    "RUNNING",
    "UNBOUNDED",
    "WEIGHT_ONE",
    "AllocatedResources",
    "Allocation",
    "Applier",
    "Awaited",
    "Change",
    "Decision",
    "Ending",
    "FileGates",
    "Fit",
    "GateObserver",
    "Gates",
    "Grant",
    "Hardware",
    "Job",
    "JobBatch",
    "JobProgress",
    "JobRecord",
    "Mode",
    "Node",
    "Observer",
    "Outlook",
    "PendingReasons",
    "Placement",
    "Queue",
    "QueueBounds",
    "QueueSpec",
    "Request",
    "ReservationSpec",
    "Scheduler",
    "Scoring",
    "Shares",
    "State",
    "Tree",
    "Unit",
    "UserCap",
    "Victim",
    "WhatIf",
    "access_of",
    "allocation_state",
    "as_added",
    "changes",
    "close_gates",
    "counted_by_cap",
    "describe_backend",
    "divide_gpus",
    "edits",
    "gpu_problem",
    "gpu_seconds",
    "is_capped",
    "is_for",
    "job_state",
    "load",
    "load_without_gates",
    "plan",
    "plus",
    "require_few_replicas",
    "require_few_resources",
    "settle",
    "snapshot",
    "trace_division",
    "translate",
    "turn_of_job",
    "turn_of_user",
    "views",
    "warm_up",
    "warm_up_preemption",
    "with_exact_share",
    "within",
]
