"""How the loss modules store their arguments, and the modules that earlier releases pickled."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from lossbench.spec.catalog import LOSSES

X, Y = [[1, -2, 3], [0, -1, 2]], [[0, 1, 0.3], [1, 0.7, 0]]
MODULES = [loss.module for name, loss in LOSSES.items() if name != "log-sigmoid"]
COMMON_ARGUMENTS = {
    "weight": 2.0,
    "pos_weight": 3.0,
    "ignore_index": 1,
    "label_smoothing": 0.5,
    "reduction": "sum",
}


@pytest.fixture
def library(runner):
    return runner.adapter.import_library()


@pytest.fixture
def make_tensor(runner):
    return lambda values: runner.adapter.make_tensor(np.array(values, "float64"), "float32", "cpu")


@pytest.fixture
def evaluate(make_tensor):
    return lambda module: module(make_tensor(X), make_tensor(Y)).sum().item()


@pytest.mark.parametrize("name", MODULES)
def test_assigning_a_constructor_argument_takes_effect(library, evaluate, name):
    for argument, value in COMMON_ARGUMENTS.items():
        module = getattr(library, name)()
        setattr(module, argument, value)
        assert evaluate(module) == evaluate(getattr(library, name)(**{argument: value}))
    module.backend = "fast"
    with pytest.raises(ValueError, match="backend is 'fast'"):
        evaluate(module)


@pytest.mark.parametrize(
    "name, argument",
    [
        ("MultiLabelSoftMarginLoss", "pos_weight"),
        ("BCEWithLogitsLoss", "weight"),
        ("SigmoidFocalLoss", "alpha"),
    ],
)
def test_scalars_and_tensors_replace_each_other(library, make_tensor, evaluate, name, argument):
    module = getattr(library, name)(**{argument: make_tensor([0.1, 0.2, 0.3])})
    for value in (0.25, make_tensor([0.9, 0.5, 0.1]), None, make_tensor([0.4])):
        setattr(module, argument, value)
        expected = evaluate(getattr(library, name)(**{argument: value}))
        assert evaluate(module) == evaluate(copy.deepcopy(module)) == expected


def test_a_subclass_owns_only_the_names_that_it_did_not_pass(library, evaluate):
    class Subclass(library.BCEWithLogitsLoss):
        def __init__(self):
            super().__init__(label_smoothing=0.0)
            self.ignore_index = 1

    module = Subclass()
    module.label_smoothing = 0.5
    assert evaluate(module) == evaluate(library.BCEWithLogitsLoss(label_smoothing=0.5))


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_modules_that_a_release_pickled(runner, make_tensor, evaluate, release):
    """Commits 575affb and da5455e stored each module, its result on X and Y, and its state."""
    path = Path(__file__).with_name("pickles") / f"{runner.adapter.NAME}-{release}.pickle"
    stored = pickle.loads(path.read_bytes())
    for module, expected, state_dict in stored["modules"]:
        assert evaluate(module) == pytest.approx(expected, rel=1e-6)
        assert evaluate(pickle.loads(pickle.dumps(module))) == evaluate(module)
        assert module.state_dict().keys() == state_dict.keys()
    activation, expected = stored["activation"]
    assert activation(make_tensor(X)).sum().item() == pytest.approx(expected, rel=1e-6)
    assert repr(activation) == "LogSigmoid(backend='composed')"
