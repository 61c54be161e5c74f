"""The fused linear head and SigLIP, in both frameworks and on both back ends."""

import functools
import math

import numpy as np
import pytest

from library import formulas
from library.formulas import DEVICE
from sigmoid_losses import Indices
from sigmoid_losses.runtime import linear_head


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(linear_head, "CPU_TILE_ELEMENTS", 2**12)
    monkeypatch.setattr(linear_head, "DEVICE_TILE_ELEMENTS", 2**12)


def make_operands(adapter, shape, dtype="float32", feature_count=5):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(shape[-1], feature_count))
    arrays = (
        rng.normal(size=(*shape[:-1], feature_count)),
        weight if adapter.NAME == "torch" else weight.T.copy(),
        rng.normal(size=shape[-1]),
    )
    return [adapter.make_tensor(array, dtype, DEVICE, True) for array in arrays]


def make_labels(adapter, encoding, shape, dtype):
    rng = np.random.default_rng(1)
    if encoding == "indices":
        indices = rng.integers(-1, shape[-1] + 1, (*shape[:-1], 3))
        indices.reshape(-1, 3)[:64] = -100  # every element of the first tiles is ignored
        return Indices(adapter.make_tensor(indices, "int64", DEVICE))
    dense = adapter.make_tensor(rng.choice([0, 0, 0, 1, 0.5, -100], shape), dtype, DEVICE)
    if encoding == "dense":
        return dense
    if adapter.NAME == "torch":
        return dense.to_sparse_csr() if len(shape) == 2 else dense.to_sparse()
    return dense.to_sparse_csr() if len(shape) == 2 else dense.to_sparse_coo(len(shape))


def assert_same_with_gradients(adapter, actual, expected, inputs, tolerance, factor=3.0):
    """The tolerance is relative to the largest element, because a matrix product cancels."""
    results = []
    for value in (actual, expected):
        output = adapter.to_output(value)
        grad_output = adapter.make_tensor(
            np.full(output.values.shape, factor), output.dtype, DEVICE
        )
        results.append(
            [output, *map(adapter.to_output, adapter.compute_gradients(value, inputs, grad_output))]
        )
    for a, b in zip(*results, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a.values, b.values, 0, tolerance * abs(b.values).max())


def compute_logits(input, weight, bias):
    is_torch = type(input).__module__.startswith("torch")
    return input @ (weight.T if is_torch else weight) + bias


def check_head(
    adapter,
    backend,
    encoding,
    shape=(150, 200),
    loss="sigmoid_focal_loss",
    dtype="float32",
    **keywords,
):
    library, (input, weight, bias) = adapter.import_library(), make_operands(adapter, shape, dtype)
    loss = getattr(library, loss) if isinstance(loss, str) else loss
    labels, keywords = (
        make_labels(adapter, encoding, shape, dtype),
        {"reduction": "mean"} | keywords,
    )
    actual = library.fused_linear_loss(
        input, weight, labels, linear_bias=bias, loss=loss, backend=backend, **keywords
    )
    expected = loss(compute_logits(input, weight, bias), labels, backend="composed", **keywords)
    assert_same_with_gradients(
        adapter, actual, expected, [input, weight, bias], 1e-13 if dtype == "float64" else 2e-5
    )


@pytest.mark.parametrize("encoding", ["dense", "indices", "csr"])
@pytest.mark.parametrize("shape", [(150, 200), (3, 50, 131), (2, 5000), (5000, 3), (7, 9)])
def test_each_label_encoding_and_shape(runner, backend, encoding, shape):
    check_head(runner.adapter, backend, encoding, shape)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "loss",
    [
        "multilabel_soft_margin_loss",
        "asymmetric_loss",
        formulas.define_formula(formulas.poly1_focal),
    ],
)
def test_each_reduction_and_kind_of_loss(runner, backend, loss, reduction):
    check_head(
        runner.adapter,
        backend,
        "indices",
        loss=loss,
        dtype="float64",
        reduction=reduction,
        label_smoothing=0.1,
    )


@pytest.mark.parametrize("weight_shape", [(131,), (3, 1, 1), (50, 1), (3, 1, 131), (1, 1, 131), ()])
def test_weights_that_broadcast(runner, backend, weight_shape):
    weight = runner.adapter.make_tensor(
        np.array(np.random.default_rng(0).random(weight_shape)), "float32", DEVICE
    )
    check_head(runner.adapter, backend, "dense", (3, 50, 131), weight=weight, pos_weight=2.0)


