"""Render charts as SVG. An implementation has the same color, marker and line style in each."""

import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..results.statistics import Ratio
from .document import Chart

TEXT_COLOR = "#222233"  # the HTML renderer replaces it with the page's text color
MAX_LEGEND_LABEL_LENGTH = 48
LEGEND_WIDTH = 74  # characters, including the markers


class SeriesStyle(NamedTuple):
    color: str
    marker: str
    linestyle: Any


# The Okabe-Ito palette, which stays distinguishable under common forms of color blindness.
SERIES_STYLES = {
    "stock": SeriesStyle("#D55E00", "s", "--"),
    "compiled": SeriesStyle("#E69F00", "^", "-."),
    "composed": SeriesStyle("#009E73", "D", ":"),
    "fused": SeriesStyle("#2A8FD4", "o", "-"),
    "reference": SeriesStyle("#888888", "+", "-"),
}
EXTRA_SERIES_STYLES = (
    SeriesStyle("#CC79A7", "P", (0, (4, 1, 1, 1, 1, 1))),
    SeriesStyle("#5B7FD0", "d", (0, (6, 2))),
    SeriesStyle("#009E73", "v", (0, (2, 2))),
    SeriesStyle("#E69F00", "*", (0, (8, 2, 2, 2))),
)

RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lossbench",
    "text.parse_math": False,  # the name of a user's loss may contain a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.facecolor": "none",
    "grid.alpha": 0.15,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 5,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"), TEXT_COLOR),
    **dict.fromkeys(("xtick.color", "ytick.color"), TEXT_COLOR),
}


class Series(NamedTuple):
    style_key: str  # the implementation's name
    x: Sequence[float]
    y: Sequence[float]
    label: str = ""  # defaults to `style_key`


class ReferenceLine(NamedTuple):
    label: str
    x: Sequence[float]
    y: Sequence[float]


def clamp_error(error: float) -> float:
    """Clamp an error in eps, which may be 0 or infinite, to the range of a logarithmic axis."""
    return min(max(error, 0.1), 1e9)


