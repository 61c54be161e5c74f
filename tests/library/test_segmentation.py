"""Dice and Tversky losses, alone and fused, in both frameworks and on both back ends."""

import numpy as np
import pytest

from library.formulas import DEVICE
from lossbench.spec.arrays import round_to_dtype
from sigmoid_losses import Indices

MODULES = {
    "dice_loss": "DiceLoss",
    "tversky_loss": "TverskyLoss",
    "dice_bce_loss": "DiceBCELoss",
    "dice_focal_loss": "DiceFocalLoss",
}
ARGUMENTS = {
    "dice_loss": {"smooth": 0.3, "reduction": "none"},
    "tversky_loss": {"alpha": 0.3, "beta": 0.7, "smooth": 0.0, "reduction": "sum"},
    "dice_bce_loss": {"smooth": 1.0, "lambda_dice": 0.7, "lambda_bce": 2.0},
    "dice_focal_loss": {"smooth": 1.0, "alpha": 0.3, "gamma": 2, "lambda_focal": 20.0},
}


def compute_reference(name, x, y, dim):
    """Textbook formulas that also take complex logits, for derivatives by a complex step."""
    options, is_kept = ARGUMENTS[name], y != 255
    y, p = y * is_kept, 1 / (1 + np.exp(-x))
    tp, fp, fn = ((is_kept * term).sum(dim) for term in (p * y, p * (1 - y), (1 - p) * y))
    if name == "tversky_loss":
        total = tp + options["alpha"] * fp + options["beta"] * fn
        return ((total - tp) / np.where(total == 0, 1, total)).sum()
    dice = 1 - (2 * tp + options["smooth"]) / (2 * tp + fp + fn + options["smooth"])
    if name == "dice_loss":
        return dice
    loss = -y * np.log(p) - (1 - y) * np.log(1 - p)
    if name == "dice_focal_loss":
        loss = loss * (0.3 * y + 0.7 * (1 - y)) * (y * (1 - p) + (1 - y) * p) ** 2
    weight = options.get("lambda_bce") or options["lambda_focal"]
    return (
        options.get("lambda_dice", 1) * dice.mean()
        + weight * (loss * is_kept).sum() / is_kept.sum()
    )


