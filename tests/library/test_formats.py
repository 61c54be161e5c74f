"""The kernels' constants are what their comments say."""

import mpmath
import numpy as np
import pytest

from sigmoid_losses.backends.formats import FORMATS


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_the_series_are_good_to_half_an_eps(precision):
    float_format, half_eps = FORMATS[precision], float(np.finfo(precision).eps) / 2
    with mpmath.workdps(40):
        for e in mpmath.linspace(1e-30, 1, 400):
            assert (
                abs(e * mpmath.polyval(float_format.log_series, e) / mpmath.log1p(e) - 1) < half_eps
            )
        for r in mpmath.linspace(-0.3469, 0.3469, 400):
            assert (
                abs((1 + r * mpmath.polyval(float_format.exp_series, r)) / mpmath.exp(r) - 1)
                < half_eps
            )
        assert (
            abs(mpmath.mpf(float_format.ln2_parts[0]) + float_format.ln2_parts[1] - mpmath.log(2))
            < half_eps / 1024
        )
