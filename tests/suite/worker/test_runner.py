import pytest

from lossbench.errors import Cause
from lossbench.oracle import grading
from lossbench.spec import inputs
from lossbench.spec.cases import LABEL_FORMS, MODES, Case
from lossbench.spec.implementations import STOCK
from support import make_case

LABELS = [
    *({"label_form": form} for form in LABEL_FORMS),
    {"label_form": "index", "ignored": "-100"},
    {"label_form": "soft-indices", "ignored": "-100", "label_smoothing": 0.1},
    {"ignored": "255", "weights": "class"},
    {"ignored": "nan", "reduction": "sum"},
    {"direction": "weights", "weights": "row"},
]


def compute_grades(runner, case):
    case_inputs = inputs.generate_inputs(case, runner.options)
    expected = grading.compute_expected(case, case_inputs)
    return {
        quantity: grading.grade_output(case, output, expected[quantity]).grade
        for quantity, output in runner.run_case(case, case_inputs).items()
    }


@pytest.mark.parametrize("loss", ["bce", "soft-margin", "focal"])
@pytest.mark.parametrize("axes", LABELS, ids=str)
def test_the_baseline_computes_the_same_loss_from_every_kind_of_label(runner, loss, axes):
    case = make_case(runner, "stock", loss, **axes)
    grades_by_quantity = compute_grades(runner, case)
    assert (
        len(grades_by_quantity) == 1 + len(case.gradients)
        and "wrong" not in grades_by_quantity.values()
    )


@pytest.mark.parametrize("loss", ["asymmetric", "varifocal", "quality-focal"])
@pytest.mark.parametrize("detach_focus", [False, True])
def test_handwritten_losses_agree_with_the_reference(runner, loss, detach_focus):
    axes = {"family": "mixup", "weights": "positive", "reduction": "none", "dtype": "float64"}
    case = make_case(runner, "stock", loss, detach_focus=detach_focus, **axes)
    assert "wrong" not in compute_grades(runner, case).values()


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("autocast", "compile")])
def test_each_execution_mode_runs_where_supported(runner, mode):
    case = make_case(runner, "stock", "bce", mode=mode, shape=(2, 3, 4, 5), upstream="uneven")
    if case.is_supported:
        assert "wrong" not in compute_grades(runner, case).values()
    else:
        assert get_failure(runner, case).cause is Cause.UNSUPPORTED


def test_channels_last_puts_the_second_axis_last_in_memory(runner):
    case = make_case(runner, "stock", "bce", mode="channels-last", shape=(2, 3, 4, 5))
    tensors = runner.make_tensors(case, inputs.generate_inputs(case, runner.options))
    assert [tuple(tensors[name].stride()) for name in "xy"] == [(60, 1, 15, 3)] * 2


def get_failure(runner, case):
    with pytest.raises(Exception) as raised:
        runner.run_case(case, inputs.generate_inputs(case, runner.options))
    return runner.classify_error(case, raised.value)


@pytest.mark.parametrize(
    "runner", [pytest.param("paddle", marks=pytest.mark.paddle)], indirect=True
)
def test_only_kernel_unavailable_error_counts_as_unavailable(runner):
    case = make_case(runner, "fused", "bce", mode="static")
    assert get_failure(runner, case).cause is Cause.UNSUPPORTED
    assert runner.classify_error(case, RuntimeError("any other")).cause is Cause.EXCEPTION


@pytest.mark.parametrize(
    "runner", [pytest.param("paddle", marks=pytest.mark.paddle)], indirect=True
)
@pytest.mark.parametrize("axes", [{"mode": "compile"}, {}], ids=["by default", "fullgraph"])
def test_each_compiled_case_runs_its_own_loss(runner, axes):
    for loss in ("soft-margin", "focal", "bce", "focal"):
        case = make_case(runner, "stock" if axes else "compiled", loss, **axes)
        assert "wrong" not in compute_grades(runner, case).values(), loss


def test_baseline_takes_sparse_labels_under_checkpointing(runner):
    case = Case(
        loss="bce", framework=runner.adapter.NAME, implementation=STOCK, shape=(6, 5),
        label_form="csr",
    )  # fmt: skip
    case_inputs = inputs.generate_inputs(case, runner.options)
    eager, checkpointed = (
        runner.run_case(case.to_case(mode=mode), case_inputs) for mode in (None, "checkpoint")
    )
    assert (checkpointed["gradient"].values == eager["gradient"].values).all()
