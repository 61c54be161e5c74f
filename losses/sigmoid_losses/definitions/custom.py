"""Turn a user's Python function into loss definitions, by tracing it."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from numbers import Real
from types import CellType
from typing import Any

from ..ir.expression import Expression, make_leaf
from ..ir.functions import as_number
from ..ir.lowering import UNROLLED_EXPONENTS
from ..ir.tracing import TracedValue, enable_gradients, get_expression
from ..ir.traversal import compute_digest, list_nodes, substitute_nodes
from .loss import FIRST_LOSS_PARAMETER, LABELS, LOGITS, LossDefinition, Parameter, register_loss
from .trace_check import are_graphs_equivalent, matches_eager_result

MAX_TENSOR_ARGUMENTS = 8


class ArgumentKind(Enum):
    """Stands for an argument whose value is not part of the traced graph."""

    TENSOR = "tensor"
    SCALAR = "scalar"


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, which may name missing imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


class CustomFormula:
    """A function of one element `(x, y, *parameters)`, and the definitions traced from it.

    A scalar parameter is a kernel argument, so changing it compiles nothing. The exception is a
    scalar that the function's Python code inspects, as in `if alpha >= 0`: that one is *static*,
    like None, a bool or a string, and each of its values has its own definition.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.signature = get_signature(function)
        parameters = list(self.signature.parameters.values())
        is_variadic = [each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters]
        if len(parameters) < 2 or any(is_variadic):
            raise TypeError(
                f"{self.name}{self.signature} must take a logit, a label and named parameters, "
                "without *args or **kwargs"
            )
        self.parameters = parameters[2:]
        # Numbers that the function reads from its module or closure can change between calls.
        code, self._globals = (
            getattr(function, "__code__", None),
            getattr(function, "__globals__", {}),
        )
        names, cells = code.co_names if code else (), getattr(function, "__closure__", None) or ()
        self._global_names = tuple(
            name for name in names if isinstance(self._globals.get(name), Real)
        )
        self._cells = tuple(cell for cell in cells if isinstance(_read_cell(cell), Real))
        self._static_indices: dict[tuple[object, ...], tuple[int, ...]] = {}
        self._definitions: dict[tuple[object, ...], LossDefinition] = {}

    def get_captured_scalars(self) -> tuple[object, ...]:
        values = [self._globals[name] for name in self._global_names]
        return (*values, *[cell.cell_contents for cell in self._cells])

    def find_static_indices(
        self, kinds: tuple[object, ...], captured: tuple[object, ...]
    ) -> tuple[int, ...] | None:
        """Return the indices of the static scalars, or None if `kinds` has not been traced yet."""
        return self._static_indices.get((kinds, captured))

    def get_definition(
        self, kinds: tuple[object, ...], scalars: Sequence[Any], captured: tuple[object, ...]
    ) -> LossDefinition:
        """Return the definition for one call.

        Args:
            kinds: For each parameter, an `ArgumentKind`, or its value if that is always static.
            scalars: For each parameter, its value. Only those of kind SCALAR are read.
            captured: The numbers that the function reads from its globals and its closure.
        """
        if (static_indices := self._static_indices.get((kinds, captured))) is None:
            static_indices = self._infer_static_indices(kinds, scalars)
            self._static_indices[kinds, captured] = static_indices
        key = (kinds, captured, *[scalars[index] for index in static_indices])
        if (definition := self._definitions.get(key)) is None:
            arguments = [
                scalars[i] if i in static_indices else kind for i, kind in enumerate(kinds)
            ]
            definition = self._definitions[key] = self._make_definition(arguments, scalars)
        return definition

    def _call_function(self, x: object, y: object, arguments: Sequence[object]) -> object:
        pairs = list(zip(self.parameters, arguments, strict=True))
        keywords = {each.name: value for each, value in pairs if each.kind == each.KEYWORD_ONLY}
        return self.function(
            x, y, *(value for each, value in pairs if each.name not in keywords), **keywords
        )

    def _trace_function(self, arguments: Sequence[object]) -> Expression:
        """Call the function, with a traced value for each `ArgumentKind` among `arguments`."""
        x, y = (TracedValue(make_leaf("tensor", index)) for index in (LOGITS, LABELS))
        values = [
            TracedValue(_make_placeholder(index)) if isinstance(value, ArgumentKind) else value
            for index, value in enumerate(arguments)
        ]
        # The kernel applies the reduction, so a function that has its own is traced without.
        values = [
            "none" if each.name == "reduction" else value
            for each, value in zip(self.parameters, values, strict=True)
        ]
        try:
            with enable_gradients():
                return as_number(get_expression(self._call_function(x, y, values)))
        except Exception as error:
            pairs = zip(self.parameters, arguments, strict=True)
            shown = ", ".join(f"{parameter.name}={value}" for parameter, value in pairs)
            error.add_note(
                f"Raised while tracing {self.name}({shown}), which must compute one element's "
                "loss with operators, sigmoid_losses.ops, tensor methods or Torch's functions."
            )
            raise

    def _check_trace(
        self, graph: Expression, arguments: Sequence[object], scalars: Sequence[Any]
    ) -> None:
        leaves = [_make_placeholder(index) for index in range(len(arguments))]
        # Under torch.compile a scalar that is not static has no value, so any will do.
        values = {
            leaf: 0.5 if scalar is None else scalar
            for leaf, argument, scalar in zip(leaves, arguments, scalars, strict=True)
            if argument is ArgumentKind.SCALAR
        }
        tensor_leaves = [make_leaf("tensor", LOGITS), make_leaf("tensor", LABELS)]
        tensor_leaves += [
            leaf
            for leaf, each in zip(leaves, arguments, strict=True)
            if each is ArgumentKind.TENSOR
        ]

        def run_eagerly(tensors: Mapping[Expression, Any]) -> object:
            inputs = {**values, **tensors}
            parameters = [
                inputs.get(leaf, each) for leaf, each in zip(leaves, arguments, strict=True)
            ]
            return self._call_function(
                tensors[tensor_leaves[0]], tensors[tensor_leaves[1]], parameters
            )

        reduction = dict(zip((each.name for each in self.parameters), arguments, strict=True)).get(
            "reduction"
        )
        constants = {leaf: float(value) for leaf, value in values.items()}
        if not matches_eager_result(graph, run_eagerly, tensor_leaves, constants, reduction):
            hint = (
                f"; or its reduction={reduction!r} is not the plain {reduction} of its elements"
                * (reduction in ("mean", "sum"))
            )
            raise TypeError(
                f"{self.name} gives a different result when traced than on tensors. It may test "
                "the type of a tensor, modify one through an alias, or use integer "
                f"arithmetic{hint}"
            )

    def _infer_static_indices(
        self, kinds: Sequence[object], scalars: Sequence[Any]
    ) -> tuple[int, ...]:
        """A scalar is static if replacing it by a traced value raises or changes the result."""
        if (tensor_count := kinds.count(ArgumentKind.TENSOR)) > MAX_TENSOR_ARGUMENTS:
            raise TypeError(
                f"{self.name} got {tensor_count} tensor arguments besides the logits and the "
                f"labels; at most {MAX_TENSOR_ARGUMENTS} are supported"
            )
        values = {i: scalars[i] for i, kind in enumerate(kinds) if kind is ArgumentKind.SCALAR}
        arguments = [values.get(index, kind) for index, kind in enumerate(kinds)]
        expected = self._trace_function(arguments)
        constants = {_make_placeholder(index): float(value) for index, value in values.items()}
        for index, value in values.items():
            arguments[index] = ArgumentKind.SCALAR
            try:
                is_equivalent = are_graphs_equivalent(
                    self._trace_function(arguments), expected, constants
                )
            except Exception:
                is_equivalent = False
            if not is_equivalent:
                arguments[index] = value
        return tuple(index for index in values if arguments[index] is not ArgumentKind.SCALAR)

    def _make_definition(
        self, arguments: Sequence[object], scalars: Sequence[Any]
    ) -> LossDefinition:
        graph = self._trace_function(arguments)
        self._check_trace(graph, arguments, scalars)
        exponents = [node.operands[1] for node in list_nodes([graph]) if node.operation == "power"]
        in_exponents = set(list_nodes(exponents))
        placeholders = [_make_placeholder(index) for index in range(len(arguments))]
        # A static argument keeps its input index, and is passed as None.
        parameters = tuple(
            Parameter(
                each.name, compiled_values=UNROLLED_EXPONENTS if leaf in in_exponents else (),
            )
            if isinstance(argument, ArgumentKind)
            else Parameter(each.name, compiled_values=(0.0,), none_value=0.0)
            for each, leaf, argument in zip(self.parameters, placeholders, arguments, strict=True)
        )  # fmt: skip

        def substitute_inputs(
            x: TracedValue, y: TracedValue, pos_weight: TracedValue, *values: TracedValue
        ) -> TracedValue:
            leaves = [make_leaf("tensor", LOGITS), make_leaf("tensor", LABELS), *placeholders]
            inputs = [each.expression for each in (x, y, *values)]
            return TracedValue(substitute_nodes([graph], dict(zip(leaves, inputs, strict=True)))[0])

        names = [each.name if each.none_value is None else "_" for each in parameters]
        key = f"{self.name}({','.join(names)})-{compute_digest([graph])}"
        return register_loss(
            LossDefinition(key, substitute_inputs, parameters, is_asymptotically_linear=False)
        )


def get_dynamic_arguments(definition: LossDefinition, arguments: Sequence[object]) -> list[object]:
    """Replace each static argument by None, because the traced graph contains its value."""
    pairs = zip(definition.loss_parameters, arguments, strict=True)
    return [value if parameter.none_value is None else None for parameter, value in pairs]


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the enclosing function assigns the variable later
        return None


def _make_placeholder(parameter_index: int) -> Expression:
    return make_leaf("tensor", FIRST_LOSS_PARAMETER + parameter_index)