class ChartRenderer:
    """Renders the charts of one report, and assigns each user loss a consistent style."""

    def __init__(self, height: float = 3.2) -> None:
        self._styles, self._height = dict(SERIES_STYLES), height

    def _get_style(self, key: str) -> SeriesStyle:
        index = (len(self._styles) - len(SERIES_STYLES)) % len(EXTRA_SERIES_STYLES)
        return self._styles.setdefault(key, EXTRA_SERIES_STYLES[index])

    @matplotlib.rc_context(RC_PARAMS)
    def plot_lines(
        self, title: str, x_label: str, y_label: str, series: Sequence[Series],
        reference: ReferenceLine | None = None, log_axes: str = "y", is_connected: bool = True,
    ) -> Chart:  # fmt: skip
        """Plot `series` as lines or as points. `log_axes` is "", "x", "y" or "xy"."""
        axes, handles = _create_axes(self._height, log_axes), {}
        for index, line in enumerate(series):
            style = self._get_style(line.style_key)
            repeat_count = sum(other.style_key == line.style_key for other in series[:index])
            marker_step = max(1, len(line.x) // 8) if is_connected else 1
            (handles[line.label or line.style_key],) = axes.plot(
                line.x, line.y, color=style.color, marker=style.marker, linewidth=1.3,
                linestyle=style.linestyle if is_connected else "none",
                markevery=(index % marker_step, marker_step),
                fillstyle="none" if repeat_count % 2 else "full",
            )  # fmt: skip
        if reference:
            (handles[reference.label],) = axes.plot(
                reference.x, reference.y, color=TEXT_COLOR, linewidth=0.7
            )
        axes.set(xlabel=x_label, ylabel=y_label)
        return _finalize_chart(axes, title, handles)

    @matplotlib.rc_context(RC_PARAMS)
    def plot_ratios(
        self, title: str, x_label: str, rows: Mapping[str, Mapping[str, Ratio]],
        is_logarithmic: bool = True,
    ) -> Chart:  # fmt: skip
        """Plot `rows[label][implementation]` as horizontal stems from 1, or from 0 if linear."""
        stems_per_row = max(map(len, rows.values()))
        labels = [textwrap.fill(label, 26, max_lines=3, placeholder=" …") for label in rows]
        row_height = 0.15 * max(stems_per_row, *(label.count("\n") + 1 for label in labels)) + 0.08
        axes = _create_axes(1.3 + len(rows) * row_height, "x" if is_logarithmic else "")
        handles, interval_handles, origin = {}, {}, float(is_logarithmic)
        for row_index, ratios in enumerate(rows.values()):
            for index, (name, ratio) in enumerate(ratios.items()):
                style = self._get_style(name)
                y = row_index + (index + 0.5) * 0.85 / stems_per_row - 0.425
                axes.hlines(y, origin, ratio.value, color=style.color, linewidth=2, alpha=0.45)
                (handles[name],) = axes.plot(
                    ratio.value, y, color=style.color, marker=style.marker, linestyle="none"
                )
                stem_end = ratio.value
                if 0 < ratio.low < ratio.high:
                    (interval_handles["95% interval"],) = axes.plot(
                        [ratio.low, ratio.high], [y, y], color=TEXT_COLOR, linewidth=0.9
                    )
                    stem_end = ratio.high
                axes.annotate(
                    f"{ratio.value:.3g}×" if ratio.value >= 10 else f"{ratio.value:.2g}×",
                    (max(stem_end, origin), y), (5, 0),
                    textcoords="offset points", va="center", size=7.5,
                )  # fmt: skip
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
        axes.use_sticky_edges = not is_logarithmic
        axes.margins(x=0.12)
        axes.grid(axis="y", visible=False)
        axes.axvline(origin, color=TEXT_COLOR, linewidth=0.7)
        return _finalize_chart(axes, title, handles | interval_handles)


def _create_axes(height: float, log_axes: str) -> Axes:
    # The title belongs to the figure and the legend to a subfigure, so that they do not overlap.
    figure = Figure(figsize=(4.8, height), layout="constrained")
    axes = figure.add_subfigure(figure.add_gridspec()[0]).subplots()
    for name in log_axes:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(_format_tick))
        axis.set_minor_formatter(NullFormatter())
    return axes


def _add_legend(axes: Axes, handles: Mapping[str, Any]) -> None:
    """Add a legend above `axes`, where it is visible before the data of a tall chart."""
    limit = MAX_LEGEND_LABEL_LENGTH
    labels = [label if len(label) <= limit else f"…{label[1 - limit :]}" for label in handles]
    widths = sorted((len(label) + 6 for label in labels), reverse=True)
    column_count = sum(sum(widths[: n + 1]) <= LEGEND_WIDTH for n in range(len(widths)))
    # Matplotlib omits a label that starts with "_", so the real labels are set afterwards.
    legend = axes.figure.legend(
        list(handles.values()), ["x"] * len(labels), loc="outside upper center",
        ncols=max(column_count, 1), columnspacing=1.2, handletextpad=0.4,
    )  # fmt: skip
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _finalize_chart(axes: Axes, title: str, legend_handles: Mapping[str, Any]) -> Chart:
    figure = axes.figure.figure
    figure.suptitle(textwrap.fill(title, 46), size=10, weight="bold")
    _add_legend(axes, legend_handles)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high < 30 * low:  # too few powers of ten for ticks
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    buffer = io.StringIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()[buffer.getvalue().index("<svg") :]
    return Chart(title, re.sub(r"\s*\n\s*", " ", svg))  # one line, to keep diffs short


def _format_tick(value: float, _position: int) -> str:
    for suffix, unit in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}" if value >= 1e-3 else f"{value:.0e}".replace("e-0", "e-")
