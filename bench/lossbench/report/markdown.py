"""Render a document as GitHub-flavored Markdown, with its charts as separate SVG files."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tabulate import tabulate

from ..results.output_directory import CHARTS_DIRECTORY
from .document import (
    Block,
    Cell,
    Chart,
    Charts,
    Code,
    Document,
    Entries,
    Heading,
    Items,
    Listing,
    Listings,
    Section,
    Table,
    Text,
    collect_titles,
    make_anchor,
)

MAX_EXPANDED_ROWS = 24
FOOTER = (
    "`report.html` has filters and more tables, charts and scripts. "
    "`lossbench report DIRECTORY` writes it."
)


def escape_markdown(text: str) -> str:
    """Escape `text` so that GitHub renders no markup, autolink or mention in it."""
    text = re.sub(r"([\\`*\[\]<>|~$&#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
    return re.sub(r"@|://|(?<=www)\.", lambda match: f"{match[0][0]}\u2060{match[0][1:]}", text)


def render_table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table of plain-text cells."""
    return _format_table(columns, [[escape_markdown(cell) for cell in row] for row in rows])


def _format_table(columns: Iterable[str], escaped_rows: list[list[str]]) -> str:
    text = tabulate(escaped_rows, [*map(escape_markdown, columns)], "github", disable_numparse=True)
    return re.sub(r"-{4,}(?=\|)", "---", re.sub(r" {2,}", " ", text))


def _collapse_body(title: str, body: str) -> str:
    if not title:
        return body
    summary = html.escape(" ".join(title.split()), quote=False)
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _format_code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _format_listing(listing: Listing) -> str:
    width = len(str(listing.first_line + len(listing.lines) - 1))
    lines = [
        f"{'>' if number in listing.marked_lines else ' '} {number:>{width}} | {line}".rstrip()
        for number, line in enumerate(listing.lines, listing.first_line)
    ]
    return f"**{escape_markdown(listing.title)}**\n\n{_format_code('\n'.join(lines), 'text')}"


@dataclass(frozen=True)
class _Renderer:
    link_targets: set[str]
    chart_files: dict[str, str] = field(default_factory=dict)  # SVG by file name

    def render_link(self, text: str, target: str) -> str:
        text = escape_markdown(text)
        return f"[{text}](#{make_anchor(target)})" if target in self.link_targets else text

    def render_links(self, titles: Iterable[str]) -> str:
        return " · ".join(self.render_link(t, t) for t in titles if t in self.link_targets)

    def render_cell(self, cell: Cell) -> str:
        text = self.render_link(cell.text, cell.link)
        return f"**{text}**" if cell.tone == "bad" and text else text

    def render_item(self, item: Cell) -> str:
        prefix, colon, suffix = item.text.partition(": ")
        return f"- {self.render_link(prefix, item.link)}{colon}{escape_markdown(suffix)}"

    def render_chart(self, chart: Chart) -> str:
        slug = re.sub(r"[^a-z0-9]+", "-", chart.title.lower()).strip("-")[:60]
        names = (f"{slug}-{i}.svg" if i else f"{slug}.svg" for i in itertools.count())
        name = next(name for name in names if name not in self.chart_files)
        self.chart_files[name] = chart.svg
        return f"![{escape_markdown(chart.title)}]({CHARTS_DIRECTORY}/{name})"

    def render_blocks(self, blocks: Sequence[Block]) -> Iterator[str]:
        for block in blocks:
            match block:
                case Text():
                    lead = block.lead and f"**{escape_markdown(block.lead)}**"
                    parts = (lead, escape_markdown(block.text), self.render_links(block.links))
                    yield " ".join(filter(None, parts))
                case Heading():
                    yield f"### {escape_markdown(block.text)}"
                case Items():
                    yield "\n".join(map(self.render_item, block.cells))
                case Code():
                    body = _format_code(block.text, block.language)
                    yield _collapse_body(block.collapsed_title, body)
                case Listings():
                    yield from map(_format_listing, block.listings)
                case Table() if block.rows:
                    rows = [[*map(self.render_cell, row)] for row in block.cells]
                    title = f"{len(rows)} rows" if len(rows) > MAX_EXPANDED_ROWS else ""
                    body = _format_table(block.columns, rows)
                    yield _collapse_body(block.collapsed_title or title, body)
                case Charts():
                    yield "\n".join(map(self.render_chart, block.charts[: block.markdown_count]))
                case Entries():
                    for entry in block.entries:
                        entry_blocks = _drop_html_only(entry.blocks)
                        yield from self.render_blocks([Heading(entry.title), *entry_blocks])

    def render_sections(self, sections: Iterable[Section]) -> Iterator[str]:
        for section in sections:
            yield f"## {escape_markdown(section.title)}"
            yield from self.render_blocks(section.blocks)


def _drop_html_only(blocks: Sequence[Block]) -> list[Block]:
    """Remove the `html_only` blocks, and trailing headings that then have no content."""
    remaining = [b for b in blocks if not (isinstance(b, (Table, Code)) and b.html_only)]
    while remaining and isinstance(remaining[-1], Heading):
        remaining.pop()
    return remaining


def render_markdown(document: Document) -> tuple[str, dict[str, str]]:
    """Return the Markdown text, and the SVG of its charts by file name."""
    sections = [
        replace(section, blocks=blocks)
        for section in document.sections
        if not section.html_only and (blocks := _drop_html_only(section.blocks))
    ]
    summary = [*document.verdicts, *document.answers, *document.overview]
    renderer = _Renderer(set(collect_titles([*summary, *sections])))
    parts = [
        "# lossbench report",
        escape_markdown(document.subtitle),
        *(f"> **Note:** {escape_markdown(notice)}" for notice in document.notices),
        *renderer.render_sections(summary),
        "## Contents",
        renderer.render_links(section.title for section in sections),
        *renderer.render_sections(sections),
        FOOTER,
    ]
    return "\n\n".join(filter(None, parts)) + "\n", renderer.chart_files
