"""The documentation's examples run, its commands parse, and its links resolve."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from lossbench import cli
from lossbench.results.environment import Environment, WorkerInfo
from lossbench.results.files import RECORD_TYPES
from lossbench.results.parity import Example
from lossbench.spec.implementations import Implementation
from lossbench.spec.inputs import FAMILIES
from lossbench.spec.interpreters import get_default_interpreter
from support import run_lossbench, run_python

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def read_page(page):
    return PAGES[page].read_text("utf-8")


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_examples_run_and_print_the_documented_output(page, tmp_path):
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports/cpu").symlink_to(ROOT / "reports/cpu")
    for code in find_code_blocks(page, "python"):
        if file_header := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file_header[1]).write_text(code)
        else:
            imports_paddle = re.search(r"^(import|from) [\w.]*paddle", code, re.MULTILINE)
            interpreter = get_default_interpreter("paddle" if imports_paddle else "torch")
            run_python(code, cwd=tmp_path, interpreter=interpreter)
    for transcript in find_code_blocks(page, "console"):
        command, *expected_lines = transcript.splitlines()
        arguments = shlex.split(command.removeprefix("$ lossbench"))
        status = int(
            expected_lines[0].startswith("Different") or "fails" in expected_lines[0].lower()
        )
        output = run_lossbench(*arguments, cwd=tmp_path, status=status)
        assert [line for line in expected_lines if line not in output] == []


def test_documented_commands_parse():
    commands = typer.main.get_command(cli.app).commands
    lines = [
        line
        for page in PAGES
        for block in find_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    for program, name, *arguments in (shlex.split(line, comments=True) for line in lines):
        if program == "lossbench":
            assert commands[name].make_context(name, arguments).params
        elif program == "make":
            assert name in re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read_page(page)):
        target = PAGES[page].parent / path if path else PAGES[page]
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_field_and_family_is_documented():
    record_types = (
        Environment,
        WorkerInfo,
        Implementation,
        Example,
        *sum(RECORD_TYPES.values(), ()),
    )
    names = {field.name for kind in record_types for field in fields(kind)}
    assert [name for name in names if f"`{name}`" not in read_page("results.md")] == []
    assert [name for name in FAMILIES if f"`{name}`" not in read_page("parity.md")] == []
