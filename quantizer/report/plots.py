"""The page's plots. They use no pyplot state and hold no names: the page writes those, as text."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from quantizer.report.records import ActivationReport
from quantizer.report.rows import LayerRow

_BLUE, _ORANGE, _GREY, _RED = "#2563a8", "#e08a1e", "#c3c9d1", "#c0392b"
_PERCENT = FuncFormatter(lambda value, _: f"{value * 100:.3g}%")


def plot_layer_errors(rows: Sequence[LayerRow]) -> str:
    """Plot the accumulated error above each layer's share of the output error, numbered as in the table."""
    figure = Figure(figsize=(10.5, 5), layout="constrained")
    errors, shares = figure.subplots(2, sharex=True)
    numbers = np.arange(1, len(rows) + 1)
    errors.plot(numbers, [r.layer.error_before for r in rows], color=_GREY, linewidth=3.5, label="data-free rounding")
    errors.plot(numbers, [r.layer.error_after for r in rows], ".-", color=_BLUE, linewidth=1, label="final")
    errors.set_ylim(bottom=0)
    errors.set_title("Accumulated error of each layer's output", loc="left", fontsize=11)
    weights = [row.weight_fraction for row in rows]
    shares.bar(numbers, weights, color=_BLUE, label="its weights")
    shares.bar(numbers, [row.input_fraction for row in rows], bottom=weights, color=_ORANGE, label="its input")
    shares.set_ylim(0, 1.05 * max(row.share for row in rows) or 1)
    shares.set_title("Estimated share of the squared output error", loc="left", fontsize=11)
    shares.set_xlabel("layer number")
    shares.set_xlim(0.3, len(rows) + 0.7)
    shares.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes in (errors, shares):
        axes.yaxis.set_major_formatter(_PERCENT)
        axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.98))
        _style_axes(axes)
    return _to_data_url(figure)


def plot_histogram(activation: ActivationReport) -> str:
    figure = Figure(figsize=(3.4, 2.1), layout="constrained")
    axes = figure.subplots()
    edges = np.linspace(*activation.seen, len(activation.histogram) + 1)
    axes.stairs(activation.histogram, edges, fill=True, color=_BLUE)
    axes.axvspan(*activation.range, color=_ORANGE, alpha=0.15, linewidth=0, zorder=0)
    for end in activation.range:
        axes.axvline(end, color=_RED, linestyle="--", linewidth=1)
    axes.set_ylim(0.5, 2 * max(1, *activation.histogram))
    axes.set_yscale("log")
    axes.yaxis.set_minor_formatter(NullFormatter())
    _style_axes(axes)
    return _to_data_url(figure)


def _style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e8ec")
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)


def _to_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
