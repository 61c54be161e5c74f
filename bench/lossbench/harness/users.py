"""Start each of a user's losses in a worker, and prepare an `--impl` for a run."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import Cause, Failure, UsageError
from ..results.environment import WorkerInfo
from ..results.records import Record
from ..results.user import AnalysisRecord
from ..spec.calls import FormulaMode
from ..spec.cases import Case
from ..spec.catalog import FRAMEWORKS, LOSSES
from ..spec.implementations import COMPILED, STOCK, Implementation
from ..spec.options import Options
from ..spec.parameters import Parameters
from ..user_loss import discovery
from ..user_loss.adapters import USER_FRAMEWORKS
from ..user_loss.analysis import analyze_loss
from ..user_loss.batches import DEFAULT_SHAPE
from ..user_loss.call_inference import CallHints
from ..user_loss.defined_losses import compare_with_formula
from ..user_loss.equivalence import compare_pair, make_records
from ..user_loss.pairing import pair_inferred_calls
from ..user_loss.proxy import LossProxy, SendRequest
from ..worker.user_server import serve_user_loss
from .memory import check_memory_requirement
from .workers import PASSIVE_WAIT_ENVIRONMENT, WORKER_REQUIREMENTS, Job, WorkerClient, WorkerFailure

FORMULA_MODES: dict[Implementation, FormulaMode] = {STOCK: "eager", COMPILED: "compiled"}


class StartedLoss(NamedTuple):
    proxy: LossProxy
    client: WorkerClient


def _describe_missing_modules(framework: str, python: str, modules: Sequence[str]) -> Failure:
    distributions = {framework: USER_FRAMEWORKS[framework].distribution, **WORKER_REQUIREMENTS}
    packages = " ".join(distributions[module] for module in modules)
    return Failure(
        Cause.UNSUPPORTED,
        f"{', '.join(modules)} is not installed. Run `{shlex.quote(python)} -m pip install "
        f"{packages}`, or name an environment that has it with --python {framework}=PATH",
    )


def start_loss(
    spec: str, prepare: discovery.Prepare, options: Options, stack: ExitStack
) -> StartedLoss:
    """Start a worker for `spec` alone, so that two files of one name never meet."""
    clients: list[WorkerClient] = []

    def connect(framework: str) -> SendRequest:
        for previous in clients:
            previous.close()
        job = Job(framework, partial(serve_user_loss, spec), (), PASSIVE_WAIT_ENVIRONMENT)
        clients.append(client := WorkerClient(job, options))
        stack.callback(client.close)

        def send_request(*request: Any) -> Any:
            reply = client.request(request)
            if isinstance(reply, WorkerFailure) and reply.missing_modules:
                python = options.get_interpreters(framework)[0]
                return _describe_missing_modules(framework, python, reply.missing_modules)
            return reply

        return send_request

    def place_and_prepare(proxy: LossProxy) -> LossProxy | Failure:
        available = ("cpu", *proxy.description.worker.devices)
        device = next((each for each in options.devices if each in available), "cpu")
        dtype = "float64" if options.dtypes[:1] == ("float64",) else "float32"
        return prepare(replace(proxy, dtype=dtype, device=device))

    frameworks = options.frameworks or tuple(USER_FRAMEWORKS)
    proxy = discovery.find_framework(spec, frameworks, connect, place_and_prepare)
    return StartedLoss(proxy, clients[-1])


def start_losses(
    losses: Sequence[tuple[str, discovery.Prepare]], options: Options, stack: ExitStack
) -> list[StartedLoss]:
    """Start the workers in parallel, since importing a framework takes seconds."""
    pool = ThreadPoolExecutor()
    futures = [pool.submit(start_loss, *each, options, stack) for each in losses]
    pool.shutdown(wait=False)  # closing `stack` stops the workers, which ends the threads
    return [future.result() for future in futures]


@dataclass(frozen=True)
class UserLoss:
    """An `--impl` after its analysis."""

    implementation: Implementation  # with its call and its form
    framework: str
    reductions: tuple[str, ...]  # those that it can be called with
    loss: str | None  # None if none was named and no known formula matches
    parameters: Parameters
    records: Sequence[Record]  # of its analysis, and of its comparison with the first --impl
    worker: WorkerInfo
    sources: str = ""  # a digest of its code
    baselines: tuple[Implementation, ...] = ()  # of a `DefinedLoss`: what stock and compiled run

    @property
    def default_reduction(self) -> str:
        return "mean" if "mean" in self.reductions or not self.reductions else self.reductions[0]

    def supports_case(self, case: Case) -> bool:
        """It gets none of the suite's weights, and only the labels that its formula holds for."""
        call, form = self.implementation.call, self.implementation.form
        is_plain = case.framework == self.framework and case.mode is None and case.weights is None
        takes_soft = (call is None or call.labels == "soft") and (form is None or form.soft)
        has_reduction = case.reduction in self.reductions or not LOSSES[case.loss].has_labels
        has_labels = takes_soft or case.family != "mixup"
        return is_plain and case.loss == self.loss and has_reduction and has_labels


