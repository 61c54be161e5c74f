"""`lossbench parity`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ..errors import Failure
from ..harness.environment import count_usable_cores
from ..harness.memory import check_memory_requirement
from ..harness.session import Session
from ..harness.users import UserLoss
from ..harness.workers import PASSIVE_WAIT_ENVIRONMENT
from ..results.parity import AccuracyRecord, ArgumentsRecord
from ..results.records import Record, all_records_pass, filter_by_type
from ..results.user import ComparisonRecord
from ..results.verdict import is_passing
from ..spec.calls import Call, Labels
from ..spec.cases import Case, count_elements
from ..spec.catalog import FRAMEWORKS, LOSSES
from ..spec.implementations import COMPILED, Implementation
from ..spec.inputs import MAX_BLOCK_ELEMENTS
from ..spec.invalid_calls import INVALID_CALLS
from ..spec.options import Options
from ..user_loss.batches import DEFAULT_SHAPE
from . import pairs, worker
from .configurations import list_configurations, should_compile
from .worker import Check, Outcome


def run_parity(options: Options, labels: Labels | None = None) -> bool | None:
    """Write parity.json, and return whether every check passed.

    Returns None if the only `--impl` has no defect, and no known formula to be graded against.
    """
    if labels:
        impls = tuple(replace(i, call=Call(labels=labels)) for i in options.impls)
        options = replace(options, impls=impls)
    session = Session[Record]("parity", options, {"preset": options.preset})
    analysis_records = [record for user in session.users for record in user.records]
    session.add_records(*analysis_records)
    pending = plan_checks(session)
    check_memory_requirement(pending, worker_count=2)
    groups = defaultdict(list)
    for check in pending:
        groups[check.to_configuration()].append(check)

    # Resume whole configurations, because comparing needs all of their outputs at once.
    done = {record.get_key() for record in session.resumed_records}
    kept = {
        c.to_case()
        for group in groups.values()
        if all(c.get_key() in done for c in group)
        for c in group
    }
    session.add_records(*(record for record in session.resumed_records if record.to_case() in kept))
    outcomes: dict[Check, Outcome] = {}

    def record_outcome(check: Check, outcome: Outcome | Failure) -> None:
        if isinstance(outcome, Failure):
            outcome = Outcome([check.with_failure(outcome)], {})
        outcomes[check] = outcome
        group = groups[check.to_configuration()]
        if all(member in outcomes for member in group):
            finished = {member: outcomes.pop(member) for member in group}
            session.add_records(
                *(strip_unsupported_examples(r) for each in finished.values() for r in each.records)
            )
            graded = {
                member.to_case(): finished[member]
                for member in filter_by_type(AccuracyRecord, group)
            }
            session.add_records(*pairs.compare_outcomes(graded, options))

    todo = []
    for check in pending:
        if check.to_case() in kept:
            continue
        if failure := session.get_unavailable_failure(check):
            record_outcome(check, failure)
        else:
            todo.append(check)
    jobs = session.make_jobs(worker.serve_requests, todo, environment=PASSIVE_WAIT_ENVIRONMENT)
    with session.run_jobs(pending, jobs, max_workers=min(2, count_usable_cores())) as stream:
        for _, check, outcome in stream:
            record_outcome(check, outcome)
    records = session.records.values()
    is_ungraded = len(session.users) == 1 and session.users[0].loss is None
    is_ungraded &= not filter_by_type(ComparisonRecord, analysis_records)
    if is_ungraded and is_passing(analysis_records, strict=False):
        return None
    return all_records_pass(r for r in records if not r.implementation.is_user_defined) and all(
        is_passing([r for r in records if r.implementation == impl], options.strict)
        for impl in options.impls
    )


def plan_checks(session: Session[Record]) -> list[Check]:
    return list(
        dict.fromkeys([*_plan_accuracy_checks(session), *_plan_invalid_call_checks(session)])
    )


def _depends_on_class_index(implementation: Implementation) -> bool:
    """Return whether an element's loss depends on its index in the row."""
    call, form = implementation.call, implementation.form
    return bool(call and call.labels == "indices") or bool(form and form.by_class)


