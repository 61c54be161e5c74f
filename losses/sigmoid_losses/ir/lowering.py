"""Lowering passes that the back ends share.

The fused log-sigmoid is here. With e = exp(−|z|), one exponential and one logarithm give

    σ(|z|) = 1 / (1 + e)      σ(−|z|) = e / (1 + e)      softplus(z) = max(z, 0) + log1p(e)

without overflow or cancellation. Interning shares e and log1p(e) among all uses of z and −z.
"""

from collections import Counter
from collections.abc import Sequence

from .expression import ONE, Expression, make_node, split_sign
from .primitives import are_complements, clamp, exp, log1p, relu, softplus, where
from .traversal import Rules, evaluate_graph, list_nodes, rebuild_node, rewrite_graph

# Constant exponents that become multiplications and a square root. Above 256, exp(γ·log base) is
# within the error bound of an integer exponent too.
UNROLLED_EXPONENTS = frozenset({*map(float, range(257)), *(integer + 0.5 for integer in range(8))})
TANH_SATURATION = 20.0  # tanh(20) rounds to 1 in float64


def _lower_power(base: Expression, exponent: Expression) -> Expression:
    is_unrolled = exponent.constant in UNROLLED_EXPONENTS
    if base.operation == "sigmoid" and not (is_unrolled and exponent.value >= 1):
        # From the logarithm, because a root can be a normal number where its base underflows.
        return exp(-exponent * softplus(-base.operands[0]))
    if (-exponent).constant in UNROLLED_EXPONENTS:
        return _lower_power(1.0 / base, -exponent) if exponent.value else ONE
    if not is_unrolled:
        return base**exponent
    integer, has_half = divmod(int(2 * exponent.value), 2)
    result = ONE
    for bit in f"{integer:b}":
        result = result * result * (base if bit == "1" else ONE)
    return result * make_node("sqrt", base) if has_half else result


def _lower_tanh(z: Expression) -> Expression:
    t = make_node("expm1", 2.0 * clamp(z, -TANH_SATURATION, TANH_SATURATION))
    return t / (t + 2.0)


def lower_compound_operations(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
    """Rewrite tanh, log_complement and the special cases of power in simpler operations."""
    rules: Rules = {
        "power": _lower_power,
        "tanh": _lower_tanh,
        "log_complement": lambda x, complement: -log1p(x * (1.0 / complement)),
    }
    return rewrite_graph(outputs, rules)


class SigmoidLowering:
    """Rewrites sigmoid, softplus and cross-entropy through exp(−|z|).

    Subclasses override the piecewise-linear parts with what is best for their back end.
    """

    def abs(self, z: Expression) -> Expression:
        return abs(z)

    def relu(self, z: Expression) -> Expression:
        return relu(z)

    def compute_hinge(self, z: Expression, left: Expression, right: Expression) -> Expression:
        """left·max(−z, 0) + right·max(z, 0)."""
        return where(z < 0.0, left, right) * self.abs(z)

    def compute_tail(self, z: Expression) -> Expression:
        return exp(-self.abs(split_sign(z)[1]))

    def sigmoid(self, z: Expression) -> Expression:
        is_negated, unsigned = split_sign(z)
        larger = 1.0 / (1.0 + self.compute_tail(z))
        pair = (self.compute_tail(z) * larger, larger)
        return where(unsigned < 0.0, *(pair[::-1] if is_negated else pair))

    def softplus(self, z: Expression) -> Expression:
        return self.relu(z) + log1p(self.compute_tail(z))

    def compute_cross_entropy(
        self, z: Expression, positive: Expression, negative: Expression
    ) -> Expression:
        if split_sign(z)[0]:
            return self.compute_cross_entropy(-z, negative, positive)
        total = ONE if are_complements(positive, negative) else positive + negative
        return total * log1p(self.compute_tail(z)) + self.compute_hinge(z, positive, negative)

    def lower_graph(self, outputs: Sequence[Expression]) -> tuple[Expression, ...]:
        rules: Rules = {
            "sigmoid": self.sigmoid,
            "softplus": self.softplus,
            "cross_entropy": self.compute_cross_entropy,
        }
        return rewrite_graph(lower_compound_operations(outputs), rules)


def remove_detach(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
    return rewrite_graph(outputs, {"detach": lambda x: x})


def remove_annotations(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
    return rewrite_graph(outputs, dict.fromkeys(("assume", "probability"), lambda x, *_: x))


def fuse_multiply_adds(outputs: Sequence[Expression]) -> tuple[Expression, ...]:
    """Replace each sum that has a product as a term by an explicit "fma" node.

    A compiler's own contraction depends on which outputs a kernel computes, so the forward and the
    backward kernel would round one gradient differently.
    """
    use_counts = Counter(each for node in list_nodes(outputs) for each in node.operands)

    def fuse_node(node: Expression, terms: list[Expression]) -> Expression:
        products = [index for index, term in enumerate(terms) if term.operation == "multiply"]
        if node.operation not in ("add", "subtract") or not products:
            return rebuild_node(node, terms)
        index = min(products, key=lambda index: use_counts[node.operands[index]])
        (a, b), addend = terms[index].operands, terms[1 - index]
        if node.operation == "subtract":
            a, addend = (-a, addend) if index == 1 else (a, -addend)
        return make_node("fma", a, b, addend)

    return tuple(evaluate_graph(outputs, fuse_node))
