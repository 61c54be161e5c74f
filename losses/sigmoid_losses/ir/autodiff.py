"""Forward-mode differentiation of an expression graph.

Sigmoid, softplus and cross-entropy have their own rules, in terms of σ(z) and σ(−z), so a derived
gradient is as accurate on saturated logits as the value is. `expression.py` defines each
operation. Nodes are interned, so `is` tests structural equality.
"""

from collections.abc import Sequence

from .expression import BOOLEAN_OPERATIONS, ONE, TINY, ZERO, Expression, split_sign
from .lowering import UNROLLED_EXPONENTS
from .primitives import are_complements, assume_range, equal, exp, log, sigmoid, softplus, where
from .ranges import TINY_BOUND, infer_range
from .traversal import evaluate_graph, list_nodes


def differentiate_graph(outputs: Sequence[Expression], wrt: Expression) -> tuple[Expression, ...]:
    """Return the derivative of each of `outputs` with respect to the node `wrt`."""

    def differentiate_node(node: Expression, tangents: list[Expression]) -> Expression:
        if node is wrt:
            return ONE
        if node.operation in (*BOOLEAN_OPERATIONS, "detach") or set(tangents) <= {ZERO}:
            return ZERO
        return _apply_chain_rule(node, *tangents)

    return tuple(evaluate_graph(outputs, differentiate_node))


def _apply_chain_rule(
    node: Expression, da: Expression, db: Expression = ZERO, dc: Expression = ZERO
) -> Expression:
    """Return the derivative of `node`, given the derivatives of its operands a, b and c."""
    a, b, c = (*node.operands, ZERO, ZERO)[:3]
    match node.operation:
        case "assume" | "probability":
            return da
        case "add":
            return add_terms(da, db)
        case "subtract":
            return add_terms(da, -db)
        case "multiply":
            return da * b + a * db
        case "divide":
            return (da - node * db) / b
        case "negative":
            return -da
        case "abs":
            return where(a < 0.0, -da, where(a > 0.0, da, 0.0))
        case "relu":
            return where(a > 0.0, da, 0.0)
        case "where":
            return where(a, db, dc)
        case "exp":
            return da * node
        case "expm1":
            return da * exp(a)
        case "log":
            return da / a
        case "log1p":
            return da / (1.0 + a)
        case "log_complement":
            return -da * (1.0 / b)
        case "tanh":
            return 4.0 * da * _differentiate_sigmoid(2.0 * a)
        case "sigmoid":
            return da * _differentiate_sigmoid(a)
        case "softplus":
            return da * sigmoid(a)
        case "cross_entropy":
            return da * (c * sigmoid(a) - b * sigmoid(-a)) + db * softplus(-a) + dc * softplus(a)
        case "power":
            return _differentiate_power(node, da, db)
    raise NotImplementedError(f"no derivative rule for operation {node.operation!r}")


def _differentiate_sigmoid(z: Expression) -> Expression:
    """Return σ(z)·σ(−z), as the same node for z and −z."""
    _, unsigned = split_sign(z)
    return sigmoid(unsigned) * sigmoid(-unsigned)


def _differentiate_power(
    node: Expression, d_base: Expression, d_exponent: Expression
) -> Expression:
    base, exponent = node.operands
    if base.operation == "sigmoid":  # d σ(z)^γ = σ(z)^γ·(γ·σ(−z)·dz + log σ(z)·dγ)
        (z,) = base.operands
        if (dz := _remove_factor(d_base, _differentiate_sigmoid(z))) is not None:
            return (exponent * (dz * sigmoid(-z)) - d_exponent * softplus(-z)) * node
    if exponent.constant in UNROLLED_EXPONENTS and exponent.value >= 1:
        return exponent * d_base * base ** (exponent - 1.0)
    # base^(exponent−1) is unbounded near 0, but d_base / base is bounded on saturated logits.
    divisor = where(abs(base) < TINY, 1.0, base)
    if (base_range := infer_range(base)).low >= 0:
        divisor = assume_range(divisor, TINY_BOUND, max(base_range.high, 1.0))
    by_base = exponent * node * (d_base / divisor)
    if any(each.operation == "tensor" for each in list_nodes([exponent])):  # it may contain a 1
        by_base = where(equal(exponent, 1.0), d_base, by_base)
    return by_base + d_exponent * node * log(divisor)


def _remove_factor(term: Expression, factor: Expression) -> Expression | None:
    """Return u if `term` is u·factor."""
    is_negated, product = split_sign(term)
    if term is ZERO:
        return ZERO
    if product is factor:
        cofactor = ONE
    elif product.operation == "multiply" and factor in product.operands:
        first, second = product.operands
        cofactor = second if first is factor else first
    else:
        return None
    return -cofactor if is_negated else cofactor


def add_terms(a: Expression, b: Expression) -> Expression:
    """Return `a + b`, with a common factor taken out: u·f + v·f = (u + v)·f."""
    (is_a_negated, left), (is_b_negated, right) = split_sign(a), split_sign(b)
    if is_a_negated == is_b_negated and are_complements(left, right):
        return -ONE if is_a_negated else ONE
    if left.operation == right.operation == "multiply":
        for factor in reversed(left.operands):
            u, v = _remove_factor(a, factor), _remove_factor(b, factor)
            if u is not None and v is not None:
                return add_terms(u, v) * factor
    return a + b


def multiply_term(term: Expression, weight: Expression) -> Expression:
    """Return `term * weight` with the last factor of `term` outermost, for `add_terms` to find."""
    is_negated, product = split_sign(term)
    if product.operation != "multiply":
        return term * weight
    first, last = product.operands
    return (-first if is_negated else first) * weight * last
