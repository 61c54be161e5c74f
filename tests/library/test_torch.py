"""The losses inside the rest of Torch."""

import pytest

from support import run_python

torch = pytest.importorskip("torch")
losses = pytest.importorskip("sigmoid_losses.torch")

FUNCTIONS = [
    losses.binary_cross_entropy_with_logits,
    losses.multilabel_soft_margin_loss,
    losses.sigmoid_focal_loss,
    losses.bce_focal_loss,
    losses.asymmetric_loss,
    losses.varifocal_loss,
    losses.quality_focal_loss,
]
assert_close = torch.testing.assert_close
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(4, 5, dtype=torch.float64, requires_grad=True), torch.rand(
        4, 5, dtype=torch.float64
    )


def compute_gradient(x, y, **keywords):
    return torch.autograd.grad(losses.bce_focal_loss(x, y, backend="composed", **keywords), x)[0]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_first_and_second_derivatives(function, reduction, batch, backend):
    x, y = batch
    x.data[0, 0] = 0

    def compute_loss(x):
        return function(x, y, reduction=reduction, backend=backend)

    assert torch.autograd.gradcheck(compute_loss, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compute_loss, x)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_labels_and_weights_get_gradients(function, batch, backend):
    x, y = batch
    w, v = (torch.rand(size, dtype=torch.float64, requires_grad=True) for size in ((4, 1), (5,)))
    inputs = (x, y.requires_grad_(), w, v)
    assert torch.autograd.gradcheck(
        lambda x, y, w, v: function(x, y, weight=w, pos_weight=v, backend=backend), inputs
    )


@pytest.mark.parametrize("shape", [(), (5,)])
def test_parameters_get_gradients(batch, backend, shape):
    def compute_loss(*parameters):
        return losses.asymmetric_loss(*batch, *parameters, backend=backend)

    parameters = [torch.full(shape, v, dtype=torch.float64).requires_grad_() for v in (1.2, 2, 0.1)]
    assert torch.autograd.gradcheck(compute_loss, parameters)


def test_it_matches_the_stock_functions_on_ordinary_inputs(batch):
    x, y = batch
    w = torch.rand(5, dtype=torch.float64)
    for name in ("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"):
        assert_close(getattr(losses, name)(x, y, w), getattr(torch.nn.functional, name)(x, y, w))
    assert_close(losses.logsigmoid(x), torch.nn.functional.logsigmoid(x))


def test_accumulation_and_retained_graphs(batch):
    x, y = batch
    loss = losses.bce_focal_loss(x, y, backend="fused") / 4
    for _ in range(3):
        loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, compute_gradient(x, y))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_hook_on_the_logits_runs_once_under_create_graph(batch):
    x, y = batch
    expected = 2 * compute_gradient(x, y)
    x.register_hook(lambda g: 2 * g)
    assert_close(
        torch.autograd.grad(losses.bce_focal_loss(x, y), x, create_graph=True)[0], expected
    )


def test_changing_an_input_before_backward_raises_or_leaves_the_gradient_right(batch):
    x, y = batch
    expected = compute_gradient(x, y)
    reduced = losses.bce_focal_loss(x, y)
    elementwise = losses.binary_cross_entropy_with_logits(x.bfloat16(), y, reduction="none")
    y.zero_()
    assert_close(torch.autograd.grad(reduced, x)[0], expected)
    with pytest.raises(RuntimeError, match="inplace"):
        elementwise.sum().backward()


def test_shrinking_an_input_before_backward_never_reaches_the_kernel(batch):
    x, y = batch
    loss = losses.binary_cross_entropy_with_logits(x.bfloat16(), y, reduction="none")
    y.data = torch.zeros(2, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"labels have shape \(2,\)"):
        loss.sum().backward()


