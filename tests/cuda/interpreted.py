"""The CUDA path on CPU memory; `test_interpreter.py` runs this with TRITON_INTERPRET=1."""

import warnings

import numpy as np
import pytest
from fake_driver import FakeDriver

from kernel_cases import CASES, format_case_id
from library import formulas, test_linear_head, test_segmentation
from sigmoid_losses import KernelUnavailableError, errors
from sigmoid_losses.backends.cuda import driver, interpreter, program
from sigmoid_losses.runtime import executor, linear_head, self_check
from support import assert_in_bounds, make_case, make_inputs


@pytest.fixture(autouse=True)
def fake(runner, monkeypatch, request):
    library, fake = runner.adapter.import_library(), FakeDriver()
    fake.install_patches(monkeypatch.setattr, library.adapter)
    (library.eager if runner.adapter.NAME == "torch" else library.dispatch).plan_cache.clear()
    monkeypatch.setattr(errors, "_reported_reasons", set())
    if "checked" not in request.fixturenames:
        monkeypatch.setattr(executor, "verify_kernel", lambda *_: None)  # it is slow here
    yield fake
    assert len(fake.contexts) == 1


@pytest.fixture
def checked():
    """Leaves the check on first use on."""


@pytest.fixture
def step(runner):
    """The value and the gradient of a loss of zeros."""
    adapter = runner.adapter

    def run_step(rows=4, upstream=1.0, **keywords):
        x, y = (
            adapter.make_tensor(np.zeros((rows, 152)), "float32", "cpu", t) for t in (True, False)
        )
        weight = adapter.make_tensor(np.ones(152), "float32", "cpu")
        value = adapter.import_library().binary_cross_entropy_with_logits(x, y, weight, **keywords)
        (gradient,) = adapter.compute_gradients(
            value, [x], adapter.make_tensor(np.array(upstream), "float32", "cpu")
        )
        assert value.item() == pytest.approx(np.log(2))
        np.testing.assert_allclose(gradient.numpy(), upstream / 2 / (rows * 152), rtol=1e-6)

    return run_step


def assert_launched_in_bounds(runner, fake, case, made=None):
    # The interpreter truncates to bfloat16, where a GPU rounds.
    assert_in_bounds(runner, case, made, half_bound=1.5)
    assert fake.launches


@pytest.mark.parametrize("axes", CASES, ids=format_case_id)
def test_every_kernel_is_inside_the_bounds(runner, fake, axes):
    assert_launched_in_bounds(runner, fake, make_case(runner, "fused", **axes))


def test_ignored_labels_and_weights_of_one_number(runner, fake):
    case = make_case(runner, "fused", "focal", shape=(2, 3), reduction="none")
    made = make_inputs(case, [1, np.nan, np.inf], [0.5, -100, -100], weight=2.0, pos_weight=[3.0])
    assert_launched_in_bounds(runner, fake, case, made)


def test_a_bad_label_or_index_gives_nan(runner):
    adapter, library = runner.adapter, runner.adapter.import_library()
    x = adapter.make_tensor(np.zeros((2, 3)), "float32", "cpu")
    dense = adapter.make_tensor(np.array([[0, 1, 0], [0, 255, 0]]), "uint8", "cpu")
    for y in (dense, library.Indices(adapter.make_tensor(np.array([1, 4]), "int64", "cpu"))):
        values = library.multilabel_soft_margin_loss(x, y, reduction="none", backend="fused")
        assert np.isnan(values.numpy()).tolist() == [False, True]


def test_a_slice_that_is_not_aligned_and_weights_that_are_numbers(runner, fake):
    adapter = runner.adapter
    x, y = (adapter.make_tensor(np.linspace(0, 1, 2050), "float32", "cpu")[1:] for _ in "xy")
    loss = adapter.import_library().bce_focal_loss
    values = [loss(x, y, weight=0.5, pos_weight=3, backend=b).item() for b in ("fused", "composed")]
    assert values[0] == pytest.approx(values[1], rel=1e-6)
    assert [kernel.aligned_paths for kernel in fake.launches] == [()]


def test_the_64_bit_broadcast(runner, fake, monkeypatch):
    monkeypatch.setattr("sigmoid_losses.backends.cuda.tiles.INT32_INDEX_LIMIT", 0)
    assert_launched_in_bounds(
        runner, fake, make_case(runner, "fused", "bce", weights="row", label_form="index")
    )


def test_a_new_batch_size_compiles_nothing_and_a_small_one_is_one_launch(step, fake):
    step(32)
    assert [kernel.function for kernel in fake.launches] == [program.compute_loss] * 2
    compiled, pushes = len(fake.kernels), fake.pushes
    for rows in (1, 33, 130):
        step(rows)
    assert (len(fake.kernels), fake.pushes) == (compiled, pushes)
    assert fake.launches[-2].function is program.reduce_partials


