import pytest

pytest.importorskip("triton", reason="the CUDA kernels need Triton")
