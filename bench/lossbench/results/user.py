"""The results of comparing two of a user's losses, and of analyzing one."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from ..spec.calls import Labels, OutputReduction
from ..spec.forms import Form
from .parity import PairRecord
from .records import Record, RecordKey

type Side = Literal["old", "new", "both"]


class Verdict(StrEnum):
    SAME = "same"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


class Family(StrEnum):
    """A class of generated batches. Each departs from an ordinary batch in one respect."""

    ORDINARY = "ordinary"  # labels of both kinds; 0 < |x| ≤ 3
    EXAMPLE = "example"  # the user's own call, or --data
    NO_POSITIVE = "no-positive"
    NO_NEGATIVE = "no-negative"
    SOFT_LABELS = "soft-labels"
    IGNORED_LABELS = "ignored-labels"
    INDEPENDENT_INPUTS = "independent-inputs"
    ZERO_LOGIT = "zero-logit"
    LARGE_LOGITS = "large-logits"
    GRAD_OUTPUT = "grad-output"
    TRANSPOSED = "transposed"
    LARGE_BATCH = "large-batch"
    THREE_AXES = "three-axes"
    EXTREME_LOGITS = "extreme-logits"


class CauseKind(StrEnum):
    # On ordinary batches:
    FORMULA = "formula"
    FACTOR = "factor"
    GRADIENT = "gradient"
    SHAPE = "shape"
    CLASS_OFFSET = "class-offset"
    PROBABILITIES = "probabilities"
    # In an argument:
    DEFAULT = "default"
    ARGUMENT = "argument"
    # In one family of batches:
    EXAMPLE = "example"
    NO_POSITIVE = "no-positive"
    NO_NEGATIVE = "no-negative"
    SOFT_LABELS = "soft-labels"
    IGNORED_LABELS = "ignored-labels"
    INDEPENDENT_INPUTS = "independent-inputs"
    ZERO_LOGIT = "zero-logit"
    GRADIENT_AT_ZERO = "gradient-at-zero"
    LARGE_LOGITS = "large-logits"
    CLAMP = "clamp"
    GRAD_OUTPUT = "grad-output"
    TRANSPOSED = "transposed"
    LARGE_BATCH = "large-batch"
    THREE_AXES = "three-axes"
    # In one side's behaviour:
    EXCEPTION = "exception"
    NOT_FINITE = "not-finite"
    MUTATION = "mutation"
    GRAD_MODE = "grad-mode"
    STATE = "state"
    # Only in `Comparison.observations`:
    EXTREME_LOGITS = "extreme-logits"
    ROUNDING = "rounding"


class Count(StrEnum):
    ELEMENTS = "elements"
    CLASSES = "classes"
    ROWS = "rows"
    SAMPLES = "samples"  # the size of the first axis, where that is not the number of rows
    POSITIVES = "positives"
    KEPT = "kept"  # elements whose label is not ignored


@dataclass(frozen=True)
class Factor:
    """new / old = constant · numerator / denominator."""

    constant: float
    numerator: Count | None = None
    denominator: Count | None = None


@dataclass(frozen=True)
class SourceExcerpt:
    path: str
    first_line: int
    lines: tuple[str, ...]


@dataclass(frozen=True)
class SourceLocation:
    path: str
    line: int
    end_line: int
    expression: str
    function: SourceExcerpt = field(repr=False)  # the function that contains it

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def source_line(self) -> str:
        return self.function.lines[self.line - self.function.first_line].strip()


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """A pair of expressions at which two losses diverge, confirmed by substitution."""

    old: SourceLocation
    new: SourceLocation
    substituted: Side  # the side whose expression was replaced in the experiment
    replacement: str | None = None  # its own operand, if removing the operation was the fix
    scalars: tuple[float, float] | None = None  # old's and new's, if both are Python numbers
    detached: Side | None = None  # the side whose expression passes no gradient


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The smallest input that shows a cause or a defect."""

    family: Family
    shape: tuple[int, ...]
    dtype: str
    inputs: dict[str, Any]  # nested lists by parameter name; empty for a large batch
    quantity: Literal["value", "gradient"] | None = None
    wrt: str | None = None  # the parameter of that gradient, if there are several
    message: str | None = None  # of an exception
    reproducer: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Cause(Evidence):
    """One difference between two losses."""

    kind: CauseKind
    side: Side | None = None  # the side with the behaviour that `kind` names
    new_inputs: dict[str, Any] | None = None  # if new received another encoding than `inputs`
    results: tuple[float, float] | None = None  # old's and new's `quantity`, where they differ most
    old_location: SourceLocation | None = None
    new_location: SourceLocation | None = None
    divergence: Divergence | None = None  # how those two locations were confirmed
    # If only the results could be exchanged: where each side leaves the last common value.
    first_unshared: tuple[SourceLocation, SourceLocation] | None = None
    factor: Factor | None = None
    arguments: dict[str, tuple[str, str]] = field(default_factory=dict)  # old's and new's repr
    is_sufficient: bool | None = None  # whether correcting it alone made the two agree
    output_shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    output_reduction: OutputReduction | None = None  # of `side`, which gives the other's result
    index_offset: int | None = None  # new's class index minus old's
    modified_inputs: tuple[str, ...] = ()
    old_formula: Form | None = None
    new_formula: Form | None = None


