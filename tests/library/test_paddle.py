"""The losses inside the rest of Paddle."""

import inspect
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from lossbench.spec.catalog import LOSSES, REDUCTIONS
from lossbench.spec.options import Options
from lossbench.worker import frameworks
from lossbench.worker.runner import Runner
from support import assert_in_bounds, get_positional_parameters, make_case, make_inputs

paddle = pytest.importorskip("paddle")
losses = pytest.importorskip("sigmoid_losses.paddle")
pytestmark = pytest.mark.paddle


def assert_close(a, b):
    np.testing.assert_allclose(np.array(a), np.array(b), rtol=1e-12)


@pytest.fixture
def runner():
    return Runner(frameworks.load_adapter("paddle"), Options())


@pytest.fixture
def batch():
    paddle.seed(0)
    x = paddle.randn([4, 5], "float64")
    x.stop_gradient = False
    return x, paddle.rand([4, 5], "float64")


def compute_gradient(x, y, **keywords):
    return paddle.grad(losses.bce_focal_loss(x, y, backend="composed", **keywords), x)[0]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_static_graphs_with_an_open_batch_size(runner, loss, reduction):
    axes = {
        "dtype": "float64",
        "reduction": reduction,
        "gamma": 1.7,
        "alpha": 0.3,
        "mode": "static",
    }
    assert_in_bounds(
        runner, make_case(runner, "composed", loss, family="mixup", weights="class", **axes)
    )
    assert_in_bounds(runner, make_case(runner, "composed", loss, family="sweep", **axes))


def test_float16_tails_survive_the_cast_in_a_static_graph(runner):
    case = make_case(
        runner, "composed", "bce", dtype="float16", reduction="none", mode="static", shape=(2, 2)
    )
    assert_in_bounds(runner, case, make_inputs(case, [54, 5], 1))


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.loss = losses.BCEFocalLoss(gamma=1.7, pos_weight=paddle.arange(5, dtype="float64"))

    def forward(self, x, y):
        return self.loss(x, y) + losses.multilabel_soft_margin_loss(x, y, reduction="sum")


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(batch, full_graph):
    x, y = batch
    expected = Model()(x, y)
    value = paddle.jit.to_static(Model(), full_graph=full_graph)(x, y)
    value.backward()
    assert_close(value, expected)
    assert_close(x.grad, paddle.grad(expected, x)[0])


def test_jit_save_and_load(batch, tmp_path):
    specs = [paddle.static.InputSpec([-1, 5], "float64", name) for name in "xy"]
    paddle.jit.save(Model(), str(tmp_path / "model"), input_spec=specs)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(*batch), Model()(*batch))


