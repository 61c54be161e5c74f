"""The catalog of losses, shared by parity, timing and the tests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .parameters import Parameter, Parameters, Value

FRAMEWORKS = ("torch", "paddle")
DTYPES = ("float32", "float64", "bfloat16", "float16")
REDUCTIONS = ("none", "mean", "sum")
DEVICES = ("cpu", "cuda")
DEFAULT_IGNORE_INDEX = -100  # the label of an ignored element

_ALPHA = Parameter("alpha", "α", 0.25, high=1.0)
_GAMMA = Parameter("gamma", "γ", 2.0, is_exponent=True)
_DETACH_FOCUS = Parameter("detach_focus", "detach_focus", False, extra_test_values=(True,))


@dataclass(frozen=True)
class Loss:
    """A loss's names and parameters. Its formula is in the package `oracle`."""

    name: str
    functions: Mapping[str, str]  # by framework: its name in sigmoid_losses and in stock
    module: str
    has_labels: bool = True
    reduces_rows: bool = False  # a mean over the last axis comes before the reduction
    parameters: tuple[Parameter, ...] = ()
    has_reduction: bool = True  # if not, the result is a scalar, and its cases say "mean"
    elementwise_term: str | None = None  # the loss whose mean is added to Dice

    def fill_defaults(self, values: Parameters) -> Parameters:
        """Return `values` restricted to this loss's parameters, with defaults for missing ones."""
        return Parameters({p.name: values.get(p.name, p.default) for p in self.parameters})

    def get_exponents(self, values: Parameters) -> list[float]:
        return [values.get(p.name, p.default) for p in self.parameters if p.is_exponent]

    def get_non_default_parameters(self, values: Parameters) -> dict[Parameter, Value]:
        """Return the parameter values that differ from their defaults."""
        return {
            p: values[p.name] for p in self.parameters if values.get(p.name, p.default) != p.default
        }


def _map_frameworks_to(name: str) -> dict[str, str]:
    return dict.fromkeys(FRAMEWORKS, name)


# The elementwise losses.
LOSSES = {
    loss.name: loss
    for loss in (
        Loss(
            "log-sigmoid",
            {"torch": "logsigmoid", "paddle": "log_sigmoid"},
            "LogSigmoid",
            has_labels=False,
        ),
        Loss(
            "bce",
            _map_frameworks_to("binary_cross_entropy_with_logits"),
            "BCEWithLogitsLoss",
        ),
        Loss(
            "soft-margin",
            {"torch": "multilabel_soft_margin_loss", "paddle": "multi_label_soft_margin_loss"},
            "MultiLabelSoftMarginLoss",
            reduces_rows=True,
        ),
        Loss(
            "focal",
            _map_frameworks_to("sigmoid_focal_loss"),
            "SigmoidFocalLoss",
            parameters=(replace(_ALPHA, disabled_value=-1.0), _GAMMA),
        ),
        Loss(
            "bce-focal",
            _map_frameworks_to("bce_focal_loss"),
            "BCEFocalLoss",
            parameters=(_ALPHA, _GAMMA),
        ),
        Loss(
            "asymmetric",
            _map_frameworks_to("asymmetric_loss"),
            "AsymmetricLoss",
            parameters=(
                Parameter("gamma_pos", "γ₊", 1.0, is_exponent=True),
                Parameter("gamma_neg", "γ₋", 4.0, is_exponent=True),
                Parameter(
                    "clip", "clip", 0.05, high=1.0, is_divisor=True, extra_test_values=(0.0, 0.3)
                ),
                _DETACH_FOCUS,
            ),
        ),
        Loss(
            "varifocal",
            _map_frameworks_to("varifocal_loss"),
            "VarifocalLoss",
            parameters=(replace(_ALPHA, default=0.75), _GAMMA, _DETACH_FOCUS),
        ),
        Loss(
            "quality-focal",
            _map_frameworks_to("quality_focal_loss"),
            "QualityFocalLoss",
            parameters=(_GAMMA,),
        ),
    )
}

_SMOOTH = Parameter("smooth", "smooth", 1.0, extra_test_values=(1e-5,))


def _combine_with_dice(elementwise_term: str, module: str) -> Loss:
    weights = (
        Parameter(name, name, 1.0, extra_test_values=(value,))
        for name, value in (("lambda_dice", 0.3), (f"lambda_{elementwise_term}", 20.0))
    )
    return Loss(
        f"dice-{elementwise_term}",
        _map_frameworks_to(f"dice_{elementwise_term}_loss"),
        module,
        parameters=(_SMOOTH, *LOSSES[elementwise_term].parameters, *weights),
        has_reduction=False,
        elementwise_term=elementwise_term,
    )


SEGMENTATION_LOSSES = {
    loss.name: loss
    for loss in (
        Loss("dice", _map_frameworks_to("dice_loss"), "DiceLoss", parameters=(_SMOOTH,)),
        Loss(
            "tversky",
            _map_frameworks_to("tversky_loss"),
            "TverskyLoss",
            parameters=(
                Parameter("alpha", "α", 0.5, extra_test_values=(0.3,)),
                Parameter("beta", "β", 0.5, extra_test_values=(0.7,)),
                _SMOOTH,
            ),
        ),
        _combine_with_dice("bce", "DiceBCELoss"),
        _combine_with_dice("focal", "DiceFocalLoss"),
    )
}
SIGLIP = Loss("siglip", _map_frameworks_to("siglip_loss"), "SigLIPLoss", has_reduction=False)
ALL_LOSSES = LOSSES | SEGMENTATION_LOSSES | {SIGLIP.name: SIGLIP}
# The losses that can follow a linear layer in one fused call.
HEAD_LOSSES = (*(name for name, loss in LOSSES.items() if loss.has_labels), SIGLIP.name)


def _list_parameter_names(losses: Mapping[str, Loss]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(p.name for loss in losses.values() for p in loss.parameters))


PARAMETER_NAMES = _list_parameter_names(LOSSES)
ALL_PARAMETER_NAMES = _list_parameter_names(ALL_LOSSES)
