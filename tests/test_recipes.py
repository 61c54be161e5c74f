"""Each call in the tables of docs/recipes.md equals the third-party loss in its row.

The calls and the custom losses are read from the page. `EXPECTED` holds what the third-party code
returned in float32, in the version that the row names, for the inputs of `make_inputs`.
"""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
CALLS = {
    (library, loss): call
    for library, loss, call in re.findall(r"^\| (.+?) \| `(.+?)` \| `(.+?)` \|", PAGE, re.MULTILINE)
}
DIFFERENTIATED_INPUTS = ("x", "images", "texts", "scale", "bias")
LOGITS_SHAPES = {
    "hard": (12, 4),
    "soft": (12, 4),
    "indices": (12, 4),
    "queries": (2, 6, 4),
    "mask": (2, 3, 4, 5),
    "ignored": (2, 3, 4, 5),
    "one-channel": (2, 1, 4, 5),
    "class-map": (2, 2, 4, 5),
}

# (library, loss): (input kind, value, projection of the gradients)
EXPECTED = {
    ("timm 1.1.0", "AsymmetricLossMultiLabel"): ("hard", 3.263882, 0.2142003),
    ("timm 1.1.0", "PolyBinaryCrossEntropy(epsilon=1, gamma=2)"): ("soft", 1.236191, 0.2174064),
    ("mmdetection 3.3.0", "VarifocalLoss"): ("soft", 0.8639371, 0.1232715),
    ("mmdetection 3.3.0", "QualityFocalLoss"): ("indices", 4.219747, 0.8765036),
    ("mmdetection 3.3.0", "GaussianFocalLoss"): ("soft", 0.8079595, 0.1908887),
    ("PaddleDetection 2.6.0", "VarifocalLoss"): ("soft", 0.8639371, 0.1232715),
    ("PaddleDetection 2.6.0", "QualityFocalLoss"): ("indices", 4.219747, 0.8765036),
    ("PaddleClas at 02aee89", "MultiLabelAsymmetricLoss"): ("hard", 39.16659, 0.1034568),
    ("Ultralytics 8.4.277", "FocalLoss"): ("soft", 7.612917, 1.787387),
    ("transformers 5.27.1", "sigmoid_focal_loss"): ("soft", 1.023934, 0.2592354),
    ("transformers 5.27.1", "RTDetrLoss.loss_labels_vfl"): ("queries", 5.833471, 0.7038712),
    ("transformers 5.27.1", "Deimv2Loss.loss_labels_mal"): ("queries", 8.075586, 1.150872),
    ("rfdetr 1.14.0", "SetCriterion.loss_labels"): ("queries", 7.636887, 1.542275),
    ("open_clip 4.3.0", "SigLipLoss"): ("features", 2.840241, -2.004403),
    ("MONAI 1.6.2", "DiceLoss(sigmoid=True)"): ("mask", 0.7184437, -0.01663166),
    ("MONAI 1.6.2", "DiceLoss(sigmoid=True, batch=True)"): ("mask", 0.7160051, -0.0174204),
    ("MONAI 1.6.2", "TverskyLoss(sigmoid=True)"): ("mask", 0.7184431, -0.01663161),
    ("MONAI 1.6.2", "DiceFocalLoss(sigmoid=True)"): ("mask", 1.910656, 0.1023213),
    ("MONAI 1.6.2", "DiceCELoss(sigmoid=True)"): ("one-channel", 2.114105, 0.114838),
    ("smp 0.6.0", 'DiceLoss("multilabel")'): ("mask", 0.382672, -0.01742042),
    ("smp 0.6.0", 'TverskyLoss("multilabel")'): ("mask", 0.382672, -0.01742042),
    ("smp 0.6.0", "SoftBCEWithLogitsLoss(ignore_index=255)"): ("ignored", 1.052561, 0.01113291),
    ("PaddleSeg 2.8.0", "DiceLoss"): ("class-map", 0.5629463, 0.00887911),
    ("PaddleSeg 2.8.0", "maskformer_loss.dice_loss"): ("mask", 0.189839, -0.004545212),
}


def make_sequence(shape, step):
    """Return equidistributed values in [0, 1), which depend on no library's random generator."""
    return (np.arange(1, np.prod(shape) + 1).reshape(shape) ** 2 * step**0.5 % 1).astype("float32")


def make_inputs(kind):
    """Return the arrays that the page's calls name."""
    if kind == "features":
        images, texts = make_sequence((2, 6, 4), 2) - 0.5
        return {"images": images, "texts": texts, "scale": np.float32(9), "bias": np.float32(-2)}
    shape = LOGITS_SHAPES[kind]
    x, uniform = 10 * make_sequence(shape, 2) - 5, make_sequence(shape, 3)
    y = (uniform < 0.4).astype("float32")
    match kind:
        case "soft":
            y *= np.minimum(4 * uniform, 1)
        case "indices" | "queries":
            # Class 4 is the background. Row 0 is matched, with an IoU of 0.
            classes = np.arange(12).reshape(shape[:-1]) % 5
            iou = make_sequence((*shape[:-1], 1), 5)
            iou.flat[0] = 0
            return {"x": x, "classes": classes, "iou": iou, "scores": iou[..., 0]}
        case "mask":
            y[:, 2] = 0  # a class that is not in the batch
        case "ignored":
            y[:, :, 0] = 255
        case "class-map":
            y[:, :, 0] = 255
            return {"x": x, "class_map": y[:, 0].astype("int64")}
    return {"x": x, "y": y}


def compute_projection(gradients):
    """Reduce the gradients to one number that depends on each element and on its index."""
    flat = np.concatenate([np.ravel(each) for each in gradients]).astype("float64")
    return float(flat @ make_sequence(flat.shape, 7))


@pytest.fixture(scope="module")
def page_namespace():
    """The library's names, and the functions that the page's examples define."""
    pytest.importorskip("torch")
    namespace = vars(importlib.import_module("sigmoid_losses.torch")).copy()
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if "\ndef " in code:
            exec(code, namespace)
    return namespace | {"num_boxes": 7, "num_masks": 7}


def test_every_documented_call_has_expected_values():
    assert CALLS.keys() == EXPECTED.keys()


@pytest.mark.parametrize("row", EXPECTED, ids=" ".join)
def test_documented_call_equals_third_party_loss(row, page_namespace):
    torch = pytest.importorskip("torch")
    kind, *expected = EXPECTED[row]
    inputs = {
        name: torch.tensor(array, requires_grad=name in DIFFERENTIATED_INPUTS)
        for name, array in make_inputs(kind).items()
    }
    value = eval(CALLS[row], page_namespace | inputs)
    gradients = torch.autograd.grad(value, [each for each in inputs.values() if each.requires_grad])
    actual = [value.item(), compute_projection(each.numpy() for each in gradients)]
    assert actual == pytest.approx(expected, rel=1e-5)
