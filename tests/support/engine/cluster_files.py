"""Freezing a failure as a cluster file, so that it stays the same when the generators change.

A failed property prints its cluster as YAML. Save that in tests/property/regressions, under a name that says what it
shows, and add a test of that behaviour to test_regressions.py. A timed file has a second YAML document, with the
`stopDelays` and `faults` of its `Timeline`.
"""

from copy import deepcopy

import yaml

from tests.support.paths import ROOT

_FOLDER = ROOT / "tests" / "property" / "regressions"


def read(name):
    """The documents of a frozen file."""
    return list(yaml.safe_load_all((_FOLDER / f"{name}.yaml").read_text()))


def as_yaml(*documents):
    """Each node, queue, job and fault gets one line."""

    def line(value):
        return yaml.safe_dump(deepcopy(value), default_flow_style=True, sort_keys=False, width=1 << 20)

    def section(key, value):
        is_long = value and isinstance(value, list)
        return f"{key}:\n" + "".join(f"  - {line(it)}" for it in value) if is_long else f"{key}: {line(value)}"

    return "---\n".join("".join(section(*item) for item in document.items()) for document in documents)


def shrink(document, still_shows_it):
    """Drop entries and fields for as long as `still_shows_it`. This serves a failed seed, which Hypothesis cannot."""
    for smaller in _with_one_part_less(document):
        if still_shows_it(smaller):
            return shrink(smaller, still_shows_it)
    return document


def _with_one_part_less(value):
    if isinstance(value, dict):
        yield from ({key: it for key, it in value.items() if key != dropped} for dropped in value)
        yield from (value | {key: smaller} for key, it in value.items() for smaller in _with_one_part_less(it))
    elif isinstance(value, list):
        yield from (value[:n] + value[n + 1 :] for n in range(len(value)))
        for n, it in enumerate(value):
            yield from ([*value[:n], smaller, *value[n + 1 :]] for smaller in _with_one_part_less(it))


def explain_failure(check, failures, document_of, case_of, as_documents=lambda it: [it]):
    """For a check that failed in a sweep: the seeds, and the first of them shrunk to a file."""
    seed, error = next(iter(failures.items()))

    def fails_alike(document):
        try:
            check(case_of(document, seed))
        except Exception as other:
            return repr(other).split(":")[0] == error.split(":")[0]
        return False

    file = as_yaml(*as_documents(shrink(document_of(seed), fails_alike)))
    return f"{check.__name__} fails on {failures}. Seed {seed}, shrunk:\n{file}"