def test_the_normalizer(batch, backend):
    x = paddle.to_tensor([[0.97, 0.91, 0.03], [0.55, 0.43, 0.71]])
    y = paddle.to_tensor([[1.0, 0, 0], [0, 1, 0]])
    for normalizer in (2, paddle.to_tensor([2.0]), paddle.to_tensor(2)):
        value = losses.SigmoidFocalLoss(normalizer, backend=backend)(x, y)
        assert value.item() == pytest.approx(0.65782464, rel=1e-6)
    x, y = batch
    plain, quarter = (losses.sigmoid_focal_loss(x, y, n, backend=backend) for n in (None, 3))
    assert_close(paddle.grad(plain, x)[0], 3 * paddle.grad(quarter, x)[0])
    with pytest.raises(ValueError, match="expected one number"):
        losses.sigmoid_focal_loss(x, y, paddle.ones([5]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_with_a_scaled_loss(runner, backend, dtype):
    axes = {"dtype": dtype, "label_dtype": "float32", "upstream": "scaled", "shape": (256, 1000)}
    assert_in_bounds(runner, make_case(runner, backend, "focal", family="detector", **axes))


def test_weights_get_gradients(batch):
    x, y = batch
    w = paddle.rand([5], "float64")
    w.stop_gradient = False
    by_weight = paddle.grad(losses.bce_focal_loss(x, y, reduction="sum", weight=w), w)[0]
    assert_close(by_weight, losses.bce_focal_loss(x, y, reduction="none").sum(0))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_hook_on_the_result_and_changing_it_in_place(batch, reduction):
    x, y = batch
    plain, hooked = (losses.bce_focal_loss(x, y, reduction=reduction) for _ in range(2))
    hooked.register_hook(lambda upstream: 10 * upstream)
    hooked.scale_(3)
    assert_close(paddle.grad(hooked.sum(), x)[0], 30 * paddle.grad(plain.sum(), x)[0])


@pytest.mark.parametrize("gamma", [2.0, 1.5])
def test_double_backward(batch, backend, gamma):
    x, y = batch
    (first,) = paddle.grad(
        losses.bce_focal_loss(x, y, gamma=gamma, backend=backend), x, create_graph=True
    )
    (second,) = paddle.grad(first.sum(), x)
    above, below = (compute_gradient(x + step, y, gamma=gamma) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(
        second.numpy(), ((above - below) / 2e-6).numpy(), rtol=1e-6, atol=1e-10
    )


def test_changing_the_logits_before_backward_raises(batch):
    x, y = batch[0].astype("float32"), batch[1]
    loss = losses.binary_cross_entropy_with_logits(x, y, reduction="none")
    x.scale_(0.5)
    with pytest.raises(Exception, match="changed in place"):
        loss.sum().backward()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_grad_output_is_not_rounded_to_the_logits_dtype(backend, dtype):
    """A loss scale of 2¹⁷ overflows float16."""
    x = paddle.zeros([1024], dtype)
    x.stop_gradient = False
    loss = losses.binary_cross_entropy_with_logits(x, paddle.zeros([1024], "bool"), backend=backend)
    (loss * 2.0**17).backward()
    assert x.grad.astype("float32").tolist() == [64] * 1024


def test_a_strided_view_stays_as_it_was(batch, backend):
    x, y = (tensor.T for tensor in batch)
    assert_close(losses.bce_focal_loss(x, y, backend=backend), losses.bce_focal_loss(*batch))
    assert x.strides == y.strides == [1, 5]


def test_sparse_and_freed_tensors_are_refused(batch):
    x, y = batch
    with pytest.raises(TypeError, match="to_dense"):
        losses.bce_focal_loss(x.to_sparse_coo(2), y)
    y._clear_dataptr()
    with pytest.raises(ValueError, match="freed or resized"):
        losses.bce_focal_loss(x, y)


def test_a_layer_s_weights_follow_it_and_its_checkpoints_are_the_stock_layer_s():
    ours, stock = (m.BCEWithLogitsLoss(paddle.ones([5])) for m in (losses, paddle.nn))
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert ours.to(dtype="float64").weight.dtype == paddle.float64


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_retained_graph_is_used_again_and_a_freed_one_raises(batch, backend, reduction):
    x, y = batch
    expected = 3 * compute_gradient(x, y, reduction="sum" if reduction == "none" else "mean")
    loss = 3 * losses.bce_focal_loss(x, y, reduction=reduction, backend=backend).sum()
    loss.backward(retain_graph=True)
    assert_close(paddle.grad(loss, x, retain_graph=True)[0], expected)
    loss.backward()
    assert_close(x.grad, 2 * expected)
    for again in (loss.backward, lambda: paddle.grad(loss, x)):
        with pytest.raises(Exception, match="retain_graph"):
            again()


def test_backward_releases_the_inputs(batch):
    class Labels(np.ndarray):
        pass

    array = np.zeros((4, 5)).view(Labels).copy()
    alive = weakref.ref(array)
    labels = paddle.base.core.eager.Tensor(array, paddle.CPUPlace(), False, True)  # not a copy
    loss = losses.bce_focal_loss(batch[0], labels)
    del array, labels
    assert alive() is not None
    loss.backward()
    assert alive() is None


def test_recompute_frees_the_logits_and_their_gradient(backend):
    recompute = pytest.importorskip("paddle.distributed.fleet.utils").recompute
    hidden, y = paddle.randn([64, 8]), paddle.zeros([64, 4096])
    hidden.stop_gradient, head = False, paddle.randn([8, 4096])

    def compute_loss(hidden):
        return losses.bce_focal_loss(hidden @ head, y, backend=backend)

    def get_allocated_bytes():
        return paddle.base.core.host_memory_stat_current_value("Allocated", 0)

    start = get_allocated_bytes()
    plain = compute_loss(hidden)
    before = get_allocated_bytes()
    total = sum(recompute(compute_loss, hidden, use_reentrant=False) for _ in range(3))
    assert get_allocated_bytes() - before < (before - start) / 100
    total.backward()
    np.testing.assert_allclose(hidden.grad, 3 * paddle.grad(plain, hidden)[0], 1e-5, 1e-8)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[1:], lambda t: t[:, ::2]])
def test_recompute_around_the_loss_alone_and_on_views(batch, backend, reentrant, view):
    recompute = pytest.importorskip("paddle.distributed.fleet.utils").recompute
    x, y = batch

    def compute_loss(x):
        return losses.bce_focal_loss(view(x), view(y), backend=backend)

    recompute(compute_loss, x, use_reentrant=reentrant).backward()
    assert_close(x.grad, paddle.grad(compute_loss(x), x)[0])


@pytest.mark.parametrize("full_graph", [False, True])
def test_each_static_model_runs_its_own_loss(full_graph):
    class Head(paddle.nn.Layer):
        def __init__(self, loss, backend):
            super().__init__()
            self.loss, self.backend = loss, backend

        def forward(self, x, y):
            return 2 * self.loss(x + 1, y, reduction="mean", backend=self.backend)

    x, y = paddle.zeros([4, 7]), paddle.zeros([4, 7])
    backend = "auto" if full_graph else "fused"  # the default `to_static` keeps the kernel
    functions = (losses.binary_cross_entropy_with_logits, losses.sigmoid_focal_loss)
    for function, value in zip(functions, (1.3132617, 0.5264012), strict=True):
        model = paddle.jit.to_static(Head(function, backend), full_graph=full_graph)
        assert model(x, y).item() == pytest.approx(2 * value)
        alone = paddle.jit.to_static(function, full_graph=full_graph)
        assert alone(x + 1, y, reduction="mean").item() == pytest.approx(value)


@contextmanager
def enable_amp(level):
    """`auto_cast` does nothing on a CPU, so this sets the tracer as it would on a GPU."""
    tracer = paddle.base.framework._dygraph_tracer()
    lists, levels = tracer._get_amp_op_list(), paddle.base.core.AmpLevel
    update = inspect.getmodule(paddle.amp.auto_cast)._update_list
    tracer._set_amp_op_list(*update(None, None, level, "bfloat16"))
    tracer._amp_level, tracer._amp_dtype = getattr(levels, level), "bfloat16"
    tracer._use_promote = False
    try:
        yield
    finally:
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = levels.O0, "float32", True
        tracer._set_amp_op_list(*lists)


@pytest.mark.parametrize("level, dtype", [("OD", "bfloat16"), ("O2", "float32"), ("O1", "float32")])
def test_amp_does_not_recast_what_the_kernel_reads(backend, level, dtype):
    leaf = paddle.linspace(-2, 2, 48).reshape([2, 6, 4]).astype(dtype)
    leaf.stop_gradient = False
    x, y, w = leaf[:, ::2], paddle.rand([2, 3, 4]), paddle.rand([2, 1, 4])

    def compute_results():
        value = losses.bce_focal_loss(x, y, weight=w, backend=backend)
        return value, paddle.grad(value, x, retain_graph=True)[0]

    expected = compute_results()
    with enable_amp(level):
        actual = compute_results()
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a.numpy(), b.numpy())


