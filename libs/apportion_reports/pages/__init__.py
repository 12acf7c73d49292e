"""Self-contained HTML pages: one file each, with no script, that loads nothing.

A page's template extends `pages/shell.html`, and may import `pages/charts.html`. Every value is escaped.
"""

from functools import cache
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from apportion.words import counted
from apportion_reports.terminal import printable


def render(template: str, **values: object) -> str:
    """`template` is a path inside this package's parent, such as `simulation/page.html`."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("apportion_reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"counted": counted, "printable": printable}
    environment.globals["version"] = version("apportion")
    return environment
