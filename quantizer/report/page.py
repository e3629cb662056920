"""The report as one HTML page that needs no network and runs no script."""

from quantizer.report import rows
from quantizer.report.records import MAX_HISTOGRAMS, ReportData, format_overrides
from quantizer.report.suggestions import merge_overrides, suggest_overrides
from quantizer.report.verdict import describe_verdict
from quantizer.util.extras import import_extra


def check_extra() -> None:
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def render_page(report: ReportData, speed: str | None = None) -> str:
    """Return the HTML, with its plots embedded. `speed` compares the exported file's latency with float."""
    check_extra()
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from quantizer.report import plots

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.loader = PackageLoader("quantizer.report", ".")
    environment.filters.update(percent=rows.format_percent, literal=format_overrides, format_count=rows.format_count)
    layers, suggestions = rows.make_layer_rows(report), suggest_overrides(report)
    shares = rows.index_shares_by_id(report)
    activations = sorted(((item, shares[id(item)]) for item in report.activations), key=lambda pair: -pair[1])
    plotted = [(item, share) for item, share in activations if item.histogram][:MAX_HISTOGRAMS]
    return environment.get_template("page.html.jinja").render(
        report=report,
        title=rows.format_title(report),
        verdict=describe_verdict(report),
        speed=speed,
        outputs=rows.make_output_rows(report),
        summary=rows.make_summary_rows(report),
        suggestions=suggestions,
        combined=merge_overrides(suggestions),
        plot=plots.plot_layer_errors(layers) if layers else None,
        histograms=[(item, share, plots.plot_histogram(item)) for item, share in plotted],
        activations=activations,
        worst=sorted(enumerate(layers, 1), key=lambda pair: -pair[1].share)[:4],
        columns=rows.COLUMNS,
        layers=layers,
        largest=max((row.share for row in layers), default=0) or 1,
        floats=rows.group_float_ops(report.floats),
    )
