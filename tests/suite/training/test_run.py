import numpy as np

from suite.helpers import read_stored_records, requires_known_bugs
from support import run_lossbench


def run_training(directory, *arguments):
    run_lossbench("train", "--loss", "focal", "--device", "cpu", *arguments, cwd=directory)
    return {
        (r.framework, r.implementation.name): r for r in read_stored_records(directory, "train")
    }


def test_both_frameworks_agree_for_50_steps(project):
    runs = run_training(project, "--steps", 50)
    curves = np.array(
        [runs[key].losses for key in [("torch", "fused"), ("paddle", "fused"), ("torch", "stock")]]
    )
    assert curves.shape == (3, 50) and curves[0, -1] < curves[0, 0] / 2
    assert (np.ptp(curves, axis=0) < 1e-8 * curves[0]).all()


@requires_known_bugs
def test_zero_head_makes_stock_paddle_diverge_at_the_first_update(project):
    runs = run_training(project, "--steps", 3, "--head", "zero")
    assert {key: r.leaves_at for key, r in runs.items() if r.leaves_at is not None} == {
        ("paddle", "stock"): 1
    }


@requires_known_bugs
def test_confident_head_makes_the_stock_losses_nan(project):
    runs = run_training(project, "--steps", 5, "--head", "confident", "--gamma", 0.5)
    assert {key for key, run in runs.items() if np.isnan(run.losses).any()} == {
        ("torch", "stock"),
        ("paddle", "stock"),
    }
    assert len(runs["torch", "fused"].losses) == len(runs["paddle", "fused"].losses) == 5
