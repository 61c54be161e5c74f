"""What only a real GPU can show. `make gpu-check` runs these; TEST_DEVICE=cpu is a dry run."""

import os
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from kernel_cases import CASES, format_case_id
from lossbench.spec.cases import MODES
from support import assert_in_bounds, make_case

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:sigmoid_losses is using")]
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
needs_a_real_gpu = pytest.mark.skipif(not ON_GPU, reason="a CPU has nothing like it")


def skip_or_fail(reason):
    """Once a device has been asked for, a skipped test would pass for a checked one."""
    (pytest.fail if "TEST_DEVICE" in os.environ else pytest.skip)(reason)


@pytest.fixture
def gpu(runner):
    if ON_GPU and "cuda" not in runner.adapter.list_devices():
        skip_or_fail(f"{runner.adapter.NAME} sees no CUDA device")
    return runner


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if ON_GPU and not torch.cuda.is_available():
        skip_or_fail("torch sees no CUDA device")
    return torch


@pytest.fixture
def paddle():
    paddle = pytest.importorskip("paddle")
    if ON_GPU and not paddle.device.cuda.device_count():
        skip_or_fail("paddle sees no CUDA device")
    return paddle


@pytest.mark.parametrize("axes", CASES, ids=format_case_id)
def test_inside_the_bounds(gpu, axes):
    assert_in_bounds(gpu, make_case(gpu, "fused", device=DEVICE, **axes))


@pytest.mark.parametrize("form", [None, "indices", "csr"])
def test_tile_edges(gpu, form):
    """Few and small, for compute-sanitizer."""
    for shape in ((1, 9), (37, 61), (3, 7001)):
        axes = {"shape": shape, "label_form": form, "weights": "class", "upstream": "scaled"}
        assert_in_bounds(gpu, make_case(gpu, "fused", "bce", device=DEVICE, **axes))


@pytest.mark.parametrize(
    "mode", ["module", "autocast", "compile", "subclass", "channels-last", "checkpoint"]
)
def test_each_execution_mode(gpu, mode):
    if (gpu.adapter.NAME, mode, DEVICE) == ("paddle", "autocast", "cpu"):
        pytest.skip("Paddle's auto_cast does nothing on a CPU")
    if gpu.adapter.NAME in MODES[mode]:
        shape = (2, 8, 12, 20) if mode == "channels-last" else (37, 61)
        axes = {"mode": mode, "shape": shape, "dtype": "bfloat16", "upstream": "scaled"}
        assert_in_bounds(gpu, make_case(gpu, "fused", "focal", device=DEVICE, **axes))
    else:
        pytest.skip(f"{gpu.adapter.NAME} has no such mode")


@pytest.mark.parametrize("shape", [(10**6, 3), (8, 500_000), (40_000 if ON_GPU else 400, 1000)])
def test_large_inputs_give_the_same_bits_every_time(gpu, shape):
    case = make_case(gpu, "fused", "focal", device=DEVICE, shape=shape, weights="class")
    first, second = (assert_in_bounds(gpu, case) for _ in range(2))
    assert all(np.array_equal(first[name].values, second[name].values) for name in first)


def make_step(adapter):
    """Return logits, and a function that returns a scaled loss of them and its gradient."""
    rng = np.random.default_rng(0)
    x, y = (adapter.make_tensor(rng.random((256, 1000)), "float32", DEVICE) for _ in "xy")
    upstream = adapter.make_tensor(np.array(3.0), "float32", DEVICE)

    def run_step():
        leaf = adapter.make_leaf(x * 2)
        loss = adapter.import_library().bce_focal_loss(leaf, y, backend="fused")
        return loss.detach(), adapter.compute_gradients(loss, [leaf], upstream)[0]

    return x, run_step


def assert_same(adapter, a, b):
    for first, second in zip(a, b, strict=True):
        np.testing.assert_array_equal(
            adapter.to_output(first).values, adapter.to_output(second).values
        )


@contextmanager
def use_side_stream(framework):
    module = pytest.importorskip(framework)
    if not ON_GPU:
        yield
        return
    cuda = module.cuda if framework == "torch" else module.device
    stream = cuda.Stream()
    cuda.synchronize()
    with (cuda.stream if framework == "torch" else cuda.stream_guard)(stream):
        yield
    stream.synchronize()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("loss", ["sigmoid_focal_loss", "asymmetric_loss", "quality_focal_loss"])
def test_both_passes_write_the_same_gradient(gpu, loss, dtype):
    """The previous grad_outputs decide which of the two kernels writes it."""
    adapter, rng, gradients = gpu.adapter, np.random.default_rng(0), {}
    x = adapter.make_tensor(rng.normal(0, 3, (64, 1001)), dtype, DEVICE, True)
    y = adapter.make_tensor(rng.random((64, 1001)), dtype, DEVICE)
    for factor in (3.3, 3.3, 3.3, 0.7, 1, 3.3, 1, 1, 1, 0.7):
        value = getattr(adapter.import_library(), loss)(x, y, reduction="mean", backend="fused")
        (gradient,) = adapter.compute_gradients(
            value, [x], adapter.make_tensor(np.array(factor), "float32", DEVICE)
        )
        actual = adapter.to_output(gradient).values
        np.testing.assert_array_equal(actual, gradients.setdefault(factor, actual))


