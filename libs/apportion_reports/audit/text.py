"""Reports and explanations as lines for a terminal."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from apportion.amounts import from_plain, show
from apportion.callers import OWNER
from apportion_audit.report import ClassRow, QueueRow, Report
from apportion_audit.wording import in_class
from apportion_reports.audit import layout
from apportion_reports.terminal import table

if TYPE_CHECKING:
    from apportion_audit.explain.division import Division
    from apportion_audit.explain.job import JobExplanation
    from apportion_audit.explain.queue import QueueExplanation

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_WIDTH = 118
_MAX_FINDINGS = 10
_MAX_QUEUES = 100
_MAX_SIBLINGS = _MAX_USERS = 15


def audit(report: Report, everything: bool = False) -> list[str]:
    lines = [*textwrap.wrap(report.summary, _WIDTH), "", *findings(report, everything)]
    for heading, queues in layout.trees(report):
        shown = queues if everything else notable(queues, _MAX_QUEUES)
        lines += [heading, *tree(shown)]
        lines += [f"({len(queues) - len(shown):,} more queues; --all lists them)"] * (len(shown) < len(queues)) + [""]
    people = users(layout.users_of(report), None if everything else _MAX_USERS, "; --all lists them")
    return _joined(lines[:-1], people, _list("Notes", report.unknown), [layout.origin(report)])


def users(it: layout.Table, most: int | None, hint: str = "") -> list[str]:
    if not it.rows:
        return []
    shown = it.rows[:most]
    more = [f"({len(it.rows) - len(shown):,} more users{hint})"] * (len(shown) < len(it.rows))
    return table([heading.upper() for heading in it.headings], shown) + more


def findings(report: Report, everything: bool = False) -> Iterator[str]:
    """A suggestion is left out if it is the same as the previous finding's."""
    for section in report.sections:
        shown = section if everything else section[:_MAX_FINDINGS]
        for before, it in zip([None, *shown], shown, strict=False):
            shard = f" in shard {it.shard}" if it.shard and report.shards[1:] else ""
            yield from _headline_and_detail(f"{it.label}{shard}: {it.message}")
            yield from (f"  {line}" for detail in it.details for line in _headline_and_detail(detail))
            yield from (f"  {line}" for gap in it.not_modelled for line in _headline_and_detail(f"Not modelled: {gap}"))
            if not before or before.suggestion != it.suggestion:
                yield from (f"  {line}" for line in _headline_and_detail(f"What to do: {it.suggestion}"))
        if len(shown) < len(section):
            yield f"({len(section) - len(shown):,} more like these; --all lists them)"
        yield ""


def tree(queues: Sequence[QueueRow], bar: Callable[[QueueRow], str] = lambda _: "") -> list[str]:
    columns = layout.columns(queues)
    rows = (
        [
            "  " * min(it.depth, layout.MAX_INDENT) + layout.name_of(it),
            bar(it),
            *(column.cell(it) for column in columns),
        ]
        for it in queues
    )
    return table(["QUEUE", "", *(column.heading.upper() for column in columns)], rows)


def notable(queues: Sequence[QueueRow], most: int) -> list[QueueRow]:
    """About `most` queues, in the order of the tree: those most starved or borrowing, and their ancestors."""
    by_name, chosen = {it.name: it for it in queues}, set[str]()
    for it in sorted(queues, key=lambda it: (-(it.starved or 0) - (it.borrowed or 0), -(it.allocated or 0))):
        if len(chosen) >= most:
            break
        name: str | None = it.name
        while name is not None and name not in chosen:
            chosen.add(name)
            name = by_name[name].parent
    return [it for it in queues if it.name in chosen]


def queue_explanation(it: "QueueExplanation") -> list[str]:
    def amount(figure: float | None) -> str:
        return "-" if figure is None else show(it.resource, from_plain(it.resource, figure))

    share = "unknown" if it.fair_share is None else f"{amount(it.fair_share)} {in_class(it.resource, it.gpu_class)}"
    lines = [f"The fair share of {it.name} is {share}.", ""]
    for number, division in enumerate(it.divisions, 1):
        body = [*_siblings(division, amount), "", *division.steps]
        lines += [f"{number}. {division.heading}", "", *(f"   {line}".rstrip() for line in body), ""]
    people = users(layout.users((it.name, user) for user in it.users), _MAX_USERS, "; --output json lists them")
    notes = _list("Not modelled", it.not_modelled), _list("Notes", it.unknown)
    return _joined(lines[:-1], it.conclusion, _classes(it.gpu_classes), people, *notes)


def _classes(classes: Mapping[str, ClassRow]) -> list[str]:
    rows = [
        [
            *(name, layout.number(it.quota, "-"), layout.number(it.limit, "")),
            *map(layout.number, (it.fair_share, it.allocated, it.requested)),
            *(layout.number(gpus or None, "") for gpus in (it.starved, it.borrowed)),
        ]
        for name, it in classes.items()
    ]
    header = ["CLASS", "QUOTA", "LIMIT", "FAIR SHARE", "ALLOCATED", "REQUESTED", "STARVED", "BORROWED"]
    return table(header, rows) if rows else []


def _siblings(division: "Division", amount: Callable[[float | None], str]) -> list[str]:
    largest = sorted(division.siblings, key=lambda it: (it.name != division.queue, -it.fair_share))[:_MAX_SIBLINGS]
    is_weighed = any(it.weight_factor != 1 for it in division.siblings)
    rows = (
        [
            *("*" * (it.name == division.queue), it.name, it.priority, f"{it.weight:g}"),
            *((f"{it.used_gpu_hours:,.1f}", f"{it.weight * it.weight_factor:.3g}") if is_weighed else ("", "")),
            amount(it.quota),
            *("" if it.limit is None else amount(it.limit), *map(amount, (it.wants, it.from_quota, it.from_surplus))),
            amount(it.fair_share),
        ]
        for it in division.siblings
        if it in largest
    )
    header = ["", "QUEUE", "PRIORITY", "WEIGHT", "PAST GPU H", "COUNTS AS", "QUOTA", "LIMIT", "DEMAND"]
    more = len(division.siblings) - len(largest)
    return table([*header, "FROM QUOTA", "FROM SURPLUS", "FAIR SHARE"], rows) + [f"   and {more:,} more"] * bool(more)


def job_explanation(it: "JobExplanation") -> list[str]:
    """The cause is on a line of its own, and each further sentence of a pending reason is indented below it."""
    of_user = f" of {it.user}" * (it.user not in (None, OWNER.name))
    status = [f"Job {it.name}{of_user}, in queue {it.queue}", "", *_headline_and_detail(it.status)]
    stops, gaps = _list("Why it was stopped", it.stops), _list("Not modelled", it.not_modelled)
    own = _list("What you can do", [each for each in it.remedies if each not in it.needs_admin])
    return _joined(status, stops, own, _list("What only an admin can do", it.needs_admin), gaps)


def _headline_and_detail(text: str) -> list[str]:
    headline, *sentences = _SENTENCE_END.split(text)
    return [headline, *(f"  {sentence}" for sentence in sentences)]


def _list(heading: str, items: Sequence[str]) -> list[str]:
    return [f"{heading}:", *(f"- {item}" for item in items)] if items else []


def _joined(*paragraphs: Sequence[str]) -> list[str]:
    """The lines of the paragraphs that have any, with a blank line between them."""
    return [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]
