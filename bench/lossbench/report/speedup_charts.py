"""Charts of speed-ups."""

from collections.abc import Iterator

from ..results.statistics import estimate_time_ratio
from ..spec.cases import Case, count_elements
from ..spec.implementations import STOCK
from .charts import ChartRenderer, ReferenceLine, Series
from .document import Chart
from .formatting import format_case_options, format_platform, format_shape, group_by
from .speedups import Timings, has_single_threaded_stock, select_groups

MAX_SIMILAR_CASES = 24


def build_overview_chart(timings: Timings) -> Chart | None:
    """Return a scatter plot of speed-up against size, with one point per case."""
    series = []
    for name in (timings.backend, *timings.user_losses):
        by_platform = group_by(timings.collect_speedups(name), lambda p: format_platform(p[0].case))
        for platform, pairs in by_platform.items():
            sizes = [count_elements(group.case) for group, _ in pairs]
            note = " (stock: 1 thread)" * has_single_threaded_stock(pairs[0][0].case)
            label = f"{platform} {name}{note}"
            series.append(Series(label, sizes, [speedup.value for _, speedup in pairs]))
    if not series:
        return None
    all_sizes = [size for each in series for size in each.x]
    baseline = ReferenceLine("baseline", (min(all_sizes) / 2, max(all_sizes) * 2), (1, 1))
    return ChartRenderer(height=2.6).plot_lines(
        "Speed-up over the faster baseline", "elements in the logits", "speed-up",
        series, baseline, log_axes="xy", is_connected=False,
    )  # fmt: skip


def format_row_label(case: Case, base: Case, default_threads: int) -> str:
    """Return the loss of `case`, followed by each axis in which it differs from `base`."""
    parts = [case.loss]
    parts += [format_shape(case.shape)] * (case.shape != base.shape)
    parts += [case.dtype] * (case.dtype != base.dtype)
    parts += [f"reduction {case.reduction}"] * (case.reduction != base.reduction)
    return ", ".join(parts + format_case_options(case, default_threads))


def build_case_charts(timings: Timings, renderer: ChartRenderer) -> Iterator[Chart]:
    """Yield a chart per platform with the speed-ups over stock, covering every loss."""
    for platform, all_groups in timings.groups_by_platform.items():
        if not (groups := [group for group in all_groups if {*group.records} > {STOCK}]):
            continue
        base = groups[0].case
        similar_groups = [
            group
            for group in groups
            if group.case.shape == base.shape
            and (group.case.loss == base.loss or group.case.dtype == base.dtype)
        ]
        rows = {
            format_row_label(group.case, base, timings.default_threads): {
                str(name): estimate_time_ratio(group.records[STOCK], record)
                for name, record in group.records.items()
                if name != STOCK
            }
            for group in select_groups(groups, similar_groups[:MAX_SIMILAR_CASES])
        }
        x_label = "speed-up over stock" + " (1 thread)" * has_single_threaded_stock(base)
        configuration = f"{format_shape(base.shape)}, {base.dtype}, {base.reduction}"
        yield renderer.plot_ratios(f"{platform}: {x_label}, {configuration}", x_label, rows)
