"""The HTML report's layout, navigation and escaping, in a browser."""

from dataclasses import replace

import pytest

from lossbench.report.document import Cell, Document, Listing, Listings, Section, Table
from suite.report.sample_runs import REPRODUCER

VIEWPORT_HEIGHT = 800
WAIT_FOR_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def get_top(locator):
    locator.page.evaluate(WAIT_FOR_FRAMES)
    return locator.bounding_box()["y"]


def get_bottom(locator):
    return get_top(locator) + locator.bounding_box()["height"]


def click_without_scrolling(locator):
    """`Locator.click` may scroll first, which would hide a jump."""
    box = locator.bounding_box()
    locator.page.mouse.click(box["x"] + 30, box["y"] + 10)


@pytest.mark.parametrize("width", [390, 1280])
def test_first_screen_has_the_three_answers(open_page, width):
    page = open_page(width=width)
    assert page.locator("main section").first.locator("strong").inner_text() == "Not always."
    assert page.locator(".answers section").count() == 3
    assert get_bottom(page.locator(".answers")) < VIEWPORT_HEIGHT
    chart, grid = page.locator("figure").first, page.locator("table").first
    assert get_bottom(page.locator(".answers")) < min(get_top(chart), get_top(grid))
    if width == 1280:
        assert max(get_bottom(chart), get_bottom(grid)) < VIEWPORT_HEIGHT
    assert page.locator(".overview .stacked").count() == 0
    assert page.evaluate("document.documentElement.scrollHeight") < 10 * VIEWPORT_HEIGHT


@pytest.mark.parametrize("width", [390, 1280])
def test_contents_stay_in_view_and_open_a_collapsed_section(open_page, width):
    page = open_page(width=width)
    contents = page.get_by_role("navigation", name="Contents")
    for title, anchor in (("Environment", "#environment"), ("Speed", "#speed")):
        if width == 390:
            contents.get_by_role("button").click()
        contents.get_by_role("link", name=title, exact=True).click()
        assert abs(get_top(contents)) < 1 and page.evaluate("scrollY") > VIEWPORT_HEIGHT
        assert page.locator(f"{anchor} table").first.is_visible()
        assert 44 * (width == 390) <= get_top(page.locator(f"{anchor} h2")) < VIEWPORT_HEIGHT
        assert contents.locator("[aria-current]").text_content() == title


def test_toggling_details_on_a_phone_keeps_the_scroll_position(open_page):
    page = open_page(width=390)
    page.evaluate("for (const details of document.querySelectorAll('details')) details.open = true")
    for summary in reversed(page.locator("summary").all()[-6:]):
        summary.evaluate("summary => summary.scrollIntoView({block: 'center'})")
        top = get_top(summary)
        for is_open in (False, True):
            click_without_scrolling(summary)
            assert get_top(summary) == pytest.approx(top, abs=1), summary.inner_text()
            assert summary.evaluate("summary => summary.parentElement.open") == is_open


def test_filtering_and_resizing_keep_the_scroll_position(open_page):
    page = open_page(width=390)
    search = page.locator("#speed").get_by_label("Search").first
    search.evaluate("input => input.scrollIntoView()")
    top = get_top(search)
    search.fill("soft-margin bf16")
    assert get_top(search) == pytest.approx(top, abs=1)
    search.fill("")
    page.set_viewport_size({"width": 390, "height": 860})  # the address bar retracts
    assert get_top(search) == pytest.approx(top, abs=1)
    page.set_viewport_size({"width": 860, "height": 390})  # rotation
    assert 0 <= get_top(search) < 390


def test_two_runs_have_valid_links_legends_and_no_overflow(open_page, sample_run, format_1_run):
    page = open_page(sample_run, format_1_run)
    links = page.locator("a").evaluate_all("links => links.map(a => a.getAttribute('href'))")
    targets = page.locator("[id]").evaluate_all("elements => elements.map(e => '#' + e.id)")
    assert {"#findings", "#speed", "#environment"} <= set(links)
    assert [link for link in set(links) if targets.count(link) != 1] == []

    legend_counts = page.locator(".charts svg").evaluate_all(
        "charts => charts.map(chart => chart.querySelectorAll('.legend text').length)"
    )
    assert len(legend_counts) > 5 and min(legend_counts) > 0

    for width, media in ((390, "screen"), (1280, "screen"), (700, "print")):
        page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})
        page.emulate_media(media=media)
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.locator("details:not([open])").count() == 0
        page.wait_for_function(f"document.documentElement.scrollWidth <= {width}")
    assert page.locator("tr:not(:visible)").count() == 0
    clipped = "elements => elements.filter(e => getComputedStyle(e).overflow !== 'visible').length"
    assert page.locator("div, table, pre").evaluate_all(clipped) == 0


def test_url_of_a_finding_opens_it_and_its_reproducer_can_be_copied(open_page):
    page = open_page(anchor="#2-nan-gradient-when-γ--1")
    finding = page.locator(".entry[open]")
    assert 0 <= get_top(finding) < VIEWPORT_HEIGHT
    finding.get_by_text("Reproduce it in torch stock").click()
    finding.get_by_role("button", name="Copy").first.click()
    finding.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == REPRODUCER


def test_environment_has_one_column_per_result_file(open_page):
    rows = (
        open_page()
        .locator("#environment tr")
        .evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")
    )
    assert rows[0] == ["", "parity", "bench"]
    assert ["seed", "7", "–"] in rows and ["threads", "4", "2 (1 in 6 cases)"] in rows


@pytest.mark.parametrize("width, is_side_by_side", [(390, False), (1280, True)])
def test_listings_and_tones(open_page, width, is_side_by_side):
    lines = ["def loss(x):", "    return x < 1  # </code><img src=x onerror=alert(1)>" + "_" * 200]
    old = Listing("<b>old.py", 9, lines, marked_lines=[10])
    table = Table(["Verdict"], [[Cell("differ", tone="bad")], [Cell("agree", tone="good")]])
    verdict = Section("Different", [Listings([old, old._replace(title="new.py")]), table])
    page = open_page(document=Document("", [], [verdict], [], [], []), width=width)

    first, second = page.locator(".listing").all()
    assert (get_top(first) == get_top(second)) == is_side_by_side
    assert first.locator("figcaption").inner_text() == "<b>old.py"
    assert first.locator("code").all_inner_texts() == lines
    assert first.locator("mark").get_attribute("data-line") == "10"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for selector in (".listing:first-child [data-line]", "td"):
        backgrounds = "elements => elements.map(e => getComputedStyle(e).backgroundColor)"
        assert len(set(page.locator(selector).evaluate_all(backgrounds))) == 2


def test_user_text_is_escaped_and_tables_sort(open_page, markup_run):
    page = open_page(replace(markup_run, name="<i>'"), width=390)
    assert page.title() == "lossbench report"
    assert markup_run.get_records("parity")[0].reason in page.text_content("main")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    table = page.locator("details", has_text="All 20 timings")
    table.locator("summary").click()
    user_loss = markup_run.get_records("parity")[0].implementation.name
    table.get_by_label("Implementation", exact=True).select_option(user_loss)
    assert table.locator("tbody tr:visible").count() == 5
    for first_shape in ("16×1000", "4096×1000"):
        table.get_by_role("button", name="Time").click()
        assert first_shape in table.locator("tbody tr:visible").first.inner_text()

    text_colors = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        text_colors.add(page.locator("svg text").first.evaluate("e => getComputedStyle(e).fill"))
    assert len(text_colors) == 2
