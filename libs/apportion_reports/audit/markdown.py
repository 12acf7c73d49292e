"""A report as Markdown, in which every name stays text."""

import re
from collections.abc import Iterable, Iterator

from apportion_audit.report import Report
from apportion_reports.audit import layout

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$!@]|(?<=\w):(?=//)|(?<=www)\.|^[-+]|(?<=^\d)[.)](?= )")


def lines(report: Report) -> Iterator[str]:
    yield from ("# Fairness audit", "", f"**{_text(report.summary)}**", "", _text(layout.origin(report)))
    for section in report.sections:
        yield from ("", f"## {section[0].label}", "")
        for it in section:
            yield "- " + _text(f"Shard {it.shard}: {it.message}" if it.shard and report.shards[1:] else it.message)
            yield from (f"  - {_text(detail)}" for detail in it.details)
            yield from (f"  - *Not modelled:* {_text(gap)}" for gap in it.not_modelled)
            yield f"  - *What to do:* {_text(it.suggestion)}"
    for heading, queues in layout.trees(report):
        columns = layout.columns(queues)
        yield from ("", f"## {_text(heading)}", "")
        yield _row(["Queue", *(column.heading for column in columns)])
        yield _row(["---", *["---:"] * len(columns)])
        for line in queues:
            name = "&emsp;" * min(line.depth, layout.MAX_INDENT) + _text(layout.name_of(line))
            yield _row([name, *(_text(column.cell(line)) for column in columns)])
    if (users := layout.users_of(report)).rows:
        alignments = ["---" if at < users.names else "---:" for at in range(len(users.headings))]
        yield from ("", "## Users", "", _row(users.headings), _row(alignments))
        yield from (_row(map(_text, row)) for row in users.rows)
    if report.unknown:
        yield from ("", "## Notes", "", *(f"- {_text(sentence)}" for sentence in report.unknown))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