def test_a_side_stream(gpu):
    _, step = make_step(gpu.adapter)
    expected = step()
    with use_side_stream(gpu.adapter.NAME):
        actual = [step() for _ in range(20)][-1]
    assert_same(gpu.adapter, actual, expected)


@needs_a_real_gpu
def test_a_step_is_captured_in_a_cuda_graph(gpu):
    x, step = make_step(gpu.adapter)
    step()
    if gpu.adapter.NAME == "torch":
        import torch

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
    else:
        from paddle.device.cuda.graphs import CUDAGraph

        (graph := CUDAGraph()).capture_begin()
        captured = step()
        graph.capture_end()
    x.add_(x)
    graph.replay()
    assert_same(gpu.adapter, captured, step())


def test_torch_never_waits_for_the_device(torch):
    from sigmoid_losses.torch import Indices, sigmoid_focal_loss

    x = torch.randn(256, 80, device=DEVICE, requires_grad=True)
    labels, alpha = Indices(torch.randint(81, (256,), device=DEVICE)), x.detach()[0].sigmoid()

    def run_step():
        loss = sigmoid_focal_loss(x, labels, alpha, reduction="mean", backend="fused")
        return torch.autograd.grad(loss / 7, x)[0]

    expected = [run_step() for _ in range(4)][0]  # noqa: RUF015 (each kernel is loaded and checked)
    with _forbid_synchronization(torch) if ON_GPU else nullcontext():
        actual = run_step()
    assert torch.equal(actual, expected)


@contextmanager
def _forbid_synchronization(torch):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "reduce-overhead"])
def test_torch_trains_under_a_loss_scaler(torch, compiled):
    from sigmoid_losses.torch import bce_focal_loss

    def train_layer(backend):
        torch.manual_seed(0)
        layer, data = torch.nn.Linear(16, 200, device=DEVICE), torch.randn(64, 16, device=DEVICE)
        y = torch.rand(64, 200, device=DEVICE) < 0.1
        optimizer = torch.optim.SGD(layer.parameters(), 10)
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=4)

        def compute_loss(data):
            with torch.autocast(DEVICE, torch.float16):
                return bce_focal_loss(layer(data), y, backend=backend)

        if compiled and backend == "fused":
            compute_loss = torch.compile(compute_loss, mode="reduce-overhead", fullgraph=True)
        for _ in range(10):
            optimizer.zero_grad()
            scaler.scale(compute_loss(data)).backward()
            scaler.step(optimizer)
            scaler.update()
        return layer.weight

    torch.testing.assert_close(train_layer("fused"), train_layer("composed"), rtol=1e-2, atol=1e-3)


@needs_a_real_gpu
def test_torch_runs_on_the_tensor_s_own_device(torch):
    from sigmoid_losses.torch import logsigmoid

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(5000, device="cuda:1")
    torch.testing.assert_close(logsigmoid(x, backend="fused"), torch.nn.functional.logsigmoid(x))
    assert torch.cuda.current_device() == 0


@needs_a_real_gpu
def test_torch_with_mixed_devices(torch):
    from sigmoid_losses.torch import bce_focal_loss

    x = torch.rand(4, 5, device="cuda")
    by_tensor, by_number = (bce_focal_loss(x, x, pos_weight=v) for v in (torch.tensor(3.0), 3))
    torch.testing.assert_close(by_tensor, by_number)
    with pytest.raises(ValueError, match="move them to one device"):
        bce_focal_loss(x, x.cpu())


@needs_a_real_gpu
def test_torch_with_more_than_2_to_the_31_elements(torch):
    from sigmoid_losses.torch import binary_cross_entropy_with_logits as bce

    if torch.cuda.mem_get_info()[0] < 13e9:
        pytest.skip("needs 13 GB of GPU memory")
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y, w = torch.zeros_like(x, dtype=torch.bool), torch.ones(len(x), 1, device="cuda")
    y[-1, -1], w[-1] = True, 4
    bce(x, y, w, reduction="sum", backend="fused").backward()
    assert x.grad[-1, -2:].tolist() == [2, -2]


@pytest.mark.paddle
def test_paddle_takes_a_data_loader_s_labels_and_an_upstream_gradient_from_the_cpu(paddle):
    from sigmoid_losses.paddle import binary_cross_entropy_with_logits as bce

    class Labels(paddle.io.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return np.ones(5, "float32")

    x = paddle.zeros([8, 5])
    x.stop_gradient = False
    (y,) = paddle.io.DataLoader(Labels(), batch_size=8)
    loss = bce(x, y, paddle.ones([5]).cpu(), reduction="sum", backend="fused")
    loss.backward(paddle.full([], 4.0).cpu())
    np.testing.assert_array_equal(x.grad.numpy(), np.full((8, 5), -2))


@pytest.mark.paddle
def test_paddle_under_amp_with_layout_autotuning(paddle):
    from sigmoid_losses.paddle import binary_cross_entropy_with_logits as bce

    layer, data = paddle.nn.Conv2D(8, 8, 3), paddle.randn([2, 8, 10, 12])
    y = paddle.rand([2, 8, 8, 10])
    paddle.incubate.autotune.set_config({"layout": {"enable": True}})
    try:
        with paddle.amp.auto_cast(level="O2", use_promote=False):
            x = layer(data)
            actual = bce(x, y)
        expected = paddle.nn.functional.binary_cross_entropy_with_logits(x.astype("float32"), y)
    finally:
        paddle.incubate.autotune.set_config({"layout": {"enable": False}})
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
