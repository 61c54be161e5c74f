"""Identify the exact sources that produced a result."""

import hashlib
from pathlib import Path

import sigmoid_losses

from . import __version__


def get_source_version() -> str:
    """Return the release number with a digest of both packages, such as `0.2.0+8a1790d1`."""
    digest = hashlib.sha256()
    for package_file in (sigmoid_losses.__file__, __file__):
        for path in sorted(Path(package_file).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:8]}"
