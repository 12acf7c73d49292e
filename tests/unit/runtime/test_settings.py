import os
from math import inf
from pathlib import Path

import pytest

from apportion.errors import BadInputError
from apportion_runtime.settings import HealthSettings, LedgerSettings, RetentionSettings


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [it for it in os.environ if it.startswith("APPORTION_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variable", "written", "expected"),
    [
        *(("KEEP_HISTORY", it, {}) for it in ("", " ")),
        ("KEEP_HISTORY", " 90D\r", {"history_s": 90 * 86_400}),
        ("KEEP_SAMPLES", "1h 30m", {"samples_s": 5400}),
        *(("KEEP_EVENTS", it, {"events_s": inf}) for it in ("Unlimited", "forever", "-1")),
        ("KEEP_EVENT_COUNT", "9" * 15, {"event_count": 10**15 - 1}),
        ("KEEP_EVENT_COUNT", "unlimited", {"event_count": inf}),
        ("STREAM_REPLICAS", " 3 ", {"stream_replicas": 3}),
        ("MOST_JOBS", "12\n", {"max_jobs": 12}),
        ("keep_history", "90d", {}),
    ],
)
def test_a_setting_as_people_type_it(variable, written, expected, monkeypatch):
    monkeypatch.setenv(f"APPORTION_{variable}", written)
    assert LedgerSettings.read().model_dump(exclude_none=True) == expected


@pytest.mark.parametrize(
    ("variable", "written", "cause"),
    [
        *(("KEEP_HISTORY", it, "easily misread") for it in ("90", "0", "6M", "6 m")),
        *(("KEEP_SAMPLES", it, "cannot read") for it in ("1y", "6 months", "-5d", "null", "[1]")),
        *(("KEEP_EVENTS", it, "too short") for it in ("0d", "59s")),
        *(("KEEP_EVENT_COUNT", it, "plain digits") for it in ("0", "1,000", "5m", "9" * 5000)),
        *(("STREAM_REPLICAS", it, "from 1 to 5") for it in ("0", "6", "three", "3.0")),
        *(("MOST_JOBS", it, "expected a number") for it in ("many", "0", "1e6", "unlimited")),
    ],
    ids=lambda it: it[:20],
)
def test_a_bad_setting_is_refused_by_name(variable, written, cause, monkeypatch):
    monkeypatch.setenv(f"APPORTION_{variable}", written)
    with pytest.raises(BadInputError, match=f"^APPORTION_{variable}: .*{cause}") as raised:
        LedgerSettings.read()
    assert len(str(raised.value)) < 300


def test_a_bad_variable_of_the_ledger_does_not_stop_other_services(monkeypatch):
    monkeypatch.setenv("APPORTION_MOST_JOBS", "many")
    monkeypatch.setenv("APPORTION_HEALTH_FILE", " /run/alive ")
    assert RetentionSettings.read().history_s is None
    assert HealthSettings.read().file == Path("/run/alive")
