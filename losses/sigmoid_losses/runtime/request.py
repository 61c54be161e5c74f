"""The record that every public function creates from its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..definitions.loss import LABELS, LOGITS, WEIGHT, LossDefinition
from ..definitions.signature import LabelEncoding
from ..labels import Indices

type Backend = Literal["auto", "fused", "composed"]

# Unless the labels are dense, input LABELS holds their class indices, and two more inputs come
# last: the indices' values and the CSR row offsets.
LABEL_VALUES, ROW_OFFSETS = -2, -1


@dataclass(slots=True)
class Request:
    """A call as the user made it, before validation.

    Attributes:
        arguments: The logits, the labels and the parameters, indexed as in `definitions/loss.py`.
        class_dim: The logits' class axis, for the "indices" encoding.
    """

    loss: LossDefinition
    arguments: Sequence[Any]
    reduction: str
    backend: str
    encoding: LabelEncoding = "dense"
    class_dim: int = -1

    def replace_arguments(self, arguments: Sequence[Any]) -> "Request":
        return Request(
            self.loss, arguments, self.reduction, self.backend, self.encoding, self.class_dim
        )

    def unpack_indices(self, labels: Indices[Any]) -> "Request":
        arguments = (
            self.arguments[LOGITS],
            labels.indices,
            *self.arguments[WEIGHT:],
            labels.values,
            None,
        )
        return Request(self.loss, arguments, self.reduction, self.backend, "indices", labels.dim)

    def unpack_csr(self, columns: object, values: object, offsets: object) -> "Request":
        arguments = (self.arguments[LOGITS], columns, *self.arguments[WEIGHT:], values, offsets)
        return Request(self.loss, arguments, self.reduction, self.backend, "sparse")

    @property
    def labels(self) -> Any:
        return self.arguments[LABELS] if self.loss.has_labels else None
