"""Messages for interpreters that cannot run their framework."""

import shutil
import venv

import pytest

from lossbench.errors import UsageError
from lossbench.harness import environment
from lossbench.spec import interpreters
from lossbench.spec.options import Options

PADDLE_OPTIONS = Options(frameworks=("paddle",))


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bare")
    venv.create(directory, symlinks=True)
    return str(directory / "bin/python")


@pytest.mark.parametrize("is_python", [True, False])
def test_unusable_interpreter_in_the_variable_is_an_error(monkeypatch, bare_python, is_python):
    monkeypatch.setenv(
        "LOSSBENCH_PADDLE_PYTHON", bare_python if is_python else shutil.which("false")
    )
    cause = "pip install paddlepaddle numpy" if is_python else "exited with status 1"
    with pytest.raises(UsageError, match=f"^LOSSBENCH_PADDLE_PYTHON=.*{cause}"):
        environment.describe_environment(PADDLE_OPTIONS, {})


def test_missing_paddle_explains_how_to_add_it(monkeypatch, bare_python):
    monkeypatch.delenv("LOSSBENCH_PADDLE_PYTHON", raising=False)
    monkeypatch.setattr(interpreters.sys, "executable", bare_python)
    with pytest.raises(UsageError, match=r"make setup-paddle.*LOSSBENCH_PADDLE_PYTHON"):
        environment.describe_environment(PADDLE_OPTIONS, {})