def test_a_dense_permutation_is_kept_without_a_copy(monkeypatch):
    leaf, y = (paddle.rand([2, 3, 4], "float64") for _ in "xy")
    leaf.stop_gradient = False
    expected = losses.bce_focal_loss(leaf, y, reduction="none")
    monkeypatch.delattr(losses.adapter, "copy_contiguous")
    x = leaf.transpose([2, 0, 1])
    value = losses.bce_focal_loss(x, y.transpose([2, 0, 1]), reduction="none", backend="fused")
    assert value.strides == x.strides
    assert_close(value.transpose([1, 2, 0]), expected)
    total = losses.bce_focal_loss(x, y.transpose([2, 0, 1]), reduction="sum", backend="fused")
    assert_close(paddle.grad(total, leaf)[0], paddle.grad(expected.sum(), leaf)[0])


@pytest.mark.parametrize(
    "name",
    [
        *("BCEWithLogitsLoss", "MultiLabelSoftMarginLoss", "LogSigmoid"),
        *("binary_cross_entropy_with_logits", "multi_label_soft_margin_loss", "sigmoid_focal_loss"),
    ],
)
def test_the_signatures_and_classes_are_stock_s(name):
    ours = getattr(losses, name)
    stock = getattr(paddle.nn if name[0].isupper() else paddle.nn.functional, name)
    assert get_positional_parameters(ours) == get_positional_parameters(stock)
    if name[0].isupper():
        assert issubclass(ours, stock) and get_positional_parameters(
            ours.forward
        ) == get_positional_parameters(stock.forward)
        assert vars(ours()).keys() == vars(stock()).keys()
        assert {each for each in set(dir(ours)) - set(dir(stock)) if each[0] != "_"} == set()


