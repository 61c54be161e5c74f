"""`lossbench port` as a command: workers, files and exit statuses."""

import subprocess
import sys
from ast import literal_eval

import numpy as np
import pytest

from lossbench.errors import UsageError
from lossbench.report import user
from lossbench.report.document import Listings
from lossbench.results.output_directory import PORT_SCRIPT_NAME, check_output_directory
from lossbench.user_loss.example_files import load_example
from suite.helpers import LOSS_VARIANTS, read_stored_records, requires_known_bugs
from support import run_lossbench

LOGITS, LABELS = np.array([[2, -1, 0], [0.5, 3, -2]], "float32"), np.eye(2, 3, dtype="float32")


@requires_known_bugs
def test_paddles_gradient_at_zero_is_located_and_can_be_allowed(tmp_path):
    (tmp_path / "in_paddle.py").write_text(
        "import paddle.nn.functional as F\n"
        "def loss(x, y): return F.sigmoid_focal_loss(x, y, reduction='mean')"
    )
    (tmp_path / "in_torch.py").write_text(LOSS_VARIANTS.read_text())
    np.savez(tmp_path / "call.npz", LOGITS, LABELS)
    flags = ("--example", "call.npz", "--allow", "gradient-at-zero")
    printed = run_lossbench("port", "in_torch.py:base", "in_paddle.py:loss", *flags, cwd=tmp_path)
    assert "in_paddle.py:2: F.sigmoid_focal_loss(x, y, reduction='mean')" in printed

    records = read_stored_records(tmp_path, "port")
    (cause,) = records[0].comparison.allowed_causes
    assert (cause.kind, cause.side) == ("gradient-at-zero", "new")
    timing = records[0].comparison.timing
    assert timing.ratio == pytest.approx(timing.new_seconds / timing.old_seconds)
    ((verdict, _),) = user.build_port_sections(records)
    (block,) = [block for block in verdict.blocks if isinstance(block, Listings)]
    assert [[*each.marked_lines] for each in block.listings] == [[cause.old_location.line], [2]]

    command = [sys.executable, f"reports/latest/{PORT_SCRIPT_NAME}"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    numbers = {k: literal_eval(v) for k, v in (line.split(": ") for line in output.splitlines())}
    assert numbers["old, value"] == pytest.approx(numbers["new, value"])
    for side, expected in zip(("old", "new"), cause.results, strict=True):
        assert pytest.approx(expected) in numbers[f"{side}, gradient"]


def test_files_of_one_name_and_their_sibling_modules_are_isolated(tmp_path):
    for directory, factor in (("a", 1), ("b", 2)):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "settings.py").write_text(f"FACTOR = {factor}")
        (tmp_path / directory / "loss.py").write_text(
            "import torch\nfrom settings import FACTOR\n"
            "def f(x, y, scale=1):\n    assert x.ndim == 4\n"
            "    return FACTOR * scale * (x - y).square().mean()"
        )
    flags = ("--old-arg", "scale=4", "--shape", "2x3x8x8")
    run_lossbench("port", "a/loss.py:f", "b/loss.py:f", *flags, cwd=tmp_path, status=1)
    comparison = read_stored_records(tmp_path, "port")[0].comparison
    factor = comparison.causes[-1]
    assert (factor.factor.constant, comparison.timing.shape) == (2, (2, 3, 8, 8))
    assert (str(factor.old_location), str(factor.new_location)) == ("a/loss.py:5", "b/loss.py:5")


def test_a_users_file_with_the_scripts_name_is_not_overwritten(tmp_path):
    (tmp_path / PORT_SCRIPT_NAME).write_text("print('mine')")
    with pytest.raises(UsageError, match=PORT_SCRIPT_NAME):
        check_output_directory(tmp_path, ["port"])


def test_an_example_is_read_from_each_kind_of_file(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.numpy import save_file

    np.savez(tmp_path / "a.npz", LOGITS, labels=LABELS, reduction="sum")
    save_file({"0": LOGITS, "labels": LABELS}, tmp_path / "a.safetensors")
    torch.save((torch.tensor(LOGITS).bfloat16(), None, [1.0, 2.0], "sum"), tmp_path / "a.pt")
    npz, safetensors, pt = (
        load_example(tmp_path / f"a.{suffix}", sys.executable)
        for suffix in ("npz", "safetensors", "pt")
    )
    np.testing.assert_equal(
        (npz.args, npz.kwargs), ([LOGITS], {"labels": LABELS, "reduction": "sum"})
    )
    np.testing.assert_equal((safetensors.args, safetensors.kwargs), ([LOGITS], {"labels": LABELS}))
    assert (pt.args[0].dtype.name, pt.args[1:]) == ("bfloat16", [None, [1.0, 2.0], "sum"])


@pytest.mark.parametrize("name", ["absent.npz", "text.npz", "text.safetensors"])
def test_an_unreadable_example_is_rejected(tmp_path, name):
    for suffix in ("npz", "safetensors"):
        (tmp_path / f"text.{suffix}").write_text("not an archive")
    with pytest.raises(UsageError, match=name):
        load_example(tmp_path / name, sys.executable)
