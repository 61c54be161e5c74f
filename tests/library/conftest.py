import numpy as np
import pytest

from lossbench.spec.catalog import LOSSES
from sigmoid_losses import Indices


@pytest.fixture
def call(runner, backend):
    """Call a public function with arrays; return its value and the logits' gradient."""
    adapter = runner.adapter

    def call_loss(loss, x, y=None, dtype="float64", upstream=1.0, **keywords):
        def make_tensor(value, track=False):
            if isinstance(value, Indices):
                indices = adapter.make_tensor(np.array(value.indices), "int64", "cpu")
                values = None if value.values is None else make_tensor(value.values)
                return Indices(indices, values, value.dim)
            if isinstance(value, np.ndarray):
                return adapter.make_tensor(value, value.dtype.name, "cpu", track)
            return adapter.make_tensor(np.array(value, "float64"), dtype, "cpu", track)

        x = make_tensor(x, track=not isinstance(x, np.ndarray) or x.dtype.kind == "f")
        keywords = {
            k: make_tensor(v) if isinstance(v, list | np.ndarray) else v
            for k, v in keywords.items()
        }
        function = getattr(adapter.import_library(), LOSSES[loss].functions[adapter.NAME])
        result = function(
            x, *([] if y is None else [make_tensor(y)]), **{"backend": backend} | keywords
        )
        value, result_dtype = adapter.to_output(result)
        upstream = adapter.make_tensor(np.full(value.shape, upstream), result_dtype, "cpu")
        gradient = adapter.to_output(adapter.compute_gradients(result, [x], upstream)[0])
        call_loss.dtypes = (result_dtype, gradient.dtype)
        return value, gradient.values

    return call_loss