def test_log_sigmoid_s_other_names(batch):
    assert_close(losses.logsigmoid(input=batch[0]), paddle.nn.functional.log_sigmoid(x=batch[0]))


def test_operands_in_pinned_or_cpu_memory_move_to_the_logits_device():
    """A CPU build has no other place, so these tensors only say where they are."""

    class Place(str):
        def is_cpu_place(self):
            return self == "cpu"

        def is_cuda_pinned_place(self):
            return self == "pinned"

        _equals = str.__eq__

    class Placed(paddle.Tensor):
        place = None

        def to(self, place):
            return place

    def make_tensor_on(place):
        tensor = Placed()
        tensor.place = Place(place)
        return tensor

    logits = make_tensor_on("gpu:1")
    moved = losses.dispatch.move_to_one_device(
        [logits, make_tensor_on("pinned"), make_tensor_on("cpu"), None, 0.25]
    )
    assert moved[0] is logits and moved[1:] == ["gpu:1", "gpu:1", None, 0.25]


def test_keywords_have_torch_s_names_as_aliases(batch):
    x, y = batch
    for function in (losses.binary_cross_entropy_with_logits, losses.multi_label_soft_margin_loss):
        assert_close(function(input=x, target=y), function(x, y))
    with pytest.raises(TypeError, match="both label and target"):
        losses.binary_cross_entropy_with_logits(x, label=y, target=y)


@pytest.mark.parametrize("convert", [lambda y: y.to_sparse_csr(), lambda y: y.to_sparse_coo(2)])
def test_sparse_labels_without_entries(backend, convert):
    for _ in range(20):  # the uninitialized row offsets depend on the heap's contents
        x = paddle.randn([32, 152]) * paddle.randn([32, 1])
        loss = losses.binary_cross_entropy_with_logits(
            x, convert(paddle.zeros_like(x)), backend=backend
        )
        assert loss.item() == pytest.approx(
            paddle.nn.functional.softplus(x).mean().item(), rel=1e-5
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_labels_overwritten_before_backward_have_no_effect(backend, dtype, reduction):
    """The history of grad_outputs decides which pass computes the gradient."""
    for factor in (1, 1, 1, 0.5, 0.5, 0.5, 2, 4):
        x, y = paddle.zeros([1], dtype), paddle.zeros([1])
        x.stop_gradient = False
        loss = losses.binary_cross_entropy_with_logits(x, y, reduction=reduction, backend=backend)
        y.copy_(paddle.ones([1]), True)
        (loss * factor).backward()
        assert x.grad.item() == 0.5 * factor