def check_loss(adapter, name, backend, shape, labels, dim=None, dtype="float32", wrap=lambda f: f):
    rng = np.random.default_rng(0)
    x = round_to_dtype(rng.normal(-1, 2, shape), dtype).astype("float64")
    if labels == "class map":
        class_map = rng.choice([*range(shape[1] + 1), 255], np.delete(shape, 1))
        one_hot = np.where(
            class_map[..., None] == 255, 255, class_map[..., None] == np.arange(shape[1])
        )
        y, target = (
            np.moveaxis(one_hot, -1, 1),
            Indices(adapter.make_tensor(class_map, "int64", DEVICE), dim=1),
        )
    else:
        y = rng.choice(
            {"soft": [0, 0.25, 1, 255], "uint8": [0, 1, 255], "bool": [0, 1]}[labels], shape
        )
        target = adapter.make_tensor(y, dtype if labels == "soft" else labels, DEVICE)
    logits = adapter.make_tensor(x, dtype, DEVICE, True)
    function = getattr(adapter.import_library(), name)

    def compute_loss(logits, target):
        return function(
            logits, target, dim=dim, ignore_index=255, backend=backend, **ARGUMENTS[name]
        )

    result = wrap(compute_loss)(logits, target)
    value, value_dtype = adapter.to_output(result)
    axes = dim if dim is not None else tuple(range(2, len(shape))) or -1
    np.testing.assert_allclose(
        value, compute_reference(name, x, y, axes), 1e-12 if dtype == "float64" else 2e-6
    )
    grad_output = rng.integers(512, 1024, value.shape).astype("float64")
    gradient = adapter.compute_gradients(
        result, [logits], adapter.make_tensor(np.array(grad_output), value_dtype, DEVICE)
    )[0]
    gradient = adapter.to_output(gradient).values.astype("float64")
    tolerance = {"float64": 1e-11, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    for direction in (rng.normal(size=shape), np.arange(x.size).reshape(shape) == x.size - 1):
        expected = (
            compute_reference(name, x + 1e-30j * direction, y, axes).imag * grad_output
        ).sum() * 1e30
        assert (
            abs((gradient * direction).sum() - expected)
            <= tolerance * abs(gradient * direction).sum()
        )
    assert not gradient[y == 255].any()


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("labels", ["soft", "uint8", "bool", "class map"])
def test_each_loss_with_each_kind_of_mask(runner, backend, name, labels):
    for shape in ((2, 3, 5, 7), (2, 2, 3, 11, 13), (1, 2, 70, 90), (550, 2, 20, 20), (9, 40)):
        check_loss(runner.adapter, name, backend, shape, labels)


@pytest.mark.parametrize("dim", [0, -1, (0, 2, 3), (1, 2, 3), (0, 1, 2, 3), (1, 2), (0, 3), 1])
@pytest.mark.parametrize("labels", ["soft", "class map"])
def test_any_axes(runner, backend, dim, labels):
    for name in ("dice_loss", "dice_bce_loss"):
        check_loss(runner.adapter, name, backend, (2, 3, 5, 7), labels, dim, "float64")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_sums_do_not_overflow(runner, backend, dtype):
    check_loss(runner.adapter, "dice_focal_loss", backend, (1, 1, 600, 600), "bool", dtype=dtype)


def test_known_values_and_edge_cases(runner, backend):
    adapter, library = runner.adapter, runner.adapter.import_library()

    def compute_dice(x, y, name="dice_loss", **keywords):
        logits = adapter.make_tensor(np.array(x, "float64"), "float32", DEVICE, True)
        value = getattr(library, name)(
            logits, adapter.make_tensor(np.array(y), "float32", DEVICE), backend=backend, **keywords
        )
        (gradient,) = adapter.compute_gradients(
            value, [logits], adapter.make_tensor(np.ones(()), "float32", DEVICE)
        )
        return value.item(), adapter.to_output(gradient).values.ravel().tolist()

    # A nearly perfect prediction, for which 1 − ratio would be exactly 0.
    assert compute_dice([[30, -30]], [[1, 0]])[0] == pytest.approx(
        2 * np.exp(-30) / 3, rel=1e-5, abs=0
    )
    assert compute_dice([[-np.inf, np.inf]], [[0, 1]], "dice_bce_loss") == (0, [0, 0])
    assert compute_dice([[-np.inf]], [[0]], smooth=0) == (0, [0])
    assert compute_dice([[np.nan, 1]], [[-100, -100]], "dice_focal_loss", smooth=0) == (0, [0, 0])
    assert np.isnan(compute_dice([[np.nan, 1]], [[0, 1]])[0])
    # The loss is nearly 1, where the gradient of the quotient would cancel.
    assert compute_dice([[0]], [[0]], smooth=1e-9)[1] == pytest.approx([1e-9], rel=1e-5, abs=0)


def test_a_module_equals_its_function_and_follows_assignments(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    x = adapter.make_tensor(np.linspace(0, 1, 24).reshape(2, 3, 4), "float64", DEVICE)
    for function, name in MODULES.items():
        module = getattr(library, name)(**ARGUMENTS[function])
        module.smooth = 5.0
        expected = getattr(library, function)(x, x, **ARGUMENTS[function] | {"smooth": 5.0})
        np.testing.assert_array_equal(
            adapter.to_output(module(x, x)).values, adapter.to_output(expected).values
        )


def test_one_focal_alpha_per_class(runner, backend):
    adapter, library = runner.adapter, runner.adapter.import_library()
    x = adapter.make_tensor(np.linspace(0, 1, 120).reshape(2, 3, 4, 5), "float64", DEVICE)
    alpha = adapter.make_tensor(np.array([0.1, 0.5, 0.9]).reshape(3, 1, 1), "float64", DEVICE)
    for dim in (None, (1, 2, 3)):
        expected = library.dice_loss(x, x, dim=dim) + library.sigmoid_focal_loss(
            x, x, alpha=alpha, reduction="mean"
        )
        assert library.dice_focal_loss(
            x, x, alpha=alpha, dim=dim, backend=backend
        ).item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    "label_shape, keywords, message",
    [
        ((2, 4, 5), {}, r"Indices\(labels, dim=1\)"),
        ((2, 3, 5, 4), {}, "one label for each logit"),
        ((2, 3, 4, 5), {"dim": (2, -2)}, "no axis twice"),
        ((2, 3, 4, 5), {"dim": 4}, "dim is 4"),
        ((2, 3, 4, 5), {"smooth": -1}, "smooth is -1"),
        ((2, 3, 4, 5), {"reduction": "average"}, "reduction is 'average'"),
    ],
)
def test_bad_arguments_name_their_cause(runner, label_shape, keywords, message):
    x, y = (
        runner.adapter.make_tensor(np.zeros(each), "float32", DEVICE)
        for each in ((2, 3, 4, 5), label_shape)
    )
    with pytest.raises(ValueError, match=message):
        runner.adapter.import_library().dice_loss(x, y, **keywords)


@pytest.mark.parametrize("runner", ["torch"], indirect=True)
@pytest.mark.parametrize("labels", ["soft", "class map"])
def test_torch_execution_modes(runner, labels):
    import torch

    def use_channels_last(function):
        return lambda x, y: function(x.contiguous(memory_format=torch.channels_last), y)

    def use_compile(function):
        torch.compiler.reset()
        return torch.compile(
            function, fullgraph=True, dynamic=labels == "soft", backend="aot_eager"
        )

    for wrap, backend in (
        (use_channels_last, "fused"),
        (use_compile, "fused"),
        (use_compile, "composed"),
    ):
        check_loss(runner.adapter, "dice_focal_loss", backend, (2, 3, 5, 7), labels, wrap=wrap)
    x, module = (
        torch.rand(2, 2, 3, dtype=torch.float64, requires_grad=True),
        runner.adapter.import_library().DiceBCELoss(),
    )
    assert torch.autograd.gradcheck(module, (x, x.detach().flip(0).requires_grad_()))
    assert torch.autograd.gradgradcheck(
        lambda z: module(z, x.detach().clone()), x.detach().clone().requires_grad_()
    )
    for traced in (
        torch.fx.symbolic_trace(module),
        torch.export.export(module, (x, x + 0)).module(),
    ):
        torch.testing.assert_close(traced(x, x), module(x, x))


@pytest.mark.paddle
@pytest.mark.parametrize("runner", ["paddle"], indirect=True)
@pytest.mark.parametrize("full_graph", [False, True])
def test_paddle_to_static(runner, full_graph):
    import paddle

    def use_to_static(function):
        return paddle.jit.to_static(function, full_graph=full_graph)

    check_loss(runner.adapter, "dice_bce_loss", "auto", (2, 3, 5, 7), "soft", wrap=use_to_static)


def test_a_binary_mask_is_not_a_class_map_of_one_class(runner):
    x = runner.adapter.make_tensor(np.zeros((2, 1, 4, 4)), "float32", DEVICE)
    mask = runner.adapter.make_tensor(np.ones((2, 4, 4)), "int64", DEVICE)
    with pytest.raises(ValueError, match=r"mask.unsqueeze\(1\)"):
        runner.adapter.import_library().dice_loss(x, Indices(mask, dim=1))
