"""Build the facets and keywords that the HTML report's filters match."""

from collections.abc import Iterable, Iterator

from ..results.parity import AccuracyRecord, ArgumentsRecord
from ..spec.cases import Case
from ..spec.catalog import ALL_LOSSES
from .document import Facets, SearchIndex
from .formatting import format_count, format_parameters, format_platform, get_owner


def get_loss_aliases() -> dict[str, str]:
    """Return the function and module names of each loss in the catalog."""
    return {
        name: " ".join(dict.fromkeys([*loss.functions.values(), loss.module]))
        for name, loss in ALL_LOSSES.items()
    }


def _list_keywords(case: Case) -> Iterator[str]:
    """Yield the options of `case`, including the defaults that a row does not display."""
    yield from (case.device, case.family, case.reduction, *case.describe_options())
    yield "forward" if case.direction == "forward" else "forward backward"
    yield "eager" if case.mode is None else case.mode
    if case.threads:
        yield format_count(case.threads, "thread")
    if loss := ALL_LOSSES.get(case.loss):
        for parameter in loss.parameters:
            value = case.parameters.get(parameter.name, parameter.default)
            yield f"{parameter.name} {value}"


def index_benchmark(case: Case, implementation: str = "") -> SearchIndex:
    """Return the index of a row for one benchmark case, or for one `implementation` of it."""
    facets = Facets(format_platform(case), case.loss, case.dtype, implementation)
    return SearchIndex([facets], ", ".join(_list_keywords(case)))


def index_failures(records: Iterable[AccuracyRecord | ArgumentsRecord]) -> SearchIndex:
    """Return the index of a finding: every combination and parameter value in `records`."""
    facets, keywords = [], []
    for record in records:
        # An invalid call is tried in one dtype, but its outcome applies to all.
        dtype = record.dtype if isinstance(record, AccuracyRecord) else ""
        facets.append(Facets(format_platform(record), record.loss, dtype, get_owner(record)))
        keywords += [record.implementation.name, record.family, *record.describe_options()]
        keywords += format_parameters(record.loss, record.parameters)
        if isinstance(record, AccuracyRecord) and record.example:
            keywords += format_parameters(record.loss, record.example.parameters)
    return SearchIndex(list(dict.fromkeys(facets)), ", ".join(dict.fromkeys(keywords)))
