"""The HTML report's filters, in a browser."""

import pytest

from suite.report.sample_runs import LOSS_NAMES

SPEED_TABLE = "#speed > .table"
ROW_COUNT = 24  # 12 configurations in 2 frameworks


def get_cases(page):
    """Return (framework, configuration) for each visible row of the Speed table."""
    return page.locator(f"{SPEED_TABLE} tbody tr:visible").evaluate_all(
        "rows => rows.map(row => [row.cells[0].textContent, row.cells[1].textContent])"
    )


def get_finding_numbers(page):
    return [
        int(title.split(".")[0]) for title in page.locator(".entry:visible h3").all_inner_texts()
    ]


def select_options(container, **values):
    for name, value in values.items():
        container.get_by_label(name.capitalize(), exact=True).select_option(value)


def test_speed_search_finds_rows_by_any_common_spelling(open_page):
    page = open_page()
    soft_margin = ["soft-margin, 256×1000, float32, mean"]
    queries = {
        "soft-margin 256x1000 fused": soft_margin,
        "soft-margin 256x1000 stock": soft_margin,
        "Soft Margin, 256 × 1,000": soft_margin,
        "softmargin (256, 1000)": soft_margin,
        "multilabel_soft_margin_loss 256*1000": soft_margin,
        "MultiLabelSoftMarginLoss 256x1000 fp32 backward": soft_margin,
        "bf16": ["focal, 256×1000, bfloat16, mean"],
        "float16": ["focal, 256×1000, float16, mean"],
        "focal loss with gamma=1.5": ["focal, 256×1000, float32, mean, γ = 1.5"],
        "bce 32x152": ["bce, 32×152, float32, mean", "bce-focal, 32×152, float32, mean"],
    }
    for query, configurations in queries.items():
        page.locator(SPEED_TABLE).get_by_label("Search").fill(query)
        expected = [[name, c] for c in configurations for name in ("torch", "paddle")]
        assert get_cases(page) == expected, query
        assert page.locator(f"{SPEED_TABLE} th:visible").count() == 6, query


def test_every_prefix_of_a_query_keeps_the_matching_row(open_page):
    search = open_page().locator(SPEED_TABLE).get_by_label("Search")
    hiding_prefixes = search.evaluate("""input => {
        const query = "pytorch soft-margin 256x1000 float32 stock";
        const row = [...input.closest(".table").querySelectorAll("tr")]
            .find(row => row.textContent.startsWith("torchsoft-margin, 256"));
        return [...query].map((_, i) => query.slice(0, i + 1)).filter(prefix => {
            input.value = prefix;
            input.dispatchEvent(new Event("input", {bubbles: true}));
            return !row.checkVisibility();
        });
    }""")
    assert hiding_prefixes == []


def test_unknown_term_is_reported_and_hides_nothing(open_page):
    page = open_page()
    table = page.locator(SPEED_TABLE)
    table.get_by_label("Search").fill("jax")
    assert len(get_cases(page)) == ROW_COUNT
    assert "“jax”" in table.get_by_role("status").inner_text()
    table.get_by_label("Search").fill("soft-margin bf16")
    assert get_cases(page) == []
    table.get_by_role("button", name="Clear filters").click()
    assert len(get_cases(page)) == 12


def test_findings_search(open_page):
    page = open_page()
    queries = {
        "gamma": [2],
        "0.5": [2],
        "γ=.5": [2],
        "bfloat16": [2],
        "bf16": [2],
        "NaN gradients": [2],
        "soft margin": [3],
        "focal loss": [2, 3],
        "paddle": [1, 2, 3],
    }
    for query, expected in queries.items():
        page.locator("#findings").get_by_label("Search").fill(query)
        assert get_finding_numbers(page) == expected, query


def test_selects_match_exact_combinations(open_page):
    page = open_page()
    table, findings = page.locator(SPEED_TABLE), page.locator("#findings")
    options = table.get_by_label("Loss", exact=True).locator("option").all_inner_texts()
    assert options == ["All", *LOSS_NAMES]
    select_options(table, framework="paddle", loss="bce", dtype="float32")
    assert get_cases(page) == [
        ["paddle", f"bce, {shape}, float32, mean"] for shape in ("256×1000", "32×152")
    ]
    # Finding 2 affects focal in torch and bce-focal in paddle, but not focal in paddle.
    select_options(findings, framework="paddle", loss="focal")
    assert get_finding_numbers(page) == [3]
    select_options(findings, framework="torch", dtype="bfloat16")
    assert get_finding_numbers(page) == [2]


def test_framework_select_chooses_columns_where_frameworks_are_columns(open_page):
    page = open_page(anchor="#accuracy")
    table = page.locator("#accuracy details details", has_text="Values, by loss and dtype")
    table.locator("summary").click()
    select_options(table, framework="paddle", dtype="float16")
    headers = table.locator("th:visible").all_inner_texts()
    assert [header.split()[0] for header in headers] == ["Loss", "Dtype", *["paddle"] * 4]
    assert table.locator("td:visible:first-child").all_inner_texts() == list(LOSS_NAMES)
    assert "no float16 kernel" in table.locator("td:visible").nth(2).inner_text()


def test_each_grid_cell_links_to_as_many_findings_as_it_counts(open_page):
    page = open_page()
    links = page.locator(".overview td.bad a").all()
    assert len(links) == 5
    for link in links:
        link.click()
        assert len(get_finding_numbers(page)) == int(link.inner_text().split()[1])


def test_long_table_is_truncated_until_it_is_expanded(open_page):
    page = open_page()
    table = page.locator(SPEED_TABLE)
    for _ in range(2):  # descending
        table.get_by_role("button", name="Speed-up of fused").click()
    assert [framework for framework, _ in get_cases(page)] == ["paddle"] * 12
    table.get_by_role("button", name=f"Show all {ROW_COUNT} rows").click()
    assert len(get_cases(page)) == ROW_COUNT


@pytest.mark.parametrize("width", [390, 1280])
def test_filters_and_position_are_restored_after_back_and_reload(open_page, width):
    page = open_page(width=width)
    page.locator(".entry summary").first.click()
    table = page.locator(SPEED_TABLE)
    select_options(table, framework="torch")
    table.get_by_label("Search").fill("soft margin")
    expected, scroll_y = get_cases(page), page.evaluate("scrollY")
    assert len(expected) == 2

    def assert_restored():
        assert table.get_by_label("Search").input_value() == "soft margin"
        assert table.get_by_label("Framework", exact=True).input_value() == "torch"
        assert get_cases(page) == expected
        assert page.locator(".entry[open]").count() == 1
        page.wait_for_function(f"Math.abs(scrollY - {scroll_y}) < 2")

    page.goto("about:blank")
    page.go_back()
    assert_restored()
    page.reload()
    assert_restored()


def test_back_undoes_the_filter_of_a_grid_link(open_page):
    page = open_page()
    page.locator(".overview td.bad a").first.click()
    page.wait_for_function("history.state")
    assert get_finding_numbers(page) == [1]
    page.go_back()
    assert get_finding_numbers(page) == [1, 2, 3]
    page.go_forward()
    assert get_finding_numbers(page) == [1]


def test_link_to_a_filtered_out_finding_reveals_it(open_page):
    page = open_page()
    page.locator("#findings").get_by_label("Search").fill("gamma")
    page.locator(".answers li a").first.click()
    assert page.locator(".entry:target table").is_visible()
