"""Files as they are found in training repositories. Each load needs an interpreter of its own."""

import pytest

from support import run_python

TOOLBOX = {
    "__init__.py": "import not_installed\nassert not_installed.version > 2",
    "losses/__init__.py": "raise SystemExit('imports the whole toolbox')",
    "registry.py": "from an_engine import Registry\nMODELS = Registry('models')",
    "utils/__init__.py": "import a_plotter, math\nFACTOR = math.sqrt(9)",
    "losses/mine.py": """
from __future__ import annotations
import an_augmenter.flips as flips
from box.registry import MODELS
from ..utils import FACTOR
from a_wrapper import reduced, Base, SCALE
try:
    from a_fast_kernel import times
except ImportError:
    times = lambda a, b: a * b

TRANSFORM = flips.Compose([flips.Flip()])

@MODELS.register_module()
class Loss:
    def __call__(self, x: flips.Image, y):
        return times(FACTOR, x)

@reduced
def decorated(x, y):
    return x

class Derived(Base):
    pass

def scaled(x, y):
    try:
        return x * SCALE
    except Exception:
        return x

def flipped(x, y):
    return TRANSFORM(x)
""",
}


@pytest.fixture
def toolbox(tmp_path):
    for name, code in TOOLBOX.items():
        (path := tmp_path / "src/box" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
    return tmp_path


def test_missing_imports_that_the_loss_does_not_use_are_stubbed(toolbox):
    program = """
        from lossbench.user_loss import loading
        spec = "src/box/losses/mine.py:Loss"
        assert loading.load_user_object(spec)()(2, 0) == 6
        stubbed = loading.list_stubbed_modules(spec)
        assert stubbed == ("an_augmenter", "an_engine", "a_plotter", "a_wrapper")
        print(loading.format_import_code(spec) + "\\nprint(Loss()(5, 0))")
    """
    assert run_python(run_python(program, cwd=toolbox), cwd=toolbox) == "15.0"


def test_a_loss_that_uses_a_missing_module_is_stopped(toolbox):
    program = """
        from lossbench.user_loss import loading
        from lossbench.user_loss.import_stubs import StubAccessError
        for name in ("decorated", "Derived", "scaled", "flipped"):
            try:
                loading.load_user_object(f"src/box/losses/mine.py:{name}")(2, 0)
            except StubAccessError as error:
                print(error.module)
    """
    assert run_python(program, cwd=toolbox).split() == ["a_wrapper"] * 3 + ["an_augmenter"]


def test_a_file_with_relative_imports_loads_as_part_of_its_package(tmp_path):
    (directory := tmp_path / "src/model/loss").mkdir(parents=True)
    (directory.parent / "__init__.py").write_text("FACTOR = 3")
    (directory / "__init__.py").write_text("from .mine import loss")
    (directory / "mine.py").write_text("from .. import FACTOR\nloss = lambda x, y: FACTOR * x")
    program = """
        from lossbench.user_loss import loading
        print(loading.format_import_code("src/model/loss/mine.py:loss") + "\\nprint(loss(5, 5))")
    """
    assert run_python(run_python(program, cwd=tmp_path), cwd=tmp_path) == "15"
