"""The interface that the CPU and CUDA kernels share. A kernel sees only addresses and sizes."""

from collections.abc import Callable, Collection, Sequence
from ctypes import Array, c_double
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol

from ..definitions.graph_builder import EdgeCaseLevel, build_escalation_condition, build_graph
from ..definitions.loss import LABELS, LOGITS
from ..definitions.signature import GraphSignature, InputSpec, TensorSpec, make_input
from ..ir.autodiff import add_terms, multiply_term
from ..ir.expression import FALSE, ZERO, Expression
from .framework import FrameworkAdapter, Tensor

# How the labels are stored: one per logit; class indices or CSR entries for each row of the last
# axis; or one class index for each position on the axes around the class axis.
type LabelStorage = Literal["dense", "rows", "class_map"]


class KernelLevel(NamedTuple):
    """The outputs of a kernel at one `EdgeCaseLevel`."""

    needs_next_level: Expression  # true for an element that this level would get wrong
    gradient: Expression  # multiplied by grad_output and the scale
    is_ignored: Expression
    is_invalid: Expression
    values: tuple[Expression, ...]

    @property
    def outputs(self) -> tuple[Expression, ...]:
        return self.gradient, self.is_ignored, self.is_invalid, *self.values


class KernelSpec(NamedTuple):
    """Everything that a kernel is compiled for.

    Attributes:
        signature: None for the kernel that only multiplies a gradient in place.
        precision: The dtype of the arithmetic.
        inputs: The call's inputs as they are stored, then one grad_output for each output of the
            loss, then the scale. Unless the labels are dense, theirs is the dtype of the indices.
        value_dtype: None if the value is not written, and likewise `gradient_dtype`.
        wrt_index: The input that the gradient is for.
    """

    device: str
    signature: GraphSignature | None
    precision: str
    inputs: tuple[InputSpec, ...]
    value_dtype: str | None
    gradient_dtype: str | None
    label_storage: LabelStorage = "dense"
    has_label_values: bool = False
    wrt_index: int = LOGITS

    @property
    def output_count(self) -> int:
        return 1 if self.signature is None else self.signature.loss.output_count

    @property
    def has_sums(self) -> bool:
        """Whether the values are summed, over all elements or over each row."""
        if self.value_dtype is None or self.signature is None:
            return False
        return self.signature.reduction != "none" or self.signature.loss.averages_rows

    @property
    def has_row_sums(self) -> bool:
        return self.has_sums and self.signature is not None and self.signature.reduction == "none"

    @property
    def is_mean(self) -> bool:
        return self.has_sums and self.signature is not None and self.signature.reduction == "mean"

    @property
    def tensors(self) -> dict[int, TensorSpec]:
        return {i: spec for i, spec in enumerate(self.inputs) if isinstance(spec, TensorSpec)}

    @property
    def scalar_indices(self) -> list[int]:
        return [index for index, spec in enumerate(self.inputs) if spec is None]

    @property
    def scale_index(self) -> int:
        return len(self.inputs) - 1

    @property
    def grad_output_indices(self) -> range:
        return range(self.scale_index - self.output_count, self.scale_index)

    def get_loaded_dtype(self, index: int) -> str:
        """Return the dtype in which the arithmetic reads a tensor, after labels are expanded."""
        is_expanded = index == LABELS and self.label_storage != "dense"
        return self.precision if is_expanded else self.tensors[index].dtype

    def build_levels(self) -> list[KernelLevel]:
        """Return the levels in increasing order of cost. The last one handles every element."""
        grad_outputs = [make_input(self.inputs[i], i) for i in self.grad_output_indices]
        scale = make_input(self.inputs[self.scale_index], self.scale_index)
        if (signature := self.signature) is None:
            gradient = make_input(self.inputs[0], 0) * (grad_outputs[0] * scale)
            return [KernelLevel(FALSE, gradient, FALSE, FALSE, ())]

        def build_level(level: EdgeCaseLevel) -> KernelLevel:
            graph = build_graph(signature, level, self.wrt_index)
            if self.output_count == 1:  # as in the kernel that rescales, for the same rounding
                gradient = graph.derivatives[0] * (grad_outputs[0] * scale)
            else:
                terms = (
                    multiply_term(d, g)
                    for d, g in zip(graph.derivatives, grad_outputs, strict=True)
                )
                gradient = reduce(add_terms, terms, ZERO) * scale
            is_last = level == EdgeCaseLevel.ALL
            condition = FALSE if is_last else build_escalation_condition(signature, level)
            return KernelLevel(
                condition, gradient, graph.is_ignored, graph.is_invalid, graph.values
            )

        middle = [EdgeCaseLevel.IGNORED] if signature.loss.has_labels else []
        return [build_level(level) for level in (EdgeCaseLevel.NONE, *middle, EdgeCaseLevel.ALL)]


