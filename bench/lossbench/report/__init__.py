"""Render result records as HTML, Markdown and CSV. This package imports no measurement code."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import sanitize_text
from ..results.files import RECORD_TYPES, Run
from ..results.output_directory import CHARTS_DIRECTORY, write_report_files
from . import assemble, markdown, page, spreadsheet
from .document import Items, Section, Text


def write_reports(
    runs: Sequence[Run], output_directory: Path, topic: str | None = None, compact: bool = False
) -> str:
    """Write the reports of `runs` to `output_directory`, and return a summary for the terminal.

    Args:
        topic: Limits the summary to "port", "parity", "timing" or "training".
        compact: Write only the Markdown report and its charts.
    """
    runs = assemble.disambiguate_run_names(runs)
    document, summaries = assemble.build_document(runs)
    text, charts = markdown.render_markdown(document)
    pages = ({} if compact else {"report.html": page.render_html(document)}) | {"report.md": text}
    files = pages | {f"{CHARTS_DIRECTORY}/{name}": svg for name, svg in charts.items()}
    for command in RECORD_TYPES:
        if not compact and any(run.get_records(command) for run in runs):
            files[f"{command}.csv"] = spreadsheet.render_csv(runs, command)
    contents = {name: sanitize_text(content) for name, content in files.items()}
    write_report_files(output_directory, contents)

    sections = [section for key in summaries if topic in (None, key) for section in summaries[key]]
    paths = [str(output_directory / name) for name in pages]
    lines = [*_render_plain_text(sections), *document.notices, "", *paths]
    return "\n".join(sanitize_text(line).replace("\n", " ") for line in lines).lstrip("\n")


def _render_plain_text(sections: Iterable[Section]) -> Iterator[str]:
    """Yield the titles, paragraphs and list items of `sections` as lines."""
    for section in sections:
        yield from ("", section.title)
        for block in section.blocks:
            if isinstance(block, Items):
                yield from (f"  - {item.text}" for item in block.cells)
            elif isinstance(block, Text) and (text := f"{block.lead} {block.text}".strip()):
                yield f"  {text}"
