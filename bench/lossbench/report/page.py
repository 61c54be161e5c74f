"""Render a document as one self-contained HTML file."""

import math
import re
from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .charts import TEXT_COLOR
from .document import Document, Facets, SearchIndex, collect_titles, make_anchor

# A table with more rows gets a filter, and shows only this many until it is filtered or expanded.
INITIAL_ROW_COUNT = 12


def _inline_svg(svg: str) -> Markup:
    """Make `svg` inherit the page's colors. Matplotlib has already escaped its text."""
    svg = re.sub(r'(<g id="patch_1">\s*<path [^>]*)fill: #ffffff', r"\1fill: none", svg, count=1)
    svg = svg.replace('<g id="legend_1">', '<g class="legend">')
    svg = re.sub(r"<defs>\s*<style.*?</defs>| id=\"\w+_\d+\"", "", svg, flags=re.DOTALL)
    return Markup(svg.replace(TEXT_COLOR, "currentColor"))


def _format_sort_key(value: float) -> str:
    return repr(float(value) if math.isfinite(value) else 1e308)


def _collect_options(
    indices: Iterable[SearchIndex], column_facets: Iterable[Facets] = ()
) -> dict[str, list[str]]:
    """Return the distinct values of each facet that has any, by the facet's name."""
    combinations = [*(facets for index in indices for facets in index.facets), *column_facets]
    options = {
        name: list(dict.fromkeys(filter(None, (getattr(facets, name) for facets in combinations))))
        for name in Facets._fields
    }
    return {name: values for name, values in options.items() if values}


def render_html(document: Document) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "anchor": make_anchor,
        "inline_svg": _inline_svg,
        "options": _collect_options,
        "sort_key": _format_sort_key,
        "type_name": lambda block: type(block).__name__,
    }
    sections = [*document.verdicts, *document.answers, *document.overview, *document.sections]
    environment.globals |= {
        "link_targets": set(collect_titles(sections)),
        "facet_names": Facets._fields,
        "initial_row_count": INITIAL_ROW_COUNT,
    }
    return environment.get_template("page.html").render(document=document)
