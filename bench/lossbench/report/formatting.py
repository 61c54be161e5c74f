"""Format numbers and cases, with no more digits than a measurement supports."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from ..results.statistics import Ratio
from ..spec.cases import Case
from ..spec.catalog import ALL_LOSSES
from ..spec.implementations import STOCK
from ..spec.parameters import Parameters
from .document import Cell

LIBRARY = "sigmoid_losses"
MAX_REASON_LENGTH = 160
EMPTY_CELL = Cell("–", tone="muted")


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def join_words(phrases: Iterable[str], conjunction: str = "and") -> str:
    """Join the distinct `phrases` as in "a, b and c"."""
    *leading, last = [*dict.fromkeys(phrases)] or [""]
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_subset(names: Iterable[str], all_names: Iterable[str]) -> str:
    """List the distinct `names`, or those of `all_names` that they omit if that is shorter."""
    included = dict.fromkeys(names)
    excluded = [name for name in dict.fromkeys(all_names) if name not in included]
    if len(included) <= len(excluded) + 2:
        return join_words(included)
    return f"all except {join_words(excluded)}" if excluded else "all"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_digits(value: float, count: int = 3) -> str:
    """Format `value` with `count` significant digits, and with no exponent from 1 to a million."""
    if not math.isfinite(value) or value == 0:
        return {"nan": "NaN"}.get(str(value), f"{value:g}")
    text = f"{value:.{count}g}"
    return f"{value:,.0f}" if 10**count <= abs(float(text)) < 1e6 else text


def _format_with_unit(value: float | None, units: dict[str, float]) -> Cell:
    """Use the first of `units`, in descending order, in which `value` rounds to at least 1."""
    if value is None:
        return EMPTY_CELL
    unit = next((name for name, size in units.items() if value >= 0.9995 * size), [*units][-1])
    return Cell(f"{format_digits(value / units[unit])} {unit}", value)


def format_duration(seconds: float | None) -> Cell:
    return _format_with_unit(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def format_bytes(size: float | None) -> Cell:
    return _format_with_unit(size, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def format_percent(fraction: float | None) -> Cell:
    if fraction is None:
        return EMPTY_CELL
    text = "under 0.01%" if 0 < fraction < 1e-4 else f"{format_digits(100 * fraction, 2)}%"
    return Cell(text, fraction)


def format_ratio(ratio: Ratio) -> str:
    """Format `ratio` with its confidence interval, or as inconclusive if that includes 1."""
    if not math.isfinite(ratio.high):
        return "inconclusive (one trial)"
    interval = f"{format_digits(ratio.low)}–{format_digits(ratio.high)}"
    if not ratio.is_significant:
        return f"inconclusive ({interval})"
    return f"{format_digits(ratio.value, 2 if ratio.value < 10 else 3)}× ({interval})"


def format_shape(sizes: Iterable[int]) -> str:
    sizes = [*sizes]
    return f"({sizes[0]},)" if len(sizes) == 1 else "×".join(map(str, sizes))


def format_implementation(case: Case) -> str:
    device = "" if case.device == "cpu" else f" on {case.device}"
    return f"{case.framework} {case.implementation}{device}"


def format_platform(case: Case) -> str:
    return case.framework if case.device == "cpu" else f"{case.framework} on {case.device}"


def get_base_framework(case: Case) -> str:
    """Return the framework's name without the version or run name that the report appends."""
    return case.framework.partition(" ")[0]


def get_owner(case: Case) -> str:
    """Return "stock" for a baseline, `LIBRARY` for a back end, or the name of a user's loss."""
    implementation = case.implementation
    if implementation.is_library:
        return LIBRARY
    return STOCK.name if implementation.is_baseline else implementation.name


def get_default_threads(cases: Iterable[Case]) -> int:
    """Return the most common thread count of `cases`; the larger one wins a tie."""
    counts = Counter(case.threads for case in cases if case.threads)
    return max(counts, key=lambda threads: (counts[threads], threads), default=1)


def truncate_reason(reason: object, max_length: int = MAX_REASON_LENGTH) -> str:
    """Truncate a message for display. The result files keep the full text."""
    text = str(reason)
    return text if len(text) <= max_length else f"{text[:max_length].rstrip()} …"


def make_not_run_cell(reason: object) -> Cell:
    return Cell(f"not run: {truncate_reason(reason)}", tone="muted")


def format_parameters(loss: str, values: Parameters) -> list[str]:
    """Return "symbol = value" for each parameter of `loss` that differs from its default."""
    parameters = ALL_LOSSES[loss].get_non_default_parameters(values)
    return [f"{parameter.symbol} = {value}" for parameter, value in parameters.items()]


def format_case_options(case: Case, default_threads: int | None = None) -> list[str]:
    """Return the non-default options of `case`, other than its shape, dtype and reduction."""
    threads = case.threads or default_threads
    options = {
        f"{case.family} inputs": case.family not in ("ordinary", "data"),
        "your data": case.family == "data",
        "forward only": case.direction == "forward",
        **dict.fromkeys(format_parameters(case.loss, case.parameters), True),
        **dict.fromkeys(case.describe_options(), True),
        format_count(threads or 0, "thread"): default_threads not in (None, threads),
    }
    return [option for option, applies in options.items() if applies]


def format_configuration(case: Case, default_threads: int | None = None) -> str:
    axes = [case.loss, format_shape(case.shape), case.dtype, case.reduction]
    return ", ".join(axes + format_case_options(case, default_threads))
