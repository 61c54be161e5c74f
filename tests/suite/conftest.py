import numpy as np
import pytest

from lossbench.results.environment import Environment, WorkerInfo
from lossbench.results.timing import TimingRecord
from lossbench.spec.implementations import STOCK


@pytest.fixture
def environment():
    worker = WorkerInfo(version="1.0", commit="abc", bandwidth={"cpu": 2e10})
    return Environment(
        lossbench="0", created="today", command="lossbench bench", settings={},
        machine={"processor": "a CPU", "cores": "2"}, workers={"torch": worker},
    )  # fmt: skip


@pytest.fixture
def timed():
    """Return a factory of records with trials around `seconds`, and a `slowed` machine."""
    rng = np.random.default_rng(0)

    def make_record(seconds, implementation=STOCK, noise=0.02, shape=(256, 1000), slowed=1.0):
        machine = slowed * np.ones(5)
        trials = seconds * machine * np.exp(rng.normal(0, noise, 5))
        return TimingRecord(
            loss="focal", shape=shape, framework="torch", status="pass",
            implementation=implementation, samples=tuple((t, t) for t in trials.tolist()),
            yardstick=tuple((t, t) for t in machine.tolist()),
            grade="within bound", error=1.0, bytes=10**6, peak_memory=10**6, first_calls=(1.0,),
        )  # fmt: skip

    return make_record


USER = """
import os, time
from helper import SCALE

def focal(x, y, sigmoid):
    p, q = sigmoid(x), sigmoid(-x)
    return (0.25 * y + 0.75 * (1 - y)) * (y * q + (1 - y) * p) ** 2

def in_torch(x, y):
    import torch.nn.functional as F
    print("it may print")
    bce = F.binary_cross_entropy_with_logits(x, y, reduction="none")
    return (focal(x, y, F.sigmoid) * bce).mean()

class InPaddle:
    def __init__(self, scale=1):
        self.scale = scale

    def __call__(self, x, y):
        import paddle.nn.functional as F
        bce = -y * F.log_sigmoid(x) - (1 - y) * F.log_sigmoid(-x)
        return {"loss": SCALE * self.scale * (focal(x, y, F.sigmoid) * bce).mean()}

def raise_invalid_text(x, y):
    if x.isinf().any():
        raise ValueError(os.fsdecode(b"caf\\xe9") + " \\x1b[31m\\x00")
    return in_torch(x, y)

def exhaust_memory(x, y):
    if x.isinf().any() and x.numel() > 1000:  # in a case, and not in a trial call
        x.new_empty(2**58)
    return in_torch(x, y)

def crash_after_first_calls(x, y, calls=[]):
    calls.append(x.shape[0])
    if calls.count(3) > 5:
        os.abort()
    return in_torch(x, y)

def crash_or_hang(x, y):
    if x.isinf().any():
        os.abort()
    if x.min() < -100 and x.numel() > 1000:  # a batch, and not an example shrunk from another
        time.sleep(600)
    return in_torch(x, y)
"""


@pytest.fixture
def project(tmp_path):
    """A user's project, with files that would break a worker that is not isolated from them."""
    directory = tmp_path / "my project"
    directory.mkdir()
    (directory / "losses.py").write_text(USER)
    (directory / "helper.py").write_text("SCALE = 1")
    (directory / "conftest.py").write_text("raise SystemExit('not yours')")
    (directory / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    return directory
