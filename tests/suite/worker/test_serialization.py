import pickle
from pathlib import Path

import numpy as np

from lossbench.worker.serialization import serialize_message


def test_path_is_pickled_without_version_specific_modules():
    payload = serialize_message({"data": Path("a b/c.npz")})
    assert b"pathlib" not in payload
    assert pickle.loads(payload) == {"data": Path("a b/c.npz")}


def test_read_only_array_arrives_writable():
    array = np.arange(3.0)
    array.flags.writeable = False
    assert pickle.loads(serialize_message(array)).flags.writeable
