import re
import zipfile

import numpy as np
import pytest

from lossbench.errors import UsageError
from lossbench.spec import data
from support import run_python

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

X = np.arange(6.0).reshape(2, 3)
Y = np.array([[0, 1, 0], [1, 0, 1]])


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": X, "labels": Y, "paths": np.array([object()])},
        {"Logits": X.astype(">f4"), "TARGETS": Y.astype(bool)},
        {"y_pred": np.asfortranarray(X.astype("float16")), "y true": Y.astype(">u2")},
        {"x": np.zeros(9), "logits": X.astype(np.longdouble), "y": Y.astype("float32")},
    ],
)
def test_common_names_and_dtypes_are_accepted(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", Class_Weights=[1, 2, 3], **arrays)
    batch = data.load_batch(tmp_path / "a.npz")
    assert (batch.logits == X).all() and (batch.labels == Y).all()
    assert batch.weight.tolist() == [1, 2, 3] and batch.pos_weight is None


@pytest.mark.parametrize(
    "arrays, message",
    [
        (
            {"arr_0": X, "arr_1": Y},
            r"no entry has a name for the logits.*arr_0 \(float64, \(2, 3\)\)",
        ),
        ({}, "if torch.save wrote it, name it .pt"),
        ({"preds": X, "scores": X, "y": Y}, "preds and scores could each be"),
        ({"x": X.astype("uint16"), "y": Y}, "bfloat16 bits"),
        ({"x": X, "y": Y.astype(object)}, "labels array is object"),
        ({"x": X, "y": X[:, 0]}, "class indices, which are integers"),
        ({"x": X, "y": Y[0]}, "do not match logits"),
        ({"x": X, "y": np.array([1, 4])}, "a class index is 4; expected 0 to 2"),
        ({"x": X, "y": np.ones((2, 4), int)}, "contain only 0 and 1"),
        ({"x": X, "y": Y[:, :2]}, "contain only 0 and 1"),
        ({"x": X, "y": Y[:, :1]}, "contain only 0 and 1"),
        ({"x": X, "y": Y[:, 0]}, "contain only 0 and 1"),
        ({"x": X[:, :2], "y": Y}, "contain only 0 and 1"),
        ({"x": 9 * X, "y_hat": X, "y": Y}, "x and y_hat could each be the logits"),
        ({"inputs": np.ones((2, 9)), "z": X, "y": [2, 1]}, "inputs and z could each be the logits"),
        ({"logits": np.ones((2, 3, 3, 3)), "y": np.full((2, 3, 3), 2)}, "class map for axis 1"),
        ({"x": X, "y": Y, "pos_weight": [1, np.inf, 2]}, "pos_weight is inf at index 1"),
        ({"x": X, "y": 2 * Y - 1}, "a label is -1"),
        ({"x": X, "y": Y, "w": np.ones(2)}, "does not broadcast"),
        ({"x": X[:0], "y": Y[:0]}, "expected a batch"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        data.load_batch(tmp_path / "a.npz")


def test_non_archive_is_rejected(tmp_path):
    np.save(tmp_path / "a.npy", X)
    for name in ("a.npy", "missing.npz", "."):
        with pytest.raises(UsageError, match="cannot read"):
            data.load_batch(tmp_path / name)


def test_oversized_arrays_are_rejected_from_their_headers(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("logits.npy", "labels.npy"):
            with archive.open(name, "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UsageError, match="needs about 256,000"):
        data.load_batch(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "logits, labels, form, dense",
    [
        (X, [2, -1], "index", [[0, 0, 1], [0, 0, 0]]),
        (X, [3, -100], "index", [[0, 0, 0], [-100] * 3]),
        (X, [[0, 2], [1, 1]], "indices", [[1, 0, 1], [0, 1, 0]]),
        (X[:, :1], [0, 1], None, [[0], [1]]),
        (X[:, :2], [1, 0], "index", [[0, 1], [1, 0]]),
        (X.reshape(2, 1, 1, 3), Y[:, None], None, [[[[0, 1, 0]]], [[[1, 0, 1]]]]),
    ],
    ids=["padding", "background and ignored", "several", "binary", "two classes", "mask"],
)
def test_class_indices_as_labels(tmp_path, logits, labels, form, dense):
    np.savez(tmp_path / "a.npz", logits=logits, labels=labels)
    batch = data.load_batch(tmp_path / "a.npz")
    assert (batch.label_form, batch.labels.tolist()) == (form, dense)


@pytest.mark.parametrize(
    "name, save", [("a.PT", torch.save), ("a.safetensors", safetensors_torch.save_file)]
)
def test_torch_files_are_read_without_importing_torch(tmp_path, name, save):
    save({"Logits": torch.tensor(X).bfloat16(), "y": torch.tensor(Y) > 0}, tmp_path / name)
    output = run_python(f"""
        import pathlib, sys
        from lossbench.spec import data
        batch = data.load_batch(data.prepare_data_file(pathlib.Path({str(tmp_path / name)!r})))
        print(batch.logits.dtype, batch.logits.sum(), batch.labels.sum(), "torch" in sys.modules)
    """)
    assert output == "bfloat16 15 3.0 False"


@pytest.mark.parametrize("uses_weights", [True, False])
def test_every_entry_is_listed_as_used_or_unused(tmp_path, capsys, uses_weights):
    np.savez(tmp_path / "a.npz", y_hat=X, label_ids=Y, mask=Y, pos_weight=5)
    path = data.prepare_data_file(tmp_path / "a.npz", uses_weights=uses_weights)
    used, unused = capsys.readouterr().err.split("Not used: ")
    assert re.findall(r"(\w+) \(\w+, \(.*?\)\) as (\w+)", used) == [
        ("y_hat", "logits"),
        ("label_ids", "labels"),
        *[("pos_weight", "pos_weight")] * uses_weights,
    ]
    assert unused == ("mask.\n" if uses_weights else "mask, pos_weight.\n")
    assert data.load_batch(path).pos_weight.tolist() == [5, 5, 5]


def test_python_values_in_a_torch_file_are_used_or_listed(tmp_path, capsys):
    entries = {"logits": torch.tensor(X), "labels": Y.tolist(), "pos_weight": 5.0, "weight": None}
    torch.save(entries | {"file": "a.wav", "ids": [[1], [2, 3]], "config": {}}, tmp_path / "a.pt")
    batch = data.load_batch(data.prepare_data_file(tmp_path / "a.pt"))
    assert (batch.labels == Y).all() and batch.weight is None
    assert batch.pos_weight.tolist() == [5, 5, 5]
    assert capsys.readouterr().err.endswith("Not used: weight (None), file, ids, config.\n")


def test_only_tensors_are_unpickled(tmp_path):
    torch.save({"logits": torch.tensor(X), "labels": tmp_path}, tmp_path / "a.pt")
    with pytest.raises(UsageError, match=r"a\.pt \(it contains objects other than tensors"):
        data.prepare_data_file(tmp_path / "a.pt")


def test_damaged_safetensors_file_is_rejected(tmp_path):
    (tmp_path / "a.safetensors").write_text("version https://example.com/spec/v1")
    with pytest.raises(UsageError, match="cannot read"):
        data.prepare_data_file(tmp_path / "a.safetensors")


@pytest.mark.parametrize("logits, warned", [(X / 5, True), (X, False), (0 * X, False)])
def test_probabilities_as_logits_print_a_warning(tmp_path, capsys, logits, warned):
    np.savez(tmp_path / "a.npz", logits=logits, labels=Y)
    data.prepare_data_file(tmp_path / "a.npz")
    assert ("look like probabilities" in capsys.readouterr().err) == warned
