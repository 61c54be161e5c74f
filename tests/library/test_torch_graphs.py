"""The losses under torch.compile, export and torch.fx."""

import shutil
from pathlib import Path

import pytest

from lossbench.spec.catalog import LOSSES
from support import assert_in_bounds, make_case, run_python

torch = pytest.importorskip("torch")
losses = pytest.importorskip("sigmoid_losses.torch")

assert_close = torch.testing.assert_close
stock = torch.nn.functional.binary_cross_entropy_with_logits


@pytest.fixture
def batch():
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.randn(6, 5, requires_grad=True), torch.rand(6, 5)


def assert_same_with_gradients(actual, expected, *inputs):
    upstream = torch.rand_like(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (actual, expected)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bce = losses.BCEWithLogitsLoss(pos_weight=torch.arange(5.0), label_smoothing=0.1)
        self.margin = losses.MultiLabelSoftMarginLoss(2.0, reduction="sum")
        self.focal = losses.BCEFocalLoss(torch.linspace(0, 1, 5), 1.5, ignore_index=255)
        self.activation = losses.LogSigmoid()

    def forward(self, x, y):
        functions = losses.sigmoid_focal_loss(x, y, reduction="mean") + losses.logsigmoid(x).sum()
        functions = functions + losses.binary_cross_entropy_with_logits(x, y, reduction="sum")
        return functions + self.bce(x, y) + self.margin(x, y) + self.focal(self.activation(x), y)


def test_new_shapes_and_numbers_keep_the_kernel_and_compile_no_more(batch):
    def run_step(x, y, alpha, gamma):
        labels = losses.Indices(y.argmax(-1))
        keywords = {"weight": 1 + alpha, "pos_weight": y[0].clone(), "backend": "fused"}
        return 2 * losses.sigmoid_focal_loss(x, labels, alpha, gamma, "mean", **keywords)

    compiled = torch.compile(run_step, fullgraph=True, backend="aot_eager")
    for i in range(6):
        x, y = torch.randn(3 + i, 20 + i, requires_grad=True), torch.rand(3 + i, 20 + i)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            actual = compiled(x, y, 0.1 * i, 0.5 + 0.25 * i)
        assert_same_with_gradients(actual, run_step(x, y, 0.1 * i, 0.5 + 0.25 * i), x)


@pytest.mark.parametrize("backend", ["auto", "composed"])
def test_a_model_compiles_whole_with_dynamic_shapes(batch, backend):
    model = Model() if backend == "auto" else losses.AsymmetricLoss(backend=backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_with_gradients(compiled(*batch), model(*batch), batch[0])
    x, y = (each.detach().repeat(3, 1) for each in batch)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x.requires_grad_(), y), model(x, y))
    model.clip = 0.2
    assert_close(compiled(x, y), model(x, y))


@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_inductor_keeps_the_edges_the_layout_and_a_retained_graph(batch, backend):
    x = torch.tensor([[-torch.inf, 17], [0, 3e38]]).T.requires_grad_()
    y, w = torch.tensor([[0.0, 0], [1, 0]]), torch.ones(2, requires_grad=True)

    def compute_loss(x, w):
        return losses.sigmoid_focal_loss(
            x, y, gamma=0.5, reduction="mean", weight=w, backend=backend
        )

    actual, expected = torch.compile(compute_loss, fullgraph=True)(x, w), compute_loss(x, w)
    assert_close(actual, expected)
    for upstream in torch.tensor([1.0, 0.5, 1.0]):
        both = (torch.autograd.grad(each, (x, w), upstream, True) for each in (actual, expected))
        assert_close(*both, rtol=1e-5, atol=0)


def test_a_bad_label_in_a_graph_gives_nan(batch):
    x, y = batch
    y[0, 0] = 255
    value = torch.compile(losses.bce_focal_loss, backend="aot_eager")(x, y)
    gradient = torch.autograd.grad(value, x)[0].flatten()
    assert value.isnan() and gradient[0].isnan() and gradient[1:].isfinite().all()


def test_torch_func_inside_compile(batch):
    each = torch.func.vmap(torch.func.grad(losses.bce_focal_loss))
    assert_close(torch.compile(each, fullgraph=True, backend="aot_eager")(*batch), each(*batch))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("name, encoding", [("bce", "dense"), ("soft_margin", "indices")])
def test_opcheck(batch, reduction, name, encoding, monkeypatch):
    monkeypatch.setattr(losses.custom_ops, "INLINE_MAX_ELEMENTS", 0)
    x, y = batch
    tensors = [x, y if encoding == "dense" else y.argmax(-1), torch.rand(5, requires_grad=True)]
    scalars = [0.0, 0.0, 0.0, 2.0, -100.0, 0.0] + [0.0, 0.0] * (encoding != "dense")
    call = ([0, 1, 2], scalars, name, reduction, "fused", encoding, -1, False)
    operators = torch.ops.sigmoid_losses
    padded = tensors + [None] * (len(scalars) - 3)
    torch.library.opcheck(
        operators.loss, (padded, scalars, name, reduction, "auto", encoding, -1, None, None, "")
    )
    tensors = [each.detach() for each in tensors]
    torch.library.opcheck(operators.forward, (tensors, *call, True))
    value, state = operators.forward(tensors, *call, True)
    torch.library.opcheck(operators.backward, (tensors, *call, state, torch.rand_like(value), 0))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torch_s_operations(batch, strict):
    (x, y), model, rows = batch, Model(), {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (x, y), dynamic_shapes=(rows, rows), strict=strict)
    assert not [node for node in exported.graph.nodes if "sigmoid_losses" in str(node.target)]
    assert_close(exported.module()(x[:3], y[:3]), model(x[:3], y[:3]))