def strip_unsupported_examples(record: Record) -> Record:
    """Drop the example or reproducer if a constant input with dense labels cannot show it."""
    call = record.implementation.call
    if isinstance(record, AccuracyRecord) and _depends_on_class_index(record.implementation):
        return replace(record, example=None, got=None, expected=None, reproducer=None)
    has_template = record.framework in FRAMEWORKS and (call is None or call.is_plain)
    if isinstance(record, (AccuracyRecord, ArgumentsRecord)) and not has_template:
        return replace(record, reproducer=None)
    return record


def _is_applicable(user: UserLoss, configuration: Case, rank: int) -> bool:
    """A convention in terms of rows and classes says nothing of logits with other axes."""
    call, form = user.implementation.call or Call(), user.implementation.form
    by_rows = bool(form and {"rows", "classes"} & {*form.divisors.values()})
    by_rows = by_rows and not LOSSES[configuration.loss].reduces_rows
    if form and configuration.direction == "labels" and not form.is_smooth_in_labels:
        return False
    if (
        form
        and not count_elements(configuration)
        and {"rows", "classes", "positives"} & {*form.divisors.values()}
    ):
        return False
    if _depends_on_class_index(user.implementation):
        if (
            count_elements(configuration) > MAX_BLOCK_ELEMENTS and configuration.family != "data"
        ):  # made of tiles
            return False
    elif call.is_plain and not by_rows:
        return True
    return len(configuration.shape) == rank and (
        call.is_plain or configuration.direction != "labels"
    )


def _iterate_plans(session: Session[Record]) -> Iterator[tuple[Options, UserLoss | None]]:
    """Yield the run's options or, for each user's loss, the options for its fitted formula."""
    options = session.options
    if not session.users:
        yield options, None
    for user in session.users:
        classes = (user.implementation.call or Call()).class_count
        fixed_shapes = ((DEFAULT_SHAPE[0], classes),) if classes and not options.data else ()
        # The grades are of losses on logits: a probability in float32 has already lost its tail.
        takes_probabilities = (user.implementation.call or Call()).probabilities
        if user.loss and user.reductions and not takes_probabilities:
            found = {"losses": (user.loss,), "parameters": user.parameters}
            yield replace(options, **found, shapes=options.shapes or fixed_shapes), user  # type: ignore[arg-type]


def _select_implementations(options: Options, user: UserLoss | None) -> list[Implementation]:
    """With a user's loss, built-in implementations run only if they are requested."""
    if user is None:
        return list(options.selected_implementations)
    return [user.implementation, *options.implementations]


def _plan_accuracy_checks(session: Session[Record]) -> Iterator[Check]:
    for options, user in _iterate_plans(session):
        rank = len(options.requested_shape or DEFAULT_SHAPE)
        for configuration in list_configurations(options, user.reductions if user else ()):
            if user and not _is_applicable(user, configuration, rank):
                continue
            compiles = should_compile(configuration, options)
            selected = [
                i for i in _select_implementations(options, user) if i != COMPILED or compiles
            ]
            yield from map(
                AccuracyRecord.make_pending, session.expand_cases(configuration, selected)
            )


def _plan_invalid_call_checks(session: Session[Record]) -> Iterator[Check]:
    """Yield a check of each invalid call for each implementation."""
    for options, user in _iterate_plans(session):
        eager = [i for i in _select_implementations(options, user) if i != COMPILED]
        width = (options.requested_shape or (7,))[-1]
        for loss in filter(lambda name: LOSSES[name].has_labels, options.elementwise_losses):
            shape = (5 if width == 3 else 3, width)
            (small,) = options.resolve_cases([Case(loss=loss, shape=shape, direction="forward")])
            for name, invalid_call in INVALID_CALLS.items():
                for case in session.expand_cases(small, eager):
                    call = case.implementation.call
                    reaches = not call or (
                        call.is_plain and (call.any_reduction or not invalid_call.reduction)
                    )
                    if reaches and invalid_call.applies_to(case):
                        yield ArgumentsRecord.make_pending(case, mistake=name)
