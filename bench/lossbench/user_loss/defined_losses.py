"""Check a `sigmoid_losses.define_loss` loss against its own formula, run eagerly and compiled."""

from dataclasses import replace

import numpy as np

from ..results.user import CauseKind, Comparison, Family, Verdict
from ..spec.calls import FormulaMode
from .batches import SyntheticSampler, generate_batches
from .causes import explain_differences
from .comparison import LossPair
from .equivalence import PairResult
from .proxy import LossProxy
from .reproducers import summarize_call


@np.errstate(all="ignore")
def compare_with_formula(
    proxy: LossProxy, mode: FormulaMode, seed: int
) -> tuple[LossPair, PairResult]:
    """Compare the kernel, as new, with the undecorated formula in `mode`, as old."""
    formula = replace(
        proxy.with_call(formula_mode=mode),
        name=f"{proxy.name}.formula ({mode})",
        description=proxy.description._replace(import_code=None),
    )
    sampler = SyntheticSampler(proxy.call, default_shape=(37, proxy.call.class_count or 61))
    batches = generate_batches(sampler, seed)
    pair = LossPair(formula, proxy, ("float64", "float32"))
    if mode == "compiled":  # each shape, layout and dtype costs a compilation
        pair = replace(pair, dtypes=("float32",))
        batches = [
            b
            for b in batches
            if b.shape == sampler.shapes[-2] and b.family is not Family.TRANSPOSED
        ]
    comparisons = pair.compare_all(batches)
    causes = explain_differences(pair, sampler, comparisons)
    # The kernel computes a stable rewrite of the formula, which as written may overflow.
    overflows = [each for each in causes if (each.kind, each.side) == (CauseKind.NOT_FINITE, "old")]
    causes = [each for each in causes if each not in overflows]
    is_compared = any(each.is_compared for each in comparisons)
    if not is_compared:  # such as without a C++ compiler
        causes, overflows = [], causes
    verdict = Verdict.SAME if is_compared else Verdict.INCONCLUSIVE
    comparison = Comparison(
        verdict=Verdict.DIFFERENT if causes else verdict,
        causes=tuple(causes),
        observations=tuple(overflows),
        untested=(),
        old_call=replace(
            summarize_call(proxy), name=formula.name, expression=f"{mode} formula", defaults={}
        ),
        new_call=summarize_call(proxy),
        batch_count=len(batches),
        dtypes=pair.dtypes,
    )
    return pair, PairResult(comparison, comparisons)
