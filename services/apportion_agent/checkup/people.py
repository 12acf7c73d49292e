"""Checking whether this node can run personal jobs as their accounts, and keep its credential from them."""

import os
from collections.abc import Iterator
from pathlib import Path

from apportion import home
from apportion_agent.checkup.host import nearest_existing
from apportion_agent.drivers.accounts import Account, find_account
from apportion_agent.settings import Settings
from apportion_agent.shim.person import obstacle
from apportion_runtime.checkup.findings import Check, Finding

PEOPLE = Check("people")
_UNIT_CREDENTIAL = Path("/etc/apportion/agent.env")
_STRANGER = 65_533  # No distribution gives this uid to an account.


def examine(settings: Settings) -> Iterator[Finding]:
    if uid := os.geteuid():
        own = "" if obstacle(uid, settings.min_uid) else f" but those of {find_account(None).name}"
        yield PEOPLE.skipped(f"an agent that is not root refuses all personal jobs{own}")
        return
    anyone, faults = Account("anyone", None, [_STRANGER, _STRANGER]), []
    try:
        can_enter = anyone.can_enter(str(nearest_existing(Path(settings.work_dir))))
    except OSError as error:
        advice = "run the agent as the machine's own root, with CAP_SETUID and CAP_SETGID"
        yield PEOPLE.warning(f"no personal job can run, since root cannot switch users ({error.strerror})", advice)
        return
    if not can_enter:
        advice = "let all users search it and its parents (chmod o+x), or set --work-dir"
        faults.append(
            PEOPLE.warning(f"not every account can enter {settings.work_dir}, where scratch folders go", advice)
        )
    for file in (home.home() / home.NATS_URL_FILE, _UNIT_CREDENTIAL):
        if anyone.passes('test -r "$0"', str(file)):
            faults.append(PEOPLE.problem(f"every job can read the credential in {file}", f"run `chmod 600 {file}`"))
    yield from faults or [PEOPLE.ok(f"personal jobs run as their own accounts, from uid {settings.min_uid} up")]