def test_tensors_that_are_not_plain_memory(batch):
    x, y = batch
    expected = losses.bce_focal_loss(x, y)
    assert_close(losses.bce_focal_loss(x, torch._neg_view(-y)), expected)
    assert_close(
        losses.bce_focal_loss(x, y[:1].expand(4, 5)), losses.bce_focal_loss(x, y[:1].repeat(4, 1))
    )
    assert losses.bce_focal_loss(x.to("meta"), y.to("meta")).is_meta
    with pytest.raises(TypeError, match="to_dense"):
        losses.bce_focal_loss(x.to_sparse(), y)
    with pytest.raises(ValueError, match="logits are on cpu and the labels on meta"):
        losses.bce_focal_loss(x, y.to("meta"))
    with pytest.raises(TypeError, match=r"numpy\.ndarray for the labels"):
        losses.bce_focal_loss(x, y.numpy())
    for size in (8, 0):
        freed = y.clone()
        freed.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="freed or resized"):
            losses.bce_focal_loss(x, freed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(dtype):
    torch.manual_seed(0)
    layer, data, y = torch.nn.Linear(8, 4000), torch.randn(256, 8), torch.zeros(256, 4000)
    expected = torch.autograd.grad(losses.bce_focal_loss(layer(data), y), layer.bias)[0]
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(layer.parameters())
    with torch.autocast("cpu", dtype):
        logits = layer(data)
        loss = losses.bce_focal_loss(logits, y, backend="fused")
        assert losses.sigmoid_focal_loss(logits, y.to(dtype)).dtype == torch.float32
        assert losses.logsigmoid(logits).dtype == dtype
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert_close(layer.bias.grad, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_inference_mode_and_checkpointing(batch):
    x, y = batch
    with torch.inference_mode():
        value = losses.binary_cross_entropy_with_logits(x * 1, y, backend="fused")
        assert_close(value, torch.nn.functional.binary_cross_entropy_with_logits(x, y))
    for reentrant in (True, False):
        for reduction in ("sum", "none"):
            x.grad = None
            module = losses.BCEFocalLoss(reduction=reduction, backend="fused")
            torch.utils.checkpoint.checkpoint(
                module, x, y, use_reentrant=reentrant
            ).sum().backward()
            assert_close(x.grad, compute_gradient(x, y, reduction="sum"))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_checkpointing_frees_the_logits_and_their_gradient(backend, reduction):
    hidden, y = torch.randn(64, 8, requires_grad=True), torch.zeros(64, 4096)
    head = torch.randn(8, 4096)

    def compute_loss(hidden):
        return losses.bce_focal_loss(hidden @ head, y, reduction=reduction, backend=backend).sum()

    with torch.profiler.profile(profile_memory=True) as seen:
        options = {"use_reentrant": False, "preserve_rng_state": False}
        total = sum(checkpoint(compute_loss, hidden, **options) for _ in range(3))
    assert sum(event.self_cpu_memory_usage for event in seen.events()) < y.nbytes / 100
    plain = sum(compute_loss(hidden) for _ in range(3))
    assert_close(torch.autograd.grad(total, hidden), torch.autograd.grad(plain, hidden))


@pytest.mark.parametrize("rows", [4, 4000])
def test_a_dispatch_mode_around_the_first_forward_pass_alone(rows):
    x, y = torch.randn(rows, 5, requires_grad=True), torch.rand(rows, 5)
    with FlopCounterMode(display=False):
        loss = checkpoint(losses.binary_cross_entropy_with_logits, x, y, use_reentrant=False)
    assert_close(torch.autograd.grad(loss, x)[0], (x.sigmoid() - y) / x.numel())


def test_a_tensor_subclass_gets_the_kernel_and_is_kept(batch):
    class Subclass(torch.Tensor):
        pass

    x, y = batch
    value = losses.bce_focal_loss(x.as_subclass(Subclass), y, backend="fused")
    assert type(value) is Subclass
    assert_close(torch.autograd.grad(value, x)[0].as_subclass(torch.Tensor), compute_gradient(x, y))


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
def test_a_dense_permutation_is_kept_without_a_copy(order, monkeypatch):
    shape = (2, 3, 4, 5)
    x, y = (torch.empty_permuted(shape, order).uniform_() for _ in "xy")
    w, upstream = torch.rand(3, 1, 1), torch.rand_like(x)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        x.requires_grad_(), y, w, reduction="none"
    )
    monkeypatch.delattr(losses.adapter, "copy_contiguous")
    value = losses.binary_cross_entropy_with_logits(x, y, w, reduction="none", backend="fused")
    (actual,), (expected_gradient,) = (
        torch.autograd.grad(each, x, upstream) for each in (value, expected)
    )
    assert_close((value, actual), (expected, expected_gradient))
    assert value.stride() == actual.stride() == x.stride()


@pytest.mark.parametrize("shape", [(3, 100_003), (100_003, 3), (300_007,)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_composed_path_in_chunks(shape, reduction):
    torch.manual_seed(0)
    x, y = torch.randn(shape, requires_grad=True), torch.randint(-1, 2, shape)
    for function in (losses.multilabel_soft_margin_loss, losses.sigmoid_focal_loss):
        keywords = {"reduction": reduction, "ignore_index": -1, "weight": torch.rand(shape[-1])}
        values = [function(x, y, backend=b, **keywords) for b in ("composed", "fused")]
        upstream = torch.rand_like(values[0])
        assert_close(*values)
        assert_close(
            *(torch.autograd.grad(each, x, upstream) for each in values), rtol=1e-5, atol=0
        )


def test_a_new_shape_or_value_makes_no_new_plan():
    def call_loss(rows, alpha):
        x = torch.randn(rows, 7 + rows)
        losses.sigmoid_focal_loss(
            x, x > 0, alpha, 1 + alpha, weight=2 + alpha, pos_weight=x[0].abs()
        )

    call_loss(2, 0.1)
    plans = dict(losses.eager.plan_cache.plans)
    for rows in range(1, 20):
        call_loss(rows, rows / 21)
    assert losses.eager.plan_cache.plans == plans


def test_torch_func(batch):
    x, y = batch
    expected = compute_gradient(x, y)
    assert_close(torch.func.grad(losses.bce_focal_loss)(x, y), expected)
    assert_close(torch.func.vmap(torch.func.grad(losses.bce_focal_loss))(x, y), 4 * expected)
    assert_close(
        torch.func.jvp(lambda x: losses.bce_focal_loss(x, y), (x,), (y,))[1], (expected * y).sum()
    )
    with torch.autograd.forward_ad.dual_level():
        dual = losses.bce_focal_loss(torch.autograd.forward_ad.make_dual(x, y), y)
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (expected * y).sum())


def test_more_than_2_to_the_31_elements():
    if pytest.importorskip("psutil").virtual_memory().available < 13e9:
        pytest.skip("needs 13 GB of memory")
    printed = run_python("""
        import torch
        from sigmoid_losses.torch import binary_cross_entropy_with_logits as bce
        x = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, requires_grad=True)
        y, w = torch.zeros(x.shape, dtype=torch.bool), torch.ones(len(x), 1)
        y[-1, -1], w[-1] = True, 4
        loss = bce(x, y, w, reduction="sum", backend="fused")
        loss.backward()
        each = loss.item() / (x.numel() + 3072)
        print(round(each, 6), x.grad[-1, -2:].tolist())
    """)
    assert printed == "0.693147 [2.0, -2.0]"


def test_a_hook_that_shares_saved_tensors_by_address():
    x, z = (torch.randn(200, 100, requires_grad=True) for _ in "xz")
    y, seen = torch.rand(200, 100), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: seen.setdefault((t.data_ptr(), t.shape), t.detach()), lambda t: t
    ):
        total = sum(losses.quality_focal_loss(each, y, 0) for each in (x, z))
    for actual, each in zip(torch.autograd.grad(total, (x, z)), (x, z), strict=True):
        assert_close(actual * y.numel(), each.sigmoid() - y)


@pytest.mark.parametrize(
    "offsets, columns, values, message",
    [
        ([0, 1], [0], [1.0], "2 row offsets"),
        ([0, 1, 2, 3], [0, 1, 2], [1.0], "1 values"),
        ([0, 1, 1, 1], [7], [1.0], "column index of the sparse labels is 7"),
        ([0, 1, 1, 1], [-(2**40)], [1.0], "column index of the sparse labels is -1"),
        ([0, 2**40, 1, 1], [0], [1.0], "row offsets"),
        ([2**40, 1, 1, 1], [0], [1.0], "row offsets"),
        ([0, 0, 0, -(2**40)], [0], [1.0], "row offsets"),
    ],
)
def test_malformed_sparse_labels_are_refused(backend, offsets, columns, values, message):
    y = torch.sparse_csr_tensor(offsets, columns, values, (3, 4), check_invariants=False)
    with pytest.raises(ValueError, match=message):
        losses.bce_focal_loss(torch.zeros(3, 4), y, backend=backend)


@pytest.mark.parametrize("size", [4, 10_000])
def test_the_second_derivative_of_logsigmoid_in_both_tails(size):
    x = torch.tensor([40.0, -40.0], dtype=torch.float64).repeat(size).requires_grad_()
    (first,) = torch.autograd.grad(losses.logsigmoid(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert second[:2].tolist() == pytest.approx([-4.248354255291589e-18] * 2, rel=1e-12, abs=0)


@pytest.mark.parametrize("index_dtype", [torch.uint8, torch.int32, torch.int64])
def test_a_class_map_for_channels_last_logits_needs_no_copy(index_dtype, monkeypatch):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    class_map = torch.randint(3, (2, 4, 5))
    one_hot = torch.nn.functional.one_hot(class_map).movedim(-1, 1)
    expected = compute_gradient(x, one_hot)
    monkeypatch.delattr(losses.adapter, "copy_contiguous")
    loss = losses.bce_focal_loss(
        x, losses.Indices(class_map.to(index_dtype), dim=1), backend="fused"
    )
    (actual,) = torch.autograd.grad(loss, x)
    assert_close(actual, expected)
    assert actual.stride() == x.stride()