class LabelArguments(NamedTuple):
    """What a kernel needs, besides the address of the indices, to expand labels."""

    values_address: int = 0
    offsets_address: int = 0  # of the CSR row offsets
    entry_count: int = 0  # of the indices
    entries_per_row: int = 0  # 0 if there are row offsets
    class_count: int = 0
    first_class: int = 0  # the class of column 0, if the logits are a tile of a wider matrix
    class_stride: int = 1  # the number of elements between consecutive classes


NO_LABEL_ARGUMENTS = LabelArguments()


@dataclass(slots=True)
class LaunchArguments:
    """The run-time arguments of one launch.

    `addresses`, `repeats` and `periods` have one entry for each of `KernelSpec.tensors`. Element i
    of the logits, in memory order, reads element `i // repeat % period` of that tensor, or element
    i if `repeat` is 0.
    """

    size: int
    columns: int
    addresses: list[int]
    repeats: list[int]
    periods: list[int]
    scalars: list[float]  # for `KernelSpec.scalar_indices`
    labels: LabelArguments = NO_LABEL_ARGUMENTS
    order: tuple[int, ...] | None = None  # of the axes in the outputs
    temporaries: Sequence[object] = ()  # copies that must outlive the launch
    value_address: int = 0
    gradient_address: int = 0
    nominal_scale: float = 1.0  # the reduction's factor if no element is ignored
    # On a GPU, the backward kernel of a reduced loss records its grad_output in `history`. It then
    # returns if the gradient was already written for that value and the nominal scale.
    history: Array[c_double] | None = None
    predicted_grad_output: float | None = None
    # A GPU calls this before the first launch of each compiled variant, with that variant.
    verify_code: Callable[["Kernel[Any]", "LaunchArguments"], None] | None = None
    has_invalid_input: bool = field(default=False, init=False)  # set by a CPU launch

    def append_tensor(self, address: int, repeat: int, period: int) -> None:
        self.addresses.append(address)
        self.repeats.append(repeat)
        self.periods.append(period)


class Kernel[T: Tensor](Protocol):
    @property
    def spec(self) -> KernelSpec: ...
    def launch(self, like: T, arguments: LaunchArguments) -> T | float:
        """Write the outputs, and return the factor of the reduction.

        That is `nominal_scale`, or for a mean 1 over the number of elements that are not ignored
        (0 if there is none). A GPU returns the latter as a 0-d tensor on the device of `like`.
        """


class KernelBackend(Protocol):
    """The `cpu` or `cuda` package. Where it cannot run, it raises `KernelUnavailableError`."""

    @property
    def IS_CPU(self) -> bool: ...
    def check_support(self, device: str, dtypes: Collection[str]) -> None: ...
    def make_kernel[T: Tensor](
        self, adapter: FrameworkAdapter[T], spec: KernelSpec
    ) -> Kernel[T]: ...
    def allocate_history(self, device: str) -> Array[c_double]:
        """Return two doubles that both Python and the device can access."""
