import pytest

from lossbench.parity.configurations import list_configurations
from lossbench.spec.cases import LABEL_FORMS, MODES, count_elements
from lossbench.spec.catalog import ALL_LOSSES, HEAD_LOSSES
from lossbench.spec.options import Options
from sigmoid_losses.runtime.linear_head import choose_tiles


def test_default_preset_covers_every_mode_and_label_form():
    cases = list_configurations(Options())
    assert {case.mode for case in cases} == {None, *MODES}
    assert {case.label_form for case in cases} == {None, *LABEL_FORMS}


def test_requested_mode_and_label_form_apply_to_every_case():
    cases = list_configurations(
        Options(losses=("bce",), modes=("subclass",), label_forms=("index",))
    )
    assert {(case.mode, case.label_form) for case in cases} == {("subclass", "index")}


def test_wide_shape_does_not_enlarge_the_long_reduction():
    plain = [c for c in list_configurations(Options(shapes=((8, 500_000),))) if len(c.shape) == 2]
    assert max(map(count_elements, plain)) == 10**7


def test_default_preset_covers_every_loss_and_every_head():
    cases = list_configurations(Options())
    assert {case.loss for case in cases} == set(ALL_LOSSES)
    assert {case.loss for case in cases if case.is_head} == set(HEAD_LOSSES)


@pytest.mark.parametrize("device, tiled_axis_count", [("cpu", 2), ("cuda", 1)])
def test_head_cases_have_several_tiles(device, tiled_axis_count):
    cases = list_configurations(Options(feature_counts=(8,)))
    largest = max((c for c in cases if c.allows_platform("torch", device)), key=count_elements)
    shape = (count_elements(largest) // largest.shape[-1], largest.shape[-1])
    tiles = choose_tiles(*shape, is_cpu=device == "cpu")
    assert sum(len(slices) > 1 for slices in tiles) >= tiled_axis_count
