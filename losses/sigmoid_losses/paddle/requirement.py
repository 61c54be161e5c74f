"""Reject an old Paddle on import. Before 3.3 it does not list the GPU among its device types."""

import paddle

_release = tuple(int(part) for part in paddle.__version__.split(".")[:2])
if (0, 0) < _release < (3, 3):  # a build from source has version 0.0.0
    raise ImportError(f"sigmoid_losses needs Paddle 3.3 or newer, and this is {paddle.__version__}")