@pytest.mark.parametrize("how", ["export", "compile"])
def test_a_mean_over_masked_elements(batch, how):
    class Masked(torch.nn.Module):
        def forward(self, x, y, keep):
            return losses.binary_cross_entropy_with_logits(x[keep], y[keep])

    x, y = batch
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        if how == "export":
            model = torch.export.export(Masked(), (x, y, x > 0)).module()
        else:
            model = torch.compile(Masked(), fullgraph=True, backend="aot_eager")
        for keep in (x > 0, x < 1):
            assert_same_with_gradients(model(x, y, keep), stock(x[keep], y[keep]), x)
        assert model(x, y, x > 99).isnan()


def test_symbolic_trace(batch):
    assert_same_with_gradients(torch.fx.symbolic_trace(Model())(*batch), Model()(*batch), batch[0])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("runner", ["torch"], indirect=True)
def test_what_is_exported_is_inside_the_bounds_under_autograd(runner, loss, monkeypatch):
    monkeypatch.setattr(losses.dispatch, "run_eager", losses.eager.run_decomposed)
    for dtype, gamma in (("float32", 0.5), ("float32", 2.0), ("float64", 1.7), ("bfloat16", 1.5)):
        for family in ("mixup", "saturated", "sweep", "non-finite", "zeros"):
            axes = {"dtype": dtype, "family": family, "reduction": "none"}
            assert_in_bounds(runner, make_case(runner, "composed", loss, gamma=gamma, **axes))
    if LOSSES[loss].has_labels:
        assert_in_bounds(
            runner, make_case(runner, "composed", loss, label_form="indices", ignored="255")
        )


def test_separately_masked_inputs(batch):
    def compute_loss(x, y):
        return losses.binary_cross_entropy_with_logits(x[y > 0.5], y[y > 0.5], y[y > 0.5])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
        assert_same_with_gradients(compiled(*batch), compute_loss(*batch), batch[0])


def test_a_subclass_under_error_on_graph_break(batch):
    class Subclass(torch.Tensor):
        pass

    x, y = batch[0].detach().as_subclass(Subclass), batch[1]
    compiled = torch.compile(
        lambda x, y: losses.binary_cross_entropy_with_logits(x, y), backend="aot_eager"
    )
    with torch._dynamo.error_on_graph_break(True):
        assert compiled(x, y).item() == pytest.approx(stock(*batch).item())


@pytest.mark.parametrize("rows", [6, 6000])
def test_compiled_autograd_with_fullgraph_after_an_eager_forward_pass(rows):
    torch.compiler.reset()
    x, y = torch.randn(rows, 5, requires_grad=True), torch.rand(rows, 5)
    loss = 3 * losses.binary_cross_entropy_with_logits(x, y) + losses.logsigmoid(x).sum()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        loss.backward()
    assert_close(x.grad, 3 * (x.sigmoid() - y) / x.numel() + (-x).sigmoid())


def test_the_compiler_s_disk_cache_misses_after_a_formula_changes(tmp_path):
    """An edit of a copy of the library stands for an upgrade."""
    source, ignore = Path(losses.__file__).parents[1], shutil.ignore_patterns("*.pyc")
    builtin = (
        shutil.copytree(source, tmp_path / "sigmoid_losses", ignore=ignore)
        / "definitions/builtin.py"
    )
    code = """
        import torch, sigmoid_losses.torch as losses
        from sigmoid_losses import define_loss
        custom = define_loss(lambda x, y: FACTOR * (x + 1))
        x = torch.zeros(3, requires_grad=True)
        for loss in (losses.binary_cross_entropy_with_logits, custom):
            print(torch.compile(lambda x: loss(x, x.detach()))(x).item())
    """
    before = run_python(code.replace("FACTOR", "1"), cwd=tmp_path).split()
    builtin.write_text(
        builtin.read_text().replace("return call_function(", "return 2 * call_function(")
    )
    after = run_python(code.replace("FACTOR", "2"), cwd=tmp_path).split()
    assert [float(a) / float(b) for a, b in zip(after, before, strict=True)] == pytest.approx(
        [2, 2]
    )


def test_dynamo_stays_out_of_an_eager_call():
    """It gives up on sparse labels, and a compiled step may go back through an eager loss."""
    x, y = torch.randn(200, 100, requires_grad=True), (torch.rand(200, 100) < 0.1).float()
    compiled = torch.compile(lambda x, y: losses.bce_focal_loss(x * 1, y), backend="aot_eager")
    assert_same_with_gradients(compiled(x, y.to_sparse_csr()), losses.bce_focal_loss(x, y), x)

    def run_step(x):
        (2 * torch.compiler.disable(losses.bce_focal_loss)(x, y)).backward()

    torch.compile(run_step, backend="aot_eager")(x)
    assert_close(x.grad, 2 * torch.autograd.grad(losses.bce_focal_loss(x, y), x)[0])


@pytest.mark.parametrize("fullgraph", [False, True])
def test_inductor_with_a_tensor_subclass(batch, fullgraph):
    class Subclass(torch.Tensor):
        pass

    x, y = torch.randn(200, 100, requires_grad=not fullgraph), torch.rand(200, 100)
    compiled = torch.compile(losses.binary_cross_entropy_with_logits, fullgraph=fullgraph)
    assert_close(compiled(x, y.as_subclass(Subclass)).as_subclass(torch.Tensor), stock(x, y))
