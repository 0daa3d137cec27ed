"""The templates. Whatever they are given is escaped."""

import base64
import shlex
from typing import Any

import pandas
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from kernel_search.candidate import diff
from kernel_search.text import describe_knobs, describe_method, describe_promotion, figure, printable

FORMS = {"spread": ".1%", "floor_share": ".1%", "us": ",.1f", "score_us": ",.1f", "untuned_us": ",.1f"}


def render_part(name: str, *arguments: object) -> str:
    """One of the macros, standing alone with its style."""
    return TEMPLATES.get_template("part.html.jinja").render(name=name, arguments=arguments)


def _size(count: float | None) -> str:
    if count is None or pandas.isna(count):
        return "unknown"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,.0f} B"


def _cell(value: Any, column: str) -> str:
    if column.endswith("_bytes"):
        return _size(value)
    if isinstance(value, dict):
        return describe_knobs(value)
    if isinstance(value, pandas.Timestamp):
        return f"{value:%Y-%m-%d %H:%M} UTC"
    if isinstance(value, float):
        return figure(value, FORMS.get(column, ",.2f"))
    return "" if pandas.isna(value) else f"{value:,}" if isinstance(value, int) else str(value)


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = Environment(
    loader=PackageLoader("kernel_search.report", "."),
    autoescape=True,
    finalize=_printable,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    cell=_cell,
    diff=diff,
    figure=figure,
    knobs=describe_knobs,
    method=describe_method,
    promotion=describe_promotion,
    quote=shlex.quote,
    size=_size,
)
TEMPLATES.filters["base64"] = lambda data: base64.b64encode(data).decode()
