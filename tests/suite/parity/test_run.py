import numpy as np

from lossbench.results.parity import ArgumentsRecord, select_accuracy_records
from lossbench.results.records import filter_by_type
from lossbench.spec.invalid_calls import INVALID_CALLS
from suite.helpers import SMALL_RUN_FLAGS, TORCH_FUSED_FLAGS, read_stored_records
from support import run_lossbench


def test_parity_on_user_data(project):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 20, (9, 11)).astype("float32")
    np.savez(project / "batch.npz", logits=logits, labels=logits > 0, weights=rng.random(11))
    flags = ("--implementation", "stock,fused", "--gamma", "0.5", "--data", "batch.npz")
    summary = run_lossbench("parity", *SMALL_RUN_FLAGS, *flags, cwd=project)
    assert "With sigmoid_losses they agree in all" in summary
    graded = select_accuracy_records(read_stored_records(project, "parity"))
    assert {(r.family, r.shape, r.parameters["gamma"]) for r in graded} == {("data", (9, 11), 0.5)}
    assert "On your data" in (project / "reports/latest/report.md").read_text()
    assert "No regression" in run_lossbench("compare", *["reports/latest"] * 2, cwd=project)


def test_resuming_a_finished_run_keeps_every_record(project):
    arguments = ("parity", *SMALL_RUN_FLAGS, *TORCH_FUSED_FLAGS, "--preset", "quick")
    run_lossbench(*arguments, cwd=project)
    first = read_stored_records(project, "parity")
    assert {r.mistake for r in filter_by_type(ArgumentsRecord, first)} == set(INVALID_CALLS) - {
        "documented labels"
    }  # only stock has any
    run_lossbench(*arguments, "--resume", cwd=project)
    assert read_stored_records(project, "parity") == first
