import pytest

from lossbench.spec.catalog import DTYPES, FRAMEWORKS, LOSSES, REDUCTIONS
from lossbench.spec.options import Options
from lossbench.timing import presets


def test_the_default_preset_covers_every_loss_reduction_and_dtype():
    configurations = [c for c in presets.list_configurations(Options()) if c.is_elementwise]
    for axis, values in (("loss", LOSSES), ("reduction", REDUCTIONS), ("dtype", DTYPES)):
        assert {getattr(configuration, axis) for configuration in configurations} == set(values)


def test_requested_axis_overrides_the_preset():
    configurations = presets.list_configurations(Options(losses=("bce",), shapes=((3, 4), (5, 6))))
    assert {(configuration.loss, configuration.shape) for configuration in configurations} == {
        ("bce", (3, 4)),
        ("bce", (5, 6)),
    }


def test_sample_includes_newer_losses_and_axes_only_through_filters():
    sampled = presets.list_configurations(Options(sample=200))
    assert {c.loss for c in sampled} == {"log-sigmoid", "bce", "soft-margin", "focal", "bce-focal"}
    assert {(c.mode, c.label_form) for c in sampled} == {(None, None)}
    filtered = Options(sample=5, losses=("varifocal",), modes=("compile",), label_forms=("index",))
    assert {(c.loss, c.mode, c.label_form) for c in presets.list_configurations(filtered)} == {
        ("varifocal", "compile", "index")
    }


def test_loss_filter_selects_its_feature_cases():
    configurations = presets.list_configurations(Options(losses=("focal",)))
    assert {(c.shape, c.label_form) for c in configurations if c.label_form} == {
        ((200_000, 80), "index")
    }


def test_default_preset_has_segmentation_losses_and_heads_in_both_frameworks():
    configurations = presets.list_configurations(Options())
    for framework in FRAMEWORKS:
        selected = [c for c in configurations if c.allows_platform(framework, "cpu")]
        assert any(c.is_head for c in selected) and any(c.is_segmentation for c in selected)


@pytest.mark.parametrize(
    "filters",
    [{"losses": ("bce",)}, {"shapes": ((3, 4),)}, {"dtypes": ("float16",)}, {"preset": "quick"}],
)
def test_filters_omit_segmentation_losses_and_heads(filters):
    assert all(c.is_elementwise for c in presets.list_configurations(Options(**filters)))


@pytest.mark.parametrize("loss, feature_counts", [("focal", (8, 16)), ("tversky", ())])
def test_flags_select_a_head_or_a_segmentation_loss_in_every_framework(loss, feature_counts):
    options = Options(losses=(loss,), feature_counts=feature_counts, shapes=((3, 4),))
    assert [
        (c.loss, c.shape, c.feature_count, c.framework)
        for c in presets.list_configurations(options)
    ] == [(loss, (3, 4), count, "") for count in feature_counts or [None]]
