"""Pickle messages between processes that may run different Python versions."""

import io
import pickle
from pathlib import Path
from typing import Any

# Protocol 5, the default from Python 3.14, keeps read-only arrays read-only; 4 makes them writable.
PROTOCOL = 4


def _restore_path(text: str) -> Path:
    return Path(text)


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Python 3.13 pickles a path through `pathlib._local`, which 3.12 lacks.
        return (_restore_path, (str(value),)) if isinstance(value, Path) else NotImplemented


def serialize_message(message: Any) -> bytes:
    """Return a pickle that `pickle.load` reads on every supported Python version."""
    buffer = io.BytesIO()
    _PortablePickler(buffer, PROTOCOL).dump(message)
    return buffer.getvalue()
