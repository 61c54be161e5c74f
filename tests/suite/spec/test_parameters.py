"""A loss with new parameters needs only a catalog entry."""

import numpy as np
import pytest

from lossbench.parity.configurations import list_configurations
from lossbench.report import formatting
from lossbench.results import files
from lossbench.results.timing import TimingRecord
from lossbench.spec.bounds import get_fused_bound
from lossbench.spec.cases import Case
from lossbench.spec.catalog import ALL_LOSSES, LOSSES, Loss
from lossbench.spec.options import Options
from lossbench.spec.parameters import NO_PARAMETERS, Parameter, Parameters

OTHER = Loss(
    "other", {}, "Other",
    parameters=(
        Parameter("first", "a", 1.0, is_exponent=True),
        Parameter("second", "b", 4.0, is_exponent=True),
        Parameter("detached", "detached", False),
    ),
)  # fmt: skip


@pytest.fixture(autouse=True)
def other_loss(monkeypatch):
    for catalog in (LOSSES, ALL_LOSSES):
        monkeypatch.setitem(catalog, OTHER.name, OTHER)


def resolve_case(user_parameters=NO_PARAMETERS, **case_parameters):
    case = Case(loss="other", shape=(2, 3), parameters=Parameters(case_parameters))
    return Options(parameters=user_parameters).resolve_cases([case])[0]


def test_equality_ignores_order():
    assert len({Parameters(a=1.0, b=2.0), Parameters(b=2.0, a=1.0), Parameters(a=1.0)}) == 2


def test_user_values_override_case_values_and_defaults():
    case = resolve_case(Parameters(first=3.0, gamma=9.0), first=2.0, second=5.0)
    assert case.parameters == {"first": 3.0, "second": 5.0, "detached": False}
    assert formatting.format_configuration(case).endswith("a = 3.0, b = 5.0")


def test_the_largest_exponent_and_any_fractional_one_enter_the_bound():
    x = np.array([0.0, -10.0])
    assert get_fused_bound(resolve_case(), x).tolist() == [8 * 5, 8 * 5]
    assert get_fused_bound(resolve_case(first=0.5), x).tolist() == [8 * 5, 8 * 5 + 2 * 0.5 * 10]


def test_parity_varies_each_exponent():
    values = {
        tuple(case.parameters.values()) for case in list_configurations(Options(losses=("other",)))
    }
    assert values >= {(0.5, 4.0, False), (1.0, 0.5, False)}


def test_values_keep_their_types_in_a_result_file(tmp_path, environment):
    files.write_results(
        tmp_path, "bench", environment, [TimingRecord.make_pending(resolve_case(detached=True))]
    )
    (record,) = files.read_results(tmp_path / "bench.json").records
    assert repr(record.parameters) == repr(Parameters(first=1.0, second=4.0, detached=True))