def analyze_user_loss(
    proxy: LossProxy, implementation: Implementation, options: Options
) -> UserLoss:
    analysis, plan = analyze_loss(proxy, options)
    implementation = replace(implementation, call=plan.call, form=plan.form)
    case = Case(
        loss=plan.loss or "", framework=proxy.framework, implementation=implementation, shape=(),
        parameters=plan.parameters, threads=options.threads,
    )  # fmt: skip
    has_failed = analysis.defects or not analysis.is_requested_loss
    record = AnalysisRecord(
        **case.get_axes(), status="fail" if has_failed else "pass", analysis=analysis
    )
    return UserLoss(
        implementation, proxy.framework, plan.reductions, plan.loss, plan.parameters, [record],
        proxy.description.worker, proxy.send_request("hash_sources"),
    )  # fmt: skip


def _add_formula_checks(
    user: UserLoss, proxy: LossProxy, command: str, options: Options
) -> UserLoss:
    """Give a `DefinedLoss` its own formula, eager and compiled, as reference or as baselines."""
    if command == "parity":
        records = list(user.records)
        for mode in list(FORMULA_MODES.values())[: 1 if options.preset == "quick" else 2]:
            records += make_records(
                *compare_with_formula(proxy, mode, options.seed), options.threads
            )
        return replace(user, records=records)
    if command != "bench" or len(options.impls) > 1:
        return user
    implementation = user.implementation
    assert implementation.call is not None
    call = replace(implementation.call, is_graded=implementation.form is not None)
    baselines = tuple(
        replace(
            baseline,
            form=implementation.form,
            call=replace(call, formula_mode=mode, formula_spec=implementation.name),
        )
        for baseline, mode in FORMULA_MODES.items()
    )
    # Without a known formula, it is timed on the inputs of BCE.
    return replace(
        user,
        implementation=replace(implementation, call=call),
        loss=user.loss or "bce",
        baselines=baselines,
    )


def load_user_losses(command: str, options: Options) -> list[UserLoss]:
    """Analyze each `--impl`, and compare each after the first with the first."""
    if not options.impls:
        return []
    shape = options.requested_shape
    check_memory_requirement([Case(loss="bce", shape=shape or DEFAULT_SHAPE)])
    hints = [
        CallHints({}, each.call.labels if each.call else None, shape) for each in options.impls
    ]
    preparers = [
        discovery.make_impl_preparer(each, options.parameters, options.impl_arguments)
        for each in hints
    ]
    with ExitStack() as stack:
        specs = [implementation.name for implementation in options.impls]
        started = start_losses(list(zip(specs, preparers, strict=True)), options, stack)
        proxies = [each.proxy for each in started]
        if unused := {*options.impl_arguments}.difference(*(p.passed_parameters for p in proxies)):
            raise UsageError(f"no --impl takes the --impl-arg {', '.join(sorted(unused))}")
        for proxy in proxies:
            if command != "parity" and proxy.framework not in FRAMEWORKS:
                raise UsageError(
                    f"{command} --impl takes Torch and Paddle losses, and {proxy.name} is in "
                    f"{proxy.framework}; `lossbench port` times it against another loss"
                )
        users = [
            analyze_user_loss(*each, options) for each in zip(proxies, options.impls, strict=True)
        ]
        for index, proxy in enumerate(proxies):
            if proxy.description.is_defined_loss:
                users[index] = _add_formula_checks(users[index], proxy, command, options)
        for index, proxy in enumerate(proxies[1:], 1):
            pair, sampler = pair_inferred_calls(proxies[0], proxy, hints[index], options.data)
            records = make_records(pair, compare_pair(pair, sampler, options.seed), options.threads)
            users[index] = replace(users[index], records=[*users[index].records, *records])
    return users
