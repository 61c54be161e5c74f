"""Convert a `torch.save` file to .npz.

Usage: python torch_file.py SOURCE DESTINATION BFLOAT16_SUFFIX MODE.

This runs as a separate process, because the command's process imports no framework. The file is
loaded with `weights_only`. NumPy has no bfloat16, so such a tensor is stored as float32 under a
name that ends in BFLOAT16_SUFFIX. With MODE "call", the file holds the arguments of a call, and
those that are Python values keep that type.
"""

import contextlib
import pickle
import sys
import zipfile


def convert_file(source: str, destination: str, bfloat16_suffix: str, mode: str) -> None:
    import numpy as np
    import torch

    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        sys.exit("it contains objects other than tensors, or torch.save did not write it")
    if isinstance(content, tuple | list) and mode == "call":
        content = dict(enumerate(content))
    elif isinstance(content, tuple | list) and len(content) == 2:
        content = dict(zip(("logits", "labels"), content, strict=True))
    if not isinstance(content, dict):
        sys.exit(f"it contains a {type(content).__name__}, not a dict of tensors")
    with zipfile.ZipFile(destination, "w") as archive:
        for name, value in content.items():
            # Any other value becomes a string, so that it is listed as unused, or rejected.
            array = np.array(type(value).__name__)
            if isinstance(value, torch.Tensor):
                dense = value.detach().to_dense()
                if dense.dtype == torch.bfloat16:
                    name, dense = f"{name}{bfloat16_suffix}", dense.float()
                array = dense.numpy()
            elif value is None:
                name = f"{name} (None)"  # matches no role: `pos_weight=None` means no weights
            elif mode == "call":
                members = value if isinstance(value, list | tuple) else [value]
                if not all(isinstance(member, int | float | str) for member in members):
                    sys.exit(f"its entry {name} is not a tensor, a string or a list of numbers")
                name, array = f"{name} (Python)", np.array(value)
            elif isinstance(value, int | float | list | tuple):
                with contextlib.suppress(ValueError, TypeError, RuntimeError):  # e.g. ragged
                    if (converted := np.array(value)).dtype != object:
                        array = converted
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


if __name__ == "__main__":
    convert_file(*sys.argv[1:])