def test_no_tensor_has_the_size_of_the_logits_and_no_unneeded_gradient_is_computed(
    runner, monkeypatch
):
    adapter, library = runner.adapter, runner.adapter.import_library()
    input, weight, _ = make_operands(adapter, (150, 200))
    labels, tile_sizes, targets = make_labels(adapter, "indices", (150, 200), "float32"), [], []
    compute_linear, accumulate_product = (
        library.matrices.compute_linear,
        library.matrices.accumulate_product,
    )

    def record_tile(*operands):
        tile_sizes.append(math.prod((tile := compute_linear(*operands)).shape))
        return tile

    monkeypatch.setattr(library.matrices, "compute_linear", record_tile)
    monkeypatch.setattr(
        library.matrices,
        "accumulate_product",
        lambda *a: (targets.append(a[0]), accumulate_product(*a)),
    )
    library.fused_linear_loss(input.detach(), weight.detach(), labels)
    assert sum(tile_sizes) == 150 * 200 and max(tile_sizes) <= 2 * 2**12 and not targets
    library.fused_linear_loss(input, weight.detach(), labels)
    assert len(targets) == len(tile_sizes) // 2


@pytest.mark.parametrize("dtype, tolerance", [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_half_precision_gradients_accumulate_in_float32_and_do_not_underflow(
    runner, dtype, tolerance
):
    """Under the mean, each logit's gradient is about 1e-9, far below float16's smallest number."""
    adapter, library, shape = runner.adapter, runner.adapter.import_library(), (3000, 100)
    gradients = []
    for each in (dtype, "float64"):
        input = adapter.make_tensor(np.full((shape[0], 1), 64.0), each, DEVICE)
        weight = adapter.make_tensor(
            np.full((shape[1], 1) if adapter.NAME == "torch" else (1, shape[1]), -0.125),
            each,
            DEVICE,
            True,
        )
        value = library.fused_linear_loss(
            input, weight, adapter.make_tensor(np.zeros(shape), "bool", DEVICE)
        )
        grad_output = adapter.make_tensor(np.ones(()), adapter.to_output(value).dtype, DEVICE)
        gradients.append(
            adapter.to_output(adapter.compute_gradients(value, [weight], grad_output)[0]).values
        )
    np.testing.assert_allclose(*gradients, tolerance)


def test_a_weight_that_needs_a_gradient_gets_it(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    (input, weight, bias), labels = (
        make_operands(adapter, (150, 200)),
        make_labels(adapter, "dense", (150, 200), "float32"),
    )
    pos_weight = adapter.make_tensor(np.ones(200), "float32", DEVICE, True)
    actual = library.fused_linear_loss(
        input, weight, labels, linear_bias=bias, pos_weight=pos_weight
    )
    expected = library.binary_cross_entropy_with_logits(
        compute_logits(input, weight, bias), labels, pos_weight=pos_weight
    )
    assert_same_with_gradients(adapter, actual, expected, [input, pos_weight], 1e-5)


@pytest.mark.parametrize("text_count, offset", [(100, 0), (300, 100), (100, -30)])
def test_siglip_equals_its_definition(runner, backend, text_count, offset):
    adapter, library, rng = (
        runner.adapter,
        runner.adapter.import_library(),
        np.random.default_rng(0),
    )
    arrays = (
        rng.normal(size=(100, 4)),
        rng.normal(size=(text_count, 4)),
        np.array(2.5),
        np.array([-3.0]),
    )
    inputs = images, texts, scale, bias = [
        adapter.make_tensor(each, "float64", DEVICE, True) for each in arrays
    ]
    signs = adapter.make_tensor(2 * np.eye(100, text_count, offset) - 1, "float64", DEVICE)
    expected = -library.logsigmoid(signs * (scale * images @ texts.T + bias)).sum() / 100
    actual = library.SigLIPLoss(diagonal_offset=offset, backend=backend)(*inputs)
    assert_same_with_gradients(adapter, actual, expected, inputs, 1e-12)


def test_the_module_is_a_linear_layer_with_a_loss(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    framework = pytest.importorskip(adapter.NAME)
    input, class_weight = framework.randn([150, 5]), framework.rand([200])
    labels = framework.rand([150, 200])
    head = library.FusedLinearLoss(5, 200, loss=library.sigmoid_focal_loss, weight=class_weight)
    assert head.state_dict().keys() == framework.nn.Linear(5, 200).state_dict().keys()
    head.gamma, head.reduction = 0.5, "sum"
    expected = library.sigmoid_focal_loss(
        head(input), labels, gamma=0.5, weight=class_weight, reduction="sum"
    )
    assert head(input, labels).item() == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(TypeError, match="gama"):
        library.FusedLinearLoss(5, 200, gama=2)


def test_bad_arguments_name_their_cause(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    input, weight, _ = make_operands(adapter, (150, 200))
    labels = make_labels(adapter, "dense", (150, 200), "float32")
    with pytest.raises(TypeError, match="expected an elementwise loss"):
        library.fused_linear_loss(input, weight, labels, loss=library.dice_loss)
    with pytest.raises(ValueError, match=r"\(150, 199\) and the logits \(150, 200\)"):
        library.fused_linear_loss(input, weight, labels[:, 1:])
    with pytest.raises(ValueError, match=r"expected \(N, F\) and \(M, F\)"):
        library.siglip_loss(input, labels, 1.0, 0.0)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="class index is 777; expected 0 to 199"):
            library.fused_linear_loss(
                input, weight, Indices(adapter.make_tensor(np.full(150, 777), "int64", DEVICE))
            )


def test_a_retained_graph_and_double_backward(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    framework = pytest.importorskip(adapter.NAME)
    grad = framework.autograd.grad if adapter.NAME == "torch" else framework.grad
    (input, weight, bias), labels = (
        make_operands(adapter, (150, 200), "float64"),
        make_labels(adapter, "indices", (150, 200), "float64"),
    )
    results = []
    for value in (
        library.fused_linear_loss(input, weight, labels, linear_bias=bias),
        library.binary_cross_entropy_with_logits(compute_logits(input, weight, bias), labels),
    ):
        first, second = (grad(2 * value, [weight], retain_graph=True)[0] for _ in range(2))
        (differentiable,) = grad(value, [input], create_graph=True)
        results.append([first, second, grad((differentiable**2).sum(), [weight])[0]])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(
            adapter.to_output(actual).values, adapter.to_output(expected).values, 1e-9, 1e-18
        )


@pytest.mark.parametrize("runner", ["torch"], indirect=True)
@pytest.mark.parametrize(
    "mode", ["autocast", "compile", "compile with autocast", "checkpoint", "export"]
)
def test_torch_execution_modes(runner, mode):
    import torch
    from torch.utils.checkpoint import checkpoint

    adapter, library = runner.adapter, runner.adapter.import_library()
    torch.compiler.reset()
    loss = functools.partial(formulas.define_formula(formulas.gaussian_focal), label_smoothing=0.1)
    head = library.FusedLinearLoss(5, 200, device=DEVICE, loss=loss)
    input, labels = (
        make_operands(adapter, (150, 200))[0],
        make_labels(adapter, "indices", (150, 200), "float32"),
    )
    model = head
    if "compile" in mode:
        model = torch.compile(
            head, fullgraph=True, backend="inductor" if mode == "compile" else "aot_eager"
        )
    elif mode == "checkpoint":
        model = functools.partial(checkpoint, head, use_reentrant=False)
    elif mode == "export":
        model = torch.export.export(head, (input, labels)).module()
    with torch.autocast(DEVICE, torch.float16, enabled="autocast" in mode):
        actual, expected = model(input, labels), loss(head(input), labels)
    tolerance = 5e-3 if "autocast" in mode else 2e-5
    assert_same_with_gradients(
        adapter, actual, expected, [input, head.weight, head.bias], tolerance, factor=1024.0
    )


@pytest.mark.paddle
@pytest.mark.parametrize("runner", ["paddle"], indirect=True)
@pytest.mark.parametrize("full_graph", [False, True])
def test_paddle_to_static(runner, full_graph):
    import paddle

    adapter, library = runner.adapter, runner.adapter.import_library()
    head, input = (
        library.FusedLinearLoss(5, 200, pos_weight=2.0),
        make_operands(adapter, (150, 200))[0],
    )

    def compute_loss(input, labels):
        return head(input, labels) + library.siglip_loss(input, input, 0.5, -2.0)

    labels = make_labels(adapter, "dense", (150, 200), "float32")
    actual = paddle.jit.to_static(compute_loss, full_graph=full_graph)(input, labels)
    assert_same_with_gradients(adapter, actual, compute_loss(input, labels), [input], 2e-5)
