"""The report as a table that fits a terminal, however large the model."""

import textwrap
from collections.abc import Iterable, Sequence

from quantizer.report import rows
from quantizer.report.records import FloatReport, ReportData
from quantizer.report.suggestions import suggest_overrides
from quantizer.report.verdict import describe_verdict
from quantizer.util.text import format_count, format_table

_LINE_LENGTH = 120
_MAX_ROWS, _SLACK = 20, 4  # hiding only a few rows would gain nothing
_MAX_ITEMS = 6
_MAX_NAMES = 3
_MAX_DECISION_LENGTH = 220  # two lines
_LEGEND = (
    "weights, input: error from each alone. before, after: accumulated error without and with finetuning.\n"
    "share W, share A: estimated share of the squared output error from the layer's weights and from its input."
)


def render_text(report: ReportData, complete: bool = False) -> str:
    """Return the report as text. Unless `complete`, long tables and lists are truncated."""
    sections = [
        _format_summary(report),
        _format_outputs(report, complete),
        _format_layers(report, complete),
        _format_changes(report, complete),
        _format_parts(report, complete),
        format_float_section(report.floats, complete),
        format_decision_section(report.decisions, complete),
        _format_suggestions(report),
    ]
    return "\n\n".join(filter(None, sections))


def _format_summary(report: ReportData) -> str:
    summary = rows.make_summary_rows(report)
    table = align_table((label, f"{value} ({remark})" if remark else value) for label, value, remark in summary)
    return f"{describe_verdict(report)}\n{rows.format_title(report)}\n{table}"


def align_table(table: Iterable[Sequence[str]], text_columns: int | None = None) -> str:
    """Align rows of text. Columns after the first `text_columns` hold numbers, and are aligned on the right."""
    columns = [list(map(_escape_controls, column)) for column in zip(*table, strict=True)]
    for column in columns[text_columns:] if text_columns else ():
        width = max(map(len, column))
        column[:] = [cell.rjust(width) for cell in column]
    return format_table(list(zip(*columns, strict=True)))


def format_float_section(entries: Iterable[FloatReport], complete: bool) -> str:
    groups = rows.group_float_ops(entries).items()
    lines = [f"{len(names)} x {op} at {abbreviate_names(names)}: {reason}" for (op, reason), names in groups]
    return _format_list("Stays float", lines, complete)


def format_decision_section(texts: Iterable[str], complete: bool) -> str:
    shortened = [text if complete else textwrap.shorten(text, _MAX_DECISION_LENGTH) for text in dict.fromkeys(texts)]
    return _format_list("Decided automatically", shortened, complete)


def _format_layers(report: ReportData, complete: bool) -> str:
    layers, heading = rows.make_layer_rows(report), ""
    if not layers:
        return ""
    if len(layers) > _MAX_ROWS + _SLACK and not complete:
        worst = sorted(range(len(layers)), key=lambda index: -layers[index].share)[:_MAX_ROWS]
        heading = f"The {_MAX_ROWS} of {len(layers)} layers with the largest share (the saved report has all):\n"
        layers = [layers[index] for index in sorted(worst)]
    return f"{heading}{align_table([list(rows.COLUMNS), *(row.cells for row in layers)], text_columns=3)}\n{_LEGEND}"


def _format_outputs(report: ReportData, complete: bool) -> str:
    lines = [f"{name} ({kind}): {metrics}" for name, kind, metrics in rows.make_output_rows(report)]
    return _format_list("Outputs", lines, complete) if len(lines) > 1 else ""  # the verdict has the metrics of one


def _format_changes(report: ReportData, complete: bool) -> str:
    changes = report.metric.layers + report.metric.activations if report.metric else []
    return _format_list("Raised for the metric", [f"{x.name}: {x.before} to {x.after}" for x in changes], complete)


def _format_parts(report: ReportData, complete: bool) -> str:
    named = sorted((part for part in report.parts if part.name), key=lambda part: -part.error)
    lines = [f"{part.name}: {format_count(len(part.layers), 'layer')}, error {part.error:.2%}" for part in named]
    return _format_list("Quantized in parts", lines, complete)


def _format_suggestions(report: ReportData) -> str:
    # Never wrapped: these lines are for pasting.
    lines = [f"  {x!r}  # {x.share:.0%}: {x.change}" for x in suggest_overrides(report)]
    return "\n".join(["To lower the error (with the share of it that each should remove)", *lines]) if lines else ""


def _format_list(heading: str, items: list[str], complete: bool) -> str:
    if len(items) > _MAX_ITEMS + 1 and not complete:
        items = [*items[:_MAX_ITEMS], f"and {len(items) - _MAX_ITEMS} more"]
    wrapper = textwrap.TextWrapper(_LINE_LENGTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([heading, *(wrapper.fill(_escape_controls(item)) for item in items)]) if items else ""


def abbreviate_names(names: list[str]) -> str:
    hidden_count = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {hidden_count} more" if hidden_count > 0 else "")


def _escape_controls(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    return text if text.isprintable() else repr(text)[1:-1]
