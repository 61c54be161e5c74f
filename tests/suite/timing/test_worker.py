"""A timing worker's responses, with a mock GPU clock."""

import pickle

import pytest

from lossbench.spec.cases import Case
from lossbench.spec.implementations import STOCK, UNASSIGNED
from lossbench.spec.options import Options
from lossbench.timing.requests import CheckRequest, OpenRequest, TimeRequest
from suite.helpers import make_faulty_implementation
from support import run_python

# The worker runs its own pytest session, so it needs a separate process.
PROGRAM = """
    import itertools, pickle, time, types
    from lossbench.spec.options import Options
    from lossbench.timing import machine, worker
    from lossbench.worker.frameworks import torch as adapter
    from lossbench.worker.runner import Runner

    on_cpu, ticks = adapter.make_tensor, itertools.count()
    adapter.make_tensor = lambda array, dtype, device: on_cpu(array, dtype, "cpu")
    adapter.synchronize = lambda: None
    adapter.copy = lambda source, target: time.sleep({flush}) if len(source) == 8 else None
    adapter.measure_peak_device_memory = lambda step: {peak}
    adapter.record_event = lambda: types.SimpleNamespace(
        at=(at := next(ticks)), synchronize=lambda: None,
        elapsed_time=lambda end: {milliseconds} * (end.at - at)
    )
    machine.FLUSH_ELEMENTS, worker.FLUSH_SECONDS = 8, 1
    found = []
    worker.serve_requests(Runner(adapter, Options()), pickle.loads({requests!r}), found.append)
    with open("records.pickle", "wb") as file:
        pickle.dump(found, file)
"""
PEAK, MILLISECONDS = 123, 7  # the mock's peak bytes, and time between two events
FLUSH = 0.02  # seconds per cache flush
ROWS, CLASSES = 4, 5


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    """By case: its record, and its sample from each of two rounds."""
    directory = tmp_path_factory.mktemp("pass")
    (case,) = Options().resolve_cases(
        [Case(loss="focal", framework="torch", shape=(ROWS, CLASSES))]
    )
    cases = {
        "gpu": case.to_case(implementation=STOCK, device="cuda"),
        "wrong": case.to_case(implementation=make_faulty_implementation("swapped_alpha")),
        "calibration": case.to_case(implementation=UNASSIGNED, device="cuda"),
    }
    requests = [CheckRequest(cases["gpu"]), CheckRequest(cases["wrong"])]
    requests += [
        kind(case) for kind in (OpenRequest, TimeRequest, TimeRequest) for case in cases.values()
    ]
    sent = pickle.dumps(requests)
    program = PROGRAM.format(peak=PEAK, milliseconds=MILLISECONDS, flush=FLUSH, requests=sent)
    run_python(program, cwd=directory, LOSSBENCH_SCRATCH=str(directory))
    exchanges = list(
        zip(requests, pickle.loads((directory / "records.pickle").read_bytes()), strict=True)
    )
    return {
        name: [response for request, response in exchanges if request.case == case and response]
        for name, case in cases.items()
    }


def test_gpu_sample_has_separate_host_and_device_times(responses):
    record, *samples = responses["gpu"]
    assert [sample.device_seconds for sample in samples] == [MILLISECONDS / 1000] * 2
    assert 0 < min(sample.seconds for sample in samples) < FLUSH
    assert (record.status, record.peak_memory) == ("pass", PEAK)
    assert [sample.device_seconds for sample in responses["calibration"]] == [None] * 2


def test_wrong_result_is_timed_and_marked(responses):
    record, sample, _ = responses["wrong"]
    assert sample.seconds > 0 and sample.device_seconds is None
    assert (record.status, record.grade) == ("fail", "wrong")


def test_bytes_count_each_input_and_output_once(responses):
    logits = labels = gradient = ROWS * CLASSES
    value = upstream = 1
    assert responses["wrong"][0].bytes == 4 * (logits + labels + value + upstream + gradient)
