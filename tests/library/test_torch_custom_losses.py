"""`define_loss` on existing Torch functions, and in each of Torch's execution modes."""

import pytest

from library import formulas
from sigmoid_losses import define_loss, ops

torch = pytest.importorskip("torch")
F, assert_close = torch.nn.functional, torch.testing.assert_close


def focal_loss(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
    if not 0 <= alpha <= 1 and alpha != -1:
        raise ValueError(f"invalid alpha: {alpha}")
    assert inputs.shape == targets.shape
    p, targets = torch.sigmoid(inputs), targets.type_as(inputs)
    loss = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    loss = loss * (1 - (p * targets + (1 - p) * (1 - targets))) ** gamma
    if alpha >= 0:
        loss *= alpha * targets + (1 - alpha) * (1 - targets)
    return loss.mean() if reduction == "mean" else loss


def masked_loss(x, y):
    with torch.no_grad():
        factor = torch.pow(1 - x.sigmoid(), 2).clamp(min=0.1)
    positive = y.gt(0.5).float() * F.softplus(-x) * factor
    negative = torch.where(~(y > 0.5) & (x < 3), -F.logsigmoid(-x), torch.zeros_like(x))
    return (
        ((x > 1) + (y > 0.5)) * x.data
        + positive
        + negative
        + torch.max(x, y).tanh()
        + F.relu(1 - x).square()
    )


def probability_loss(x, y, weight=2.0):
    return weight * F.binary_cross_entropy(x.sigmoid(), y, reduction="none").to(torch.float64)


@pytest.fixture
def batch():
    torch.compiler.reset()
    torch.manual_seed(0)
    x = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    return x, torch.rand_like(x)


def assert_same_with_gradients(actual, expected, x):
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (actual, expected)))


@pytest.mark.parametrize("function", [focal_loss, masked_loss, probability_loss])
def test_an_existing_function_needs_only_the_decorator(batch, backend, function):
    with torch.inference_mode():  # the first call traces, and must not detach everything
        (loss := define_loss(function))(*batch, backend=backend)
    assert_same_with_gradients(
        loss(*batch, reduction="none", backend=backend), function(*batch), batch[0]
    )


def test_a_function_keeps_its_own_validation_and_default_reduction(batch):
    loss = define_loss(focal_loss)
    assert_close(loss(*batch), focal_loss(*batch))
    assert_close(loss(*batch, -1, 1.5, "mean"), focal_loss(*batch, -1, 1.5, "mean"))
    with pytest.raises(ValueError, match="invalid alpha: 7"):
        loss(*batch, alpha=7)
    with pytest.raises(TypeError, match="reduction='none'"):
        define_loss(lambda x, y: F.binary_cross_entropy_with_logits(x, y))(*batch)


@pytest.mark.parametrize("backend", ["auto", "fused", "composed"])
def test_two_losses_compile_with_fullgraph(batch, backend):
    first, second = define_loss(focal_loss), formulas.define_formula(formulas.gaussian_focal)

    def compute_loss(x, y):
        return first(x, y, reduction="sum", backend=backend) + second(x, y, backend=backend)

    actual = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")(*batch)
    assert_same_with_gradients(actual, compute_loss(*batch), batch[0])


def test_a_scheduled_scalar_compiles_only_once_more(batch):
    loss = define_loss(lambda x, y, gamma: ops.sigmoid(x) ** gamma)
    compiled = torch.compile(
        lambda x, y, gamma: loss(x, y, gamma), fullgraph=True, backend="aot_eager"
    )
    for step in range(5):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            actual = compiled(*batch, 1.1 + step)
        assert_same_with_gradients(actual, loss(*batch, 1.1 + step), batch[0])


def test_export_fx_func_and_double_backward(batch):
    loss = define_loss(masked_loss)

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return loss(x, y)

    x, expected = batch[0], masked_loss(*batch).mean()
    for strict in (False, True):
        assert_close(torch.export.export(Model(), batch, strict=strict).module()(*batch), expected)
    assert_close(torch.fx.symbolic_trace(Model())(*batch), expected)
    assert_close(torch.func.grad(loss)(*batch), torch.autograd.grad(expected, x)[0])
    assert torch.autograd.gradgradcheck(lambda x: define_loss(focal_loss)(x, batch[1]), x)


@pytest.mark.parametrize("runner", ["torch"], indirect=True)
@pytest.mark.parametrize(
    "formula", [*formulas.PUBLISHED_FORMULAS, *map(formulas.generate_formula, range(8))]
)
def test_the_exported_form_is_accurate_under_torch_s_autograd(runner, formula, monkeypatch):
    library = runner.adapter.import_library()
    monkeypatch.setattr(library.dispatch, "run_eager", library.eager.run_decomposed)
    formulas.check_formula(runner.adapter, formula, "composed", "float64")
