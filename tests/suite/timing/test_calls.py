import statistics

import pytest

from lossbench.errors import InternalError
from lossbench.spec import inputs
from lossbench.timing import calls
from lossbench.worker.runner import get_weight_names
from support import make_case


def bind_stock_call(runner, loss, recorded_calls=None, **axes):
    case = make_case(runner, "stock", loss, **axes)
    case_inputs = inputs.generate_inputs(case, runner.options)
    target = runner.resolve_target(case, get_weight_names(case_inputs))
    function = target.function

    def record_call(**arguments):
        recorded_calls.append(arguments)
        return function(**arguments)

    target = target if recorded_calls is None else target._replace(function=record_call)
    return case, case_inputs, calls.bind_call(runner, case, target, case_inputs)


@pytest.mark.parametrize(
    "axes",
    [
        {"label_form": "csr"},
        {"direction": "weights", "weights": "class"},
        {"upstream": "changing"},
        {"upstream": "scaled", "reduction": "none"},
        {"varies": "shape", "reduction": "none"},
        {"varies": "parameter"},
        {"mode": "static"},
        {"mode": "dtensor"},
    ],
    ids=str,
)
def test_first_step_runs_the_unmodified_case(runner, axes):
    if not make_case(runner, "stock", "focal", **axes).is_supported:
        pytest.skip("the framework has no such mode")
    case, case_inputs, call = bind_stock_call(runner, "focal", **axes)
    grade_results = calls.grade_call(runner, case, case_inputs, call, call.step())
    assert len(grade_results) == 1 + len(case.gradients)
    assert "wrong" not in {grade_result.grade for grade_result in grade_results}
    call.step()


def test_changing_shapes_do_not_repeat_for_a_thousand_calls_and_keep_the_mean_size(runner):
    recorded_calls = []
    *_, call = bind_stock_call(runner, "bce", recorded_calls, varies="shape", shape=(20, 30))
    for _ in range(33 * 33):
        call.step()
    shapes = {tuple(arguments["x"].shape) for arguments in recorded_calls}
    assert len(shapes) == len(recorded_calls)
    assert statistics.mean(rows * classes for rows, classes in shapes) == 600


def test_a_schedule_gives_each_call_a_new_value(runner):
    recorded_calls = []
    *_, call = bind_stock_call(runner, "focal", recorded_calls, varies="parameter")
    for _ in range(5):
        call.step()
    assert len({arguments["parameter"] for arguments in recorded_calls}) == 5


def test_changing_grad_output_scales_the_gradient(runner):
    *_, call = bind_stock_call(runner, "bce", upstream="changing")
    sizes = []
    for _ in range(2):
        call.step()
        sizes.append(abs(call.gradients()["gradient"].values).sum())
    assert sizes[1] == pytest.approx(sizes[0] * calls.GRAD_OUTPUT_FACTORS[1], rel=1e-5)


def test_byte_count_uses_the_size_of_index_labels(runner):
    case, case_inputs, _ = bind_stock_call(runner, "bce", label_form="index", shape=(10, 100))
    assert calls.count_min_bytes(case, case_inputs) == 2 * 4000 + 10 * 8 + 2 * 4


def test_grading_bug_is_an_internal_error(runner, monkeypatch):
    case, case_inputs, call = bind_stock_call(runner, "bce")
    monkeypatch.setattr(calls, "compute_expected_outputs", lambda *_: 1 / 0)
    with pytest.raises(InternalError):
        calls.grade_call(runner, case, case_inputs, call, call.step())
