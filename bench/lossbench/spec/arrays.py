"""NumPy arrays, and the dtypes that NumPy lacks."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


type Shape = tuple[int, ...]


def get_numpy_dtype(dtype: str) -> Any:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def get_transfer_dtype(dtype: str) -> str:
    """Return a dtype that represents all of `dtype` and that both frameworks accept from NumPy."""
    return "float32" if dtype == "bfloat16" else dtype


def round_to_dtype(values: Any, dtype: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.asarray(values, "float64").astype(get_numpy_dtype(dtype)), "float64")


def get_finfo(dtype: str) -> Any:
    """Return NumPy's `finfo`, extended to bfloat16."""
    return ml_dtypes.finfo(get_numpy_dtype(dtype))