class UntestedKind(StrEnum):
    ONE_SIDED_ARGUMENT = "one-sided-argument"
    UNKNOWN_ARGUMENT = "unknown-argument"  # no other value that both sides accept was found
    FIXED_ARGUMENT = "fixed-argument"  # it sets a shape, or the user gave each side its own value
    REJECTED_REDUCTION = "rejected-reduction"
    MASKED_ARGUMENT = "masked-argument"  # the losses already differ without it
    OUTSIDE_DOMAIN = "outside-domain"  # a family that the call cannot express
    NO_FINITE_RESULT = "no-finite-result"  # a family on which both raise or give NaN
    GRADIENT = "gradient"
    DTYPE = "dtype"


@dataclass(frozen=True)
class Untested:
    kind: UntestedKind
    name: str  # of the argument, family, input or dtype
    side: Side | None = None


@dataclass(frozen=True, kw_only=True)
class CallSummary:
    """How a loss was called."""

    name: str
    framework: str
    expression: str
    defaults: dict[str, str]  # the repr of each default that the call leaves in place
    labels: Labels
    background: bool
    labels_first: bool
    probabilities: bool
    roles: dict[str, str]  # of the additional inputs that the suite generated, by parameter
    stubbed_modules: tuple[str, ...]
    source: SourceExcerpt | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class PairTiming:
    """A forward and backward pass of both losses. `ratio` is `new_seconds / old_seconds`."""

    shape: tuple[int, ...]
    old_seconds: float
    new_seconds: float
    ratio: float
    ratio_interval: tuple[float, float]  # at 95% confidence


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `lossbench port` and of `lossbench.testing.compare_losses`."""

    verdict: Verdict
    causes: tuple[Cause, ...]
    untested: tuple[Untested, ...]
    allowed_causes: tuple[Cause, ...] = ()  # those whose kind is in `allow`
    observations: tuple[Cause, ...] = ()  # shared by both sides, or outside the verdict's range
    old_call: CallSummary
    new_call: CallSummary
    batch_count: int
    dtypes: tuple[str, ...]
    tested_arguments: tuple[str, ...] = ()
    rtol: float | None = None
    timing: PairTiming | None = None


class DefectKind(StrEnum):
    EXCEPTION = "exception"
    NOT_FINITE = "not-finite"
    MUTATION = "mutation"
    GRAD_MODE = "grad-mode"
    REDUCTION = "reduction"
    NOT_MONOTONIC = "not-monotonic"
    DOUBLE_SIGMOID = "double-sigmoid"
    CLAMP = "clamp"
    DEPARTURE = "departure"  # from the formula that it otherwise has
    STATE = "state"


@dataclass(frozen=True, kw_only=True)
class Defect(Evidence):
    """One fault of a single loss."""

    kind: DefectKind
    location: SourceLocation | None = None
    actual: float | None = None
    expected: float | None = None  # by `Analysis.formula`, or else `Analysis.nearest_formula`
    label: float | None = None  # of the element in question
    logit: float | None = None
    reduction: str | None = None  # the argument under which it fails
    acts_as: str | None = None  # the reduction that it performs instead
    modified_inputs: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """What `parity --impl` finds about a loss before it grades it."""

    call_summary: CallSummary
    defects: tuple[Defect, ...] = ()
    observations: tuple[Defect, ...] = ()  # these do not make it fail
    formula: Form | None = None
    nearest_formula: Form | None = None  # if no known formula matches
    is_elementwise: bool = False
    is_requested_loss: bool = True  # False if it is not the loss that --loss names
    other_reductions: tuple[str, ...] = ()  # with which it was also called
    # Each argument whose value is not the formula's: the argument's, then the formula's.
    ineffective_arguments: dict[str, tuple[float, float]] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class AnalysisRecord(Record):
    check: Literal["analysis"] = "analysis"
    analysis: Analysis


@dataclass(frozen=True, kw_only=True)
class ComparisonRecord(Record):
    check: Literal["comparison"] = "comparison"
    against: str
    comparison: Comparison

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.against)


@dataclass(frozen=True, kw_only=True)
class PortRecord(PairRecord):
    """One quantity of two losses on one family of batches."""

    check: Literal["port"] = "port"
    agreement: Literal["agree", "differ", "not compared", "both wrong"]  # type: ignore[assignment]
    ratio: float | None = None  # of the summed magnitudes, new over old
    difference: float | None = None  # the largest, relative to the largest element
    zero_shares: tuple[float, float] | None = None
    nan_shares: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class StatementRecord(Record):
    """A sentence, in `reason`, that a result file of format 1 or 2 holds in place of data."""

    check: Literal["statement"] = "statement"
    topic: str
    against: str | None = None
    reproducer: str | None = None

    def get_key(self) -> RecordKey:
        return (*super().get_key(), self.against, self.topic, self.reason)
