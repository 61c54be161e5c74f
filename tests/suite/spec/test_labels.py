import numpy as np
import pytest

from lossbench.errors import UnavailableError
from lossbench.spec import inputs, labels
from lossbench.spec.cases import Case
from lossbench.spec.options import Options

DENSE = np.array([[0, 0.5, 1], [0, 0, 0], [-100, -100, -100]])


def encode_as_lists(form, dense, tiles=(1, 1)):
    compact = labels.encode_labels(
        Case(loss="bce", shape=(), label_form=form), np.array(dense), tiles
    )
    return [None if array is None else array.tolist() for array in compact]


def test_index_form_uses_both_no_class_values():
    dense = [[0, 0, 0], [0, 0, 0], [0, 1, 0], [-100] * 3]
    assert encode_as_lists("index", dense, (2, 1)) == [[-1, 3, 1, -100] * 2, None]


def test_several_indices_have_padding_and_a_repeat_with_a_smaller_value():
    indices, values = encode_as_lists("soft-indices", DENSE)
    assert (indices, values[0]) == ([[1, 2, 1], [3, 3, 3], [-100] * 3], [0.5, 1, 0.25])


def test_sparse_labels_are_tiled():
    assert encode_as_lists("coo", [[0, 0.5], [0, 0]], (2, 2)) == [
        [[0, 0, 2, 2], [1, 3, 1, 3]],
        [0.5] * 4,
    ]


@pytest.mark.parametrize("form, dense", [("index", [[1, 1]]), ("indices", [[0.5, 0]])])
def test_unrepresentable_labels_are_rejected(form, dense):
    with pytest.raises(UnavailableError):
        encode_as_lists(form, dense)


def test_very_wide_labels_keep_their_few_positives_and_a_small_reference():
    case_inputs = inputs.generate_inputs(
        Case(loss="bce", shape=(64, 670_091), label_form="csr"), Options()
    )
    assert (
        case_inputs.tiles == (32, 1)
        and 0 < np.count_nonzero(case_inputs.labels) <= 2 * labels.MAX_POSITIVES
    )
