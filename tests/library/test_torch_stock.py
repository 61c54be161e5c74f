"""Code that works with Torch's own losses works with ours: signatures, classes and its samples."""

import copy
import pickle

import pytest

from support import get_positional_parameters, run_python

torch = pytest.importorskip("torch")
losses = pytest.importorskip("sigmoid_losses.torch")

assert_close, F = torch.testing.assert_close, torch.nn.functional
FUNCTIONS = ["binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"]
CLASSES = ["BCEWithLogitsLoss", "MultiLabelSoftMarginLoss", "LogSigmoid"]
X, Y = torch.linspace(-3, 3, 35).reshape(5, 7), torch.linspace(0, 1, 35).reshape(5, 7)


@pytest.mark.parametrize("name", FUNCTIONS + CLASSES[:2])
def test_the_signatures_are_stock_s(name):
    assert get_positional_parameters(getattr(losses, name)) == get_positional_parameters(
        getattr(F, name, None) or getattr(torch.nn, name)
    )


@pytest.mark.parametrize("name", CLASSES)
def test_a_module_is_a_stock_one_and_owns_no_other_attribute(name):
    ours, stock = getattr(losses, name)(), getattr(torch.nn, name)()
    assert isinstance(ours, type(stock)) and get_positional_parameters(
        ours.forward
    ) == get_positional_parameters(stock.forward)
    assert (vars(ours).keys(), ours._buffers) == (vars(stock).keys(), stock._buffers)
    assert {each for each in set(dir(ours)) - set(dir(stock)) if each[0] != "_"} == set()


def test_a_subclass_may_use_any_name():
    class Smoothed(losses.MultiLabelSoftMarginLoss):
        def __init__(self):
            self.alpha = 2.0
            super().__init__(ignore_index=255)
            self.label_smoothing, self.pos_weight, self.backend = 0.5, 3.0, "nccl"

    module = Smoothed()
    assert_close(module(X, Y), F.multilabel_soft_margin_loss(X, Y))
    assert module.alpha == 2


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("legacy", [(False, None), (None, False), (True, True), (False, False)])
def test_size_average_and_reduce(name, legacy):
    with pytest.warns(UserWarning, match="deprecated"):
        actual = getattr(losses, name)(X, Y, None, *legacy)
    with pytest.warns(UserWarning, match="deprecated"):
        assert_close(actual, getattr(F, name)(X, Y, None, *legacy))


def test_out():
    out = torch.empty(0)
    assert losses.logsigmoid(X, out=out) is out
    assert_close(out, F.logsigmoid(X))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_weight_widens_the_result_only_where_it_does_in_stock(name):
    call = (X.bfloat16(), Y.bfloat16(), torch.ones(7))
    ours, stock = (getattr(each, name)(*call, reduction="none") for each in (losses, F))
    assert ours.dtype == stock.dtype


def test_modules_follow_to_state_dict_and_pickle():
    module = losses.BCEWithLogitsLoss(torch.rand(7), pos_weight=torch.rand(7)).double()
    stock = torch.nn.BCEWithLogitsLoss(torch.ones(7).double(), pos_weight=torch.ones(7).double())
    stock.load_state_dict(module.state_dict())
    assert_close(pickle.loads(pickle.dumps(module))(X.double(), Y), stock(X.double(), Y.double()))
    margin = losses.MultiLabelSoftMarginLoss(pos_weight=torch.ones(7), label_smoothing=0.1).double()
    assert copy.deepcopy(margin)(X, Y).dtype == torch.float64
    assert repr(margin) == "MultiLabelSoftMarginLoss(reduction='mean', label_smoothing=0.1)"
    with pytest.raises(ValueError, match="reduction is 'avg'"):
        losses.BCEFocalLoss(reduction="avg")


def test_torch_s_own_opinfo_and_moduleinfo_samples():
    """In a process of its own, because importing them changes Torch's global flags."""
    pytest.importorskip("expecttest")
    printed = run_python(f"""
        import torch, sigmoid_losses.torch as losses
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

        def compare(ours, stock, x, *rest, **keywords):
            # Some samples draw labels from −9 to 9, which we refuse.
            rest = [rest[0].detach().clamp(0, 1), *rest[1:]] if rest else []
            actual, expected = ours(x, *rest, **keywords), stock(x, *rest, **keywords)
            torch.testing.assert_close(actual, expected, equal_nan=True)
            if x.requires_grad:
                gradients = [torch.autograd.grad(each.sum(), x) for each in (actual, expected)]
                torch.testing.assert_close(*gradients)

        for dtype in (torch.float32, torch.float64):
            for info in op_db:
                name = info.name.removeprefix("nn.functional.")
                if name in {[*FUNCTIONS, "logsigmoid"]}:
                    for sample in info.sample_inputs("cpu", dtype, requires_grad=True):
                        arguments = (sample.input, *sample.args)
                        compare(getattr(losses, name), info.op, *arguments, **sample.kwargs)
                        print(name)
            for info in module_db:
                if (name := info.module_cls.__name__) in {CLASSES}:
                    for sample in info.module_inputs_func(info, "cpu", dtype, True, False):
                        built = sample.constructor_input
                        classes = (getattr(losses, name), info.module_cls)
                        modules = [each(*built.args, **built.kwargs) for each in classes]
                        compare(*modules, *sample.forward_input.args)
                        print(name)
    """)
    assert set(printed.split()) == {*FUNCTIONS, "logsigmoid", *CLASSES}


@pytest.mark.parametrize("rows", [2, 30_000])
def test_channels_last_logits_with_plain_labels_give_a_result_that_can_be_viewed(backend, rows):
    x = torch.randn(rows, 3, 2, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = torch.rand(x.shape)
    actual = losses.binary_cross_entropy_with_logits(x, y, reduction="none", backend=backend)
    expected = F.binary_cross_entropy_with_logits(x, y, reduction="none")
    assert_close(actual.view(rows, -1), expected.view(rows, -1))
    assert_close(*(torch.autograd.grad(each, x, y) for each in (actual, expected)))


def test_selective_checkpointing_that_saves_every_operation():
    from torch.utils import checkpoint

    def make_contexts():
        save = checkpoint.CheckpointPolicy.MUST_SAVE
        return checkpoint.create_selective_checkpoint_contexts(lambda *_, **__: save)

    def compute_loss(x):
        return losses.binary_cross_entropy_with_logits(2 * x, Y)

    x = X.clone().requires_grad_()
    checkpoint.checkpoint(compute_loss, x, use_reentrant=False, context_fn=make_contexts).backward()
    assert_close(x.grad, 2 * ((2 * X).sigmoid() - Y) / 35)


def test_a_parameter_as_a_weight_is_a_buffer_as_in_stock():
    weight = torch.nn.Parameter(torch.ones(7))
    assert list(losses.BCEWithLogitsLoss(pos_weight=weight).parameters()) == []
    assert len(list(losses.BCEFocalLoss(pos_weight=weight).parameters())) == 1
