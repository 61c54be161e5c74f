import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lossbench import report
from lossbench.errors import Cause
from lossbench.report import assemble, page
from lossbench.results.files import FORMAT_VERSION, Results, Run, read_run
from lossbench.results.parity import AccuracyRecord
from lossbench.spec.implementations import COMPILED, FUSED, STOCK, Implementation, Kind
from suite.report.sample_runs import make_sample_run

USER_LOSS = Implementation("=_$x^$|<img src=x onerror=alert(1)>:*[a](b)*", Kind.USER)
MARKUP_REASON = "</td><script>document.title='run'</script> ``` @someone"
CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def markup_run(environment, timed):
    """A run whose user loss has markup in its name and in its error message."""
    timings = [
        timed(row_count * scale, name, shape=(row_count, 1000))
        for row_count in (256, 16, 64, 1024, 4096)
        for name, scale in ((STOCK, 4e-6), (COMPILED, 4e-6), (FUSED, 1e-6), (USER_LOSS, 9e-6))
    ]
    error = AccuracyRecord(
        loss="focal", framework="torch", implementation=USER_LOSS, shape=(2, 3),
        status="error", cause=Cause.EXCEPTION, reason=MARKUP_REASON, reproducer=MARKUP_REASON,
    )  # fmt: skip
    files = {
        "parity": Results(FORMAT_VERSION, replace(environment, lossbench="1"), [error]),
        "bench": Results(FORMAT_VERSION, environment, timings),
    }
    return Run("first", files)


@pytest.fixture(scope="session")
def format_1_run():
    """A few measured records of each type."""
    return read_run(Path(__file__).parents[1] / "results/format_1/reference")


@pytest.fixture(scope="session")
def sample_run():
    return make_sample_run()


@pytest.fixture(scope="session")
def sample_report(sample_run, tmp_path_factory):
    """The path of the HTML report of `sample_run`."""
    output_directory = tmp_path_factory.mktemp("report")
    report.write_reports([sample_run], output_directory)
    return output_directory / "report.html"


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if executable is None:
        pytest.skip("there is no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser, sample_report, tmp_path):
    """Open `sample_report`, or `runs`, or a `document`. It must raise and fetch nothing."""
    tab = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    tab.set_default_timeout(10_000)
    events = []
    for event in ("pageerror", "dialog"):
        tab.on(event, events.append)
    tab.on("request", lambda request: request.url.startswith("http") and events.append(request))

    def open_page(*runs, document=None, width=1280, anchor=""):
        path = sample_report
        if runs or document:
            path = tmp_path / "report.html"
            path.write_text(page.render_html(document or assemble.build_document(runs)[0]), "utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(path.as_uri() + anchor)
        return tab

    yield open_page
    tab.close()
    assert events == []
