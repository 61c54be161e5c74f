import pytest

from lossbench.spec.options import Options
from lossbench.worker import frameworks
from lossbench.worker.runner import Runner


@pytest.fixture(params=["torch", pytest.param("paddle", marks=pytest.mark.paddle)])
def runner(request):
    pytest.importorskip(request.param)
    return Runner(frameworks.load_adapter(request.param), Options())


@pytest.fixture(params=["fused", "composed"])
def backend(request):
    return request.param
