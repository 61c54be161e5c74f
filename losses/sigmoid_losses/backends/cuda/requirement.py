"""Reject an old Triton on import, before the kernels use an API that it lacks."""

import triton

from ...errors import KernelUnavailableError

if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
    _reason = f"the CUDA kernels need Triton 3.6 or newer, and this is {triton.__version__}"
    raise KernelUnavailableError(_reason, is_unexpected=True)
