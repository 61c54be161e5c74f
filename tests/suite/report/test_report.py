"""The terminal summary, the Markdown report, its charts and the CSV files."""

import csv
import re
from dataclasses import replace
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from lossbench import report
from lossbench.report.document import Document, Listing, Listings, Section
from lossbench.report.markdown import render_markdown

MARKDOWN = MarkdownIt("commonmark").enable("table")


def test_user_text_is_escaped_in_markdown_charts_and_csv(markup_run, tmp_path):
    name = markup_run.get_records("parity")[0].implementation.name
    summary = report.write_reports([markup_run], tmp_path)
    assert f"The time of {name} over that of fused, at focal, 256×1000" in summary
    assert "different environments: lossbench 1 against 0" in summary

    html = MARKDOWN.render((tmp_path / "report.md").read_text())
    assert "<script" not in html and "<img src=x" not in html and 'href="b"' not in html
    assert "=_$x^$|&lt;img src=x onerror=alert(1)&gt;:*[a](b)*" in html
    chart_texts = [
        text
        for svg in tmp_path.glob("charts/*.svg")
        for text in ElementTree.parse(svg).getroot().itertext()
    ]
    assert any(text.endswith("alert(1)>:*[a](b)*") for text in chart_texts)
    with (tmp_path / "parity.csv").open() as file:
        assert [row["implementation"] for row in csv.DictReader(file)] == [f"'{name}"]


def test_several_runs_are_reported_separately(markup_run, tmp_path):
    summary = report.write_reports([markup_run, replace(markup_run, name="second")], tmp_path)
    for name in ("first", "second"):
        assert f"torch [{name}]: fused is faster in 5 of 5 cases" in summary


def test_stale_charts_are_removed_and_user_files_are_kept(markup_run, tmp_path):
    report.write_reports([markup_run], tmp_path)
    (tmp_path / "charts/user.svg").touch()
    parity_only = replace(markup_run, files={"parity": markup_run.files["parity"]})
    report.write_reports([parity_only], tmp_path)
    assert [path.name for path in tmp_path.glob("charts/*")] == ["user.svg"]


def test_every_markdown_link_targets_a_heading(format_1_run, tmp_path):
    report.write_reports([format_1_run], tmp_path)
    text = (tmp_path / "report.md").read_text("utf-8")
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}
    assert {"findings", "speed"} <= set(re.findall(r"\]\(#(.*?)\)", text)) <= anchors


def test_markdown_listing_numbers_and_marks_its_lines():
    listing = Listing("<b>old.py", 9, ["def f(x):", "    return '```'"], marked_lines=[10])
    text, _ = render_markdown(
        Document("", [], [Section("Verdict", [Listings([listing])])], [], [], [])
    )
    (code,) = (token.content for token in MARKDOWN.parse(text) if token.type == "fence")
    assert code.splitlines() == ["   9 | def f(x):", "> 10 |     return '```'"]
    assert "<strong>&lt;b&gt;old.py</strong>" in MARKDOWN.render(text)
