"""A fitted form is evaluated by the reference exactly when it is a multiple of a catalog loss."""

import itertools

import numpy as np
import pytest

from lossbench.oracle import forms
from lossbench.spec.forms import Form

LOGITS, LABELS = np.meshgrid(np.linspace(-20, 20, 41), [0, 0.3, 1])


@pytest.mark.parametrize("name", ["split", "focal", "bce-focal", "quality-focal", "varifocal"])
def test_a_catalog_form_uses_the_reference_and_equals_the_general_form(name):
    variants = itertools.product(
        (0.0, 0.3, 0.7), (0.0, 1.5), (0.0, 0.05), (1.0, 3.0), (False, True), (0.0, 1e-3)
    )
    reference_count = 0
    for weight, gamma_pos, clip, pos_weight, detached, floor in variants:
        form = Form(name, weight, 0.7, gamma_pos, 1.5, clip, pos_weight, detached, floor)
        with np.errstate(all="ignore"):
            reference_count += forms.evaluate_catalog_loss(form, LOGITS, LABELS) is not None
        for by_label in (False, True):
            actual = forms.evaluate_elements(form, LOGITS, LABELS, by_label)
            expected = forms.evaluate_general_form(form, LOGITS, LABELS, by_label)
            # The terms of a derivative may cancel, so its error is relative to their magnitudes.
            scales = np.repeat([expected.scale, expected.derivative_scale], 2, axis=0)
            errors = abs(np.subtract(actual.get_fields(), expected.get_fields()))
            assert (errors <= 1e-12 * scales).all(), form
    assert reference_count == {"split": 32, "quality-focal": 1, "varifocal": 8}.get(name, 4)
