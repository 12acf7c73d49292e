"""Freezing a failure as a cluster file, so that it stays the same when the generators change.

A failed property prints its cluster as YAML. Save that in tests/property/regressions, under a name that says what it
shows, and add a test of that behaviour to test_regressions.py. A timed file has a second YAML document, with the
`stopDelays` and `faults` of its `Timeline`. One in the folder replays/ or promises/ there needs no test of its own.
"""

import time
from copy import deepcopy
from itertools import islice

import yaml
from hypothesis import note
from hypothesis.control import current_build_context

from tests.support.paths import ROOT

_FOLDER = ROOT / "tests" / "property" / "regressions"
_MAX_SHRINKING_S = 60


def read(name):
    """The documents of a frozen file."""
    return list(yaml.safe_load_all((_FOLDER / f"{name}.yaml").read_text()))


def names_in(folder):
    return sorted(f"{folder}/{path.stem}" for path in (_FOLDER / folder).glob("*.yaml"))


def as_yaml(*documents):
    """Each node, queue, job and fault gets one line."""

    def line(value):
        return yaml.safe_dump(deepcopy(value), default_flow_style=True, sort_keys=False, width=1 << 20)

    def section(key, value):
        is_long = value and isinstance(value, list)
        return f"{key}:\n" + "".join(f"  - {line(it)}" for it in value) if is_long else f"{key}: {line(value)}"

    return "---\n".join("".join(section(*item) for item in document.items()) for document in documents)


def check_drawn(checks, documents, case_of):
    """For the body of a `@given` test. `case_of` makes a case from a list of documents."""
    case = case_of(documents)
    for check in checks:
        try:
            check(case)
        except Exception:
            if current_build_context().is_final:  # Hypothesis has simplified the values, but seldom drops a whole job.
                note(shrunk_file(check, documents, case_of))
            raise


def shrunk_file(check, documents, case_of):
    """The documents as YAML, less every entry and field without which the check still fails in the same way."""

    def failure(documents):
        try:
            check(case_of(documents))
        except Exception as error:
            return type(error), getattr(error, "invariant", None)
        return None

    original, deadline, at = failure(documents), time.monotonic() + _MAX_SHRINKING_S, 0
    has_shrunk = False
    while time.monotonic() < deadline:
        smaller = next(islice(_with_one_part_less(documents), at, None), None)
        if smaller is None and not has_shrunk:
            break
        if smaller is None:  # What was dropped late in this pass may have been the only use of an earlier part.
            at, has_shrunk = 0, False
        elif failure(smaller) == original:
            documents, has_shrunk = smaller, True
        else:
            at += 1
    return as_yaml(*documents)


def _with_one_part_less(value):
    if isinstance(value, dict):
        yield from ({key: it for key, it in value.items() if key != dropped} for dropped in value)
        yield from (value | {key: smaller} for key, it in value.items() for smaller in _with_one_part_less(it))
    elif isinstance(value, list):
        yield from (value[:n] + value[n + 1 :] for n in range(len(value)))
        for n, it in enumerate(value):
            yield from ([*value[:n], smaller, *value[n + 1 :]] for smaller in _with_one_part_less(it))