def test_another_context_is_left_as_it_was(step, fake):
    fake.contexts[0] = 77
    step()
    assert fake.contexts == [77]


def test_a_steady_upstream_gradient_is_predicted_and_a_changing_one_waited_for(step, fake):
    has_gradient = []
    for upstream in (1, 64, 64, 64, 0.3, 0.2, 0.1):
        step(upstream=upstream)
        has_gradient.append(fake.launches[-2].constants.has_gradient)
    assert has_gradient == [True, True, False, True, True, False, False]


def assert_falls_back(step, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step()
        step(5)
    assert [reason in str(warning.message) for warning in caught] == [True]
    with pytest.raises(KernelUnavailableError, match=reason):
        step(backend="fused")


def test_it_falls_back_for_a_gpu_that_is_too_old(step, fake):
    fake.capability = (5, 2)
    assert_falls_back(step, "compute capability 5.2")


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuLaunchKernel"])
def test_it_falls_back_for_a_failing_driver(step, fake, monkeypatch, call):
    monkeypatch.setattr(fake, call, lambda *_: 222, raising=False)
    assert_falls_back(step, "CUDA error 222")


def test_it_falls_back_for_a_cache_that_cannot_be_written(step, monkeypatch):
    def compile_kernel(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(driver, "compile_kernel", compile_kernel)
    assert_falls_back(step, "PermissionError")


def test_it_falls_back_if_the_kernel_requires_scratch_memory(step, fake):
    fake.scratch = 128
    assert_falls_back(step, "scratch memory")


def test_it_falls_back_if_the_first_use_is_wrong(step, checked, monkeypatch):
    monkeypatch.setattr(interpreter, "run_instruction", lambda assembly, x: x)
    assert_falls_back(step, "disagrees")


def test_the_first_use_is_checked_once_and_not_during_capture(step, fake, checked):
    launches = []
    for fake.is_capturing in (True, False, False):
        fake.launches.clear()
        step(backend="fused")
        launches.append(len(fake.launches))
    assert launches[0] == launches[2] == 2 < launches[1] and len(fake.kernels) == 3


@pytest.mark.parametrize(
    "axes",
    [
        {"loss": "focal", "label_form": "soft-indices", "dtype": "float64"},
        {"loss": "soft-margin", "label_form": "csr", "reduction": "none", "dtype": "float16"},
        {"loss": "bce", "direction": "weights", "weights": "row", "label_dtype": "bool"},
        {"loss": "log-sigmoid", "shape": (3,)},
        {"loss": "quality-focal", "gamma": 0.25},
    ],
    ids=format_case_id,
)
def test_the_check_passes_a_right_kernel(runner, fake, axes, checked, monkeypatch):
    monkeypatch.setattr(self_check, "MAX_ELEMENTS", 500)
    assert_launched_in_bounds(runner, fake, make_case(runner, "fused", **axes))


@pytest.mark.parametrize("offset", [0, 1])
def test_the_check_runs_the_code_that_is_launched(runner, fake, checked, offset):
    x = runner.adapter.make_tensor(np.linspace(0, 1, 100), "float32", "cpu")[offset:]
    formulas.define_formula(formulas.poly1_focal)(x, x, backend="fused")
    check, launch = fake.launches
    assert check is launch and bool(launch.aligned_paths) == (offset == 0)


def test_a_scalar_that_overflows_float32_is_infinite(runner):
    x = runner.adapter.make_tensor(np.ones(3), "float32", "cpu")
    loss = runner.adapter.import_library().binary_cross_entropy_with_logits
    assert loss(x, x, weight=1e39, reduction="none", backend="fused")[0].item() == np.inf


@pytest.mark.parametrize("seed", range(6))
def test_every_kernel_of_a_random_formula(runner, fake, seed):
    formulas.check_formula(runner.adapter, formulas.generate_formula(seed), "fused", "float32")
    assert fake.launches


@pytest.mark.parametrize("name", formulas.FUNCTIONS)
def test_every_kernel_function_on_its_whole_domain(runner, name):
    formulas.check_function(runner.adapter, name, "fused", "float32")


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 2, 2100), (2, 2, 8, 8), (1, 2, 17_000)])
@pytest.mark.parametrize("labels", ["soft", "class map"])
def test_every_kernel_with_several_sums(runner, fake, shape, labels):
    test_segmentation.check_loss(runner.adapter, "dice_focal_loss", "fused", shape, labels)
    assert any(kernel.constants.sum_count == 5 for kernel in fake.launches)


@pytest.mark.parametrize("labels", ["dense", "indices", "csr"])
def test_every_kernel_of_a_tiled_head(runner, fake, checked, labels, monkeypatch):
    monkeypatch.setattr(linear_head, "CPU_TILE_ELEMENTS", 2**12)
    test_linear_head.check_head(runner.adapter, "fused", labels, shape=(70, 100))
    assert len(fake.launches) > 2
