import pytest

from lossbench.parity import pairs
from lossbench.results.parity import AccuracyRecord
from lossbench.spec.cases import Case
from lossbench.spec.implementations import STOCK
from lossbench.spec.options import Options
from suite.helpers import make_faulty_implementation, run_checks


def make_outcome(name, family, **axes):
    """Return the outcome of the faulty loss `name`, attributed to `stock` with `axes`."""
    case = Case(
        loss="focal",
        framework="torch",
        implementation=make_faulty_implementation(name),
        shape=(5, 7),
        family=family,
    )
    (case,) = Options().resolve_cases([case])
    (outcome,) = run_checks("torch", Options(), [AccuracyRecord.make_pending(case)])
    return {case.to_case(implementation=STOCK, **axes): outcome}


@pytest.mark.parametrize(
    "axes, check", [({"framework": "paddle"}, "frameworks"), ({"device": "cuda"}, "devices")]
)
@pytest.mark.parametrize(
    "first, second, family, agreement",
    [
        ("RightAsModule", "wrong_at_zero", "ordinary", "agree"),
        ("RightAsModule", "wrong_at_zero", "zeros", "differ"),
        ("wrong_at_zero", "wrong_at_zero", "zeros", "both wrong"),
    ],
)
def test_two_gradients_are_compared(first, second, family, agreement, axes, check):
    records = pairs.compare_outcomes(
        make_outcome(first, family) | make_outcome(second, family, **axes), Options()
    )
    assert [(r.check, r.agreement) for r in records if r.quantity == "gradient"] == [
        (check, agreement)
    ]
