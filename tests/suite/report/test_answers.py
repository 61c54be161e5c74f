"""The three answers that open the report."""

import re
from dataclasses import replace

import pytest

from lossbench.errors import Cause, Failure
from lossbench.report import answers, findings
from lossbench.report.answers import Recommendation
from lossbench.report.speedups import Timings
from lossbench.results.parity import AccuracyRecord
from lossbench.results.timing import TimingRecord
from lossbench.spec.implementations import FUSED, STOCK
from lossbench.spec.parameters import Parameters
from suite.report.sample_runs import make_check, make_comparison, make_failure, make_timing

PASSING = [make_check(STOCK), make_check(FUSED)]
STOCK_FAILS = [*PASSING, make_failure(STOCK, 0)]
FASTER = [make_timing(2, STOCK), make_timing(1, FUSED)]
SLOWER = [make_timing(1, STOCK), make_timing(2, FUSED)]
CRASH = Failure(Cause.CRASH, "the worker died")


def build_answers(records):
    return answers.build_answers(records, findings.collect_findings(records), Timings([], {}))


@pytest.mark.parametrize(
    "records, timings, expected",
    [
        (STOCK_FAILS, FASTER, Recommendation.LIBRARY),
        ([], FASTER, Recommendation.LIBRARY),
        (STOCK_FAILS, SLOWER, Recommendation.LIBRARY_FOR_ACCURACY),
        (STOCK_FAILS, [], Recommendation.LIBRARY_FOR_ACCURACY),
        (PASSING, SLOWER, Recommendation.STOCK),
        (
            PASSING,
            [*FASTER, *(replace(record, framework="paddle") for record in SLOWER)],
            Recommendation.STOCK,
        ),
        ([*STOCK_FAILS, make_failure(FUSED, 0)], FASTER, Recommendation.LIBRARY_FAILED),
        (PASSING, [FASTER[0], replace(FASTER[1], status="fail")], Recommendation.LIBRARY_FAILED),
        (
            PASSING,
            [*FASTER, TimingRecord.make_pending(FASTER[1].to_case(loss="bce")).with_failure(CRASH)],
            Recommendation.LIBRARY_FAILED,
        ),
        # An interrupted run is not a failure of the library.
        ([AccuracyRecord.make_pending(PASSING[1])], FASTER, Recommendation.LIBRARY),
        ([make_failure(STOCK, 0)], FASTER[:1], Recommendation.NOT_MEASURED),
        (PASSING[1:], FASTER[1:], Recommendation.NOT_MEASURED),
    ],
)
def test_recommendation_follows_from_the_records(records, timings, expected):
    arguments = (records, findings.collect_findings(records), Timings(timings, {}))
    assert answers.choose_recommendation(*arguments) is expected
    (paragraph,) = answers.build_answers(*arguments)[2].blocks
    assert expected.value in (paragraph.lead, paragraph.text)


@pytest.mark.parametrize(
    "outcomes, expected",
    [
        ([], "Not compared."),
        (["agree", "both wrong"], "Yes."),
        (["agree", "agree", "differ"], "Not always."),
        (["agree", "differ", "differ"], "No."),
    ],
)
def test_agreement_answer(outcomes, expected):
    records = [make_comparison(STOCK, outcome) for outcome in outcomes]
    assert build_answers(records)[0].blocks[0].lead == expected


@pytest.mark.parametrize(
    "axes, expected",
    [
        ({}, "ordinary inputs"),
        ({"family": "masked"}, "non-finite logits"),
        ({"shape": (1, 10**7)}, "very long reductions"),
        ({"family": "mixup", "quantity": "label gradient"}, "label gradients"),
        ({"parameters": Parameters({"alpha": -1.0})}, "α = -1.0"),
    ],
)
def test_agreement_answer_names_the_condition(axes, expected):
    (paragraph,) = build_answers([make_comparison(STOCK, "differ", **axes)])[0].blocks
    assert expected in paragraph.text


def test_headline_does_not_attribute_a_handwritten_formula_to_the_framework():
    records = [
        make_failure(STOCK, 0, loss="bce", framework="paddle"),
        make_failure(STOCK, 0, handwritten=True),
        make_failure(STOCK, 20, loss="varifocal", handwritten=True),
    ]
    headlines = build_answers(records)[1].blocks[1].cells
    locations = [cell.text.partition(": ")[2] for cell in headlines]
    assert locations == ["bce in paddle, and handwritten losses", "handwritten varifocal in torch"]


def test_markdown_starts_with_the_answers_and_gives_the_reason_for_missing_cases(sample_report):
    text = sample_report.with_suffix(".md").read_text("utf-8")
    assert re.findall(r"^## (.*)", text, re.MULTILINE)[:5] == [
        "Do Paddle and Torch agree?",
        "What is broken?",
        "What should I use?",
        "How fast is it?",
        "Which losses are correct?",
    ]
    assert "8 cases could not run:\n\n- 8 cases: paddle has no float16 kernel on cpu" in text
