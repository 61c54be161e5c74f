"""The document model that both renderers share.

Every string in a block is plain text, which the renderers escape. Blocks and sections with
`html_only` are omitted from the Markdown report to keep it short.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

type Tone = Literal["good", "fair", "bad", "muted", ""]

# Titles that are link targets in other modules.
FINDINGS = "Findings"
ACCURACY = "Accuracy"
AGREEMENT = "Paddle against Torch"
MODES_AND_LABELS = "Label formats and execution modes"
SPEED = "Speed"
HEADS = "Linear heads"
SEGMENTATION = "Segmentation losses"
TRAINING = "Training on synthetic data"
NOT_RUN = "What did not run"
ENVIRONMENT = "Environment"
INSTALLATION = "Install sigmoid_losses"
REPEAT = "Repeat this run"


def make_anchor(title: str) -> str:
    """Return GitHub's anchor for the heading `title`, so that links match in both formats."""
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


class Facets(NamedTuple):
    """One value for each select of a filter. An empty field matches every selection."""

    framework: str = ""
    loss: str = ""
    dtype: str = ""
    implementation: str = ""


@dataclass(frozen=True)
class SearchIndex:
    """What a filter matches in a row or an entry, in addition to its visible text."""

    facets: Sequence[Facets] = ()  # the combinations that it covers; empty matches all
    keywords: str = ""


class Cell(NamedTuple):
    text: str
    sort_key: float | None = None  # None sorts by `text`
    tone: Tone = ""
    link: str = ""  # the title of a section, heading or entry
    selection: Facets | None = None  # applied to the first filter in the section `link`


def _make_cells(values: Iterable[str | Cell]) -> list[Cell]:
    return [Cell(value) if isinstance(value, str) else value for value in values]


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str
    tone: Tone = ""
    links: Sequence[str] = ()  # titles, appended as links
    lead: str = ""  # an emphasized sentence before `text`


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Items:
    """A bulleted list. An item's link covers its text up to the first ": "."""

    items: Sequence[str | Cell]

    @property
    def cells(self) -> list[Cell]:
        return _make_cells(self.items)


@dataclass(frozen=True)
class Row:
    values: Sequence[str | Cell]
    index: SearchIndex = SearchIndex()

    @property
    def cells(self) -> list[Cell]:
        return _make_cells(self.values)


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Row | Sequence[str | Cell]]
    collapsed_title: str = ""  # if set, the table is initially collapsed under this title
    html_only: bool = False
    key_column_count: int = 1  # the leading columns that identify a row
    column_facets: Mapping[str, Facets] = field(default_factory=dict)  # by column title
    is_filterable: bool = True  # False always shows every row

    @property
    def indexed_rows(self) -> list[Row]:
        return [row if isinstance(row, Row) else Row(row) for row in self.rows]

    @property
    def cells(self) -> list[list[Cell]]:
        return [row.cells for row in self.indexed_rows]


@dataclass(frozen=True)
class Code:
    """A code block with a copy button."""

    text: str
    collapsed_title: str = ""
    language: str = "python"
    html_only: bool = False


class Listing(NamedTuple):
    """An excerpt of a source file."""

    title: str
    first_line: int  # the line number of `lines[0]`
    lines: Sequence[str]
    marked_lines: Sequence[int]  # line numbers in the file


@dataclass(frozen=True)
class Listings:
    """Source excerpts, side by side where the screen is wide enough."""

    listings: Sequence[Listing]


class Chart(NamedTuple):
    title: str
    svg: str


@dataclass(frozen=True)
class Charts:
    charts: Sequence[Chart]
    markdown_count: int = 0  # the number of leading charts that the Markdown report includes
    collapsed_title: str = ""


@dataclass(frozen=True)
class Entry:
    """A subsection that the HTML report collapses to its `title` and `summary`."""

    title: str
    summary: str
    blocks: Sequence["Block"]
    index: SearchIndex = SearchIndex()


@dataclass(frozen=True)
class Entries:
    """A list of entries under one filter."""

    entries: Sequence[Entry]
    noun: str  # the plural in the filter's status, as in "3 of 19 findings"


type Block = Text | Heading | Items | Table | Code | Listings | Charts | Entries


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    html_only: bool = False
    collapsed: bool = False  # the HTML report initially shows only `title`


@dataclass(frozen=True)
class Document:
    subtitle: str
    notices: Sequence[str]
    verdicts: Sequence[Section]  # on the user's losses
    answers: Sequence[Section]  # on the built-in losses, a few sentences each
    overview: Sequence[Section]  # the speed-up chart, the correctness grid and the scope
    sections: Sequence[Section]
    search_aliases: Mapping[str, str] = field(default_factory=dict)  # other names, by loss


def collect_titles(sections: Iterable[Section]) -> Iterator[str]:
    """Yield the title of every link target in `sections`."""
    for section in sections:
        yield section.title
        for block in section.blocks:
            if isinstance(block, Heading):
                yield block.text
            elif isinstance(block, Entries):
                yield from (entry.title for entry in block.entries)
