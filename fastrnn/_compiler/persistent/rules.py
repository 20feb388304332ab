"""ATen's elementwise operations and reductions, in a core's terms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ...ops._rnn.generated.core import Value, apply, literal
from ...ops._rnn.generated.operations import ARITHMETIC, COMPARISONS, FUNCTIONS, TYPES
from .. import internals
from ..passes import graphs
from ..passes.graphs import name, spec

REDUCTIONS = "sum", "mean", "amax", "amin", "var", "std", "var_mean", "std_mean", "linalg_vector_norm"
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0, "full": "fill_value", "fill": "value", "scalar_tensor": "s"}


def options(node: Node) -> dict[str, Any]:
    return {argument.name: value for argument, value in internals.bound_arguments(node)}


def filling(node: Node) -> float | None:
    """The number in each element, if it is known."""
    kind = name(node).removeprefix("new_").removesuffix("_like")
    found = options(node)[_FILLS[kind]] if isinstance(_FILLS.get(kind), str) else _FILLS.get(kind)  # type: ignore[index]
    found = node.args[0] if node.target is torch.tensor else found
    return found if isinstance(found, int | float) and spec(node).dtype in TYPES else None


def is_elementwise(node: Node) -> bool:
    if name(node) not in _RULES or not all(map(_suits, (node, *node.all_input_nodes))):
        return False
    given = options(node)
    if given.get("rounding_mode") or given.get("decimals") or any(isinstance(x, complex) for x in given.values()):
        return False
    if name(node) in _CASTS:
        return spec(node).device == spec(node.all_input_nodes[0]).device
    is_modulo = node.target is graphs.aten.remainder.Scalar and given["other"] != 0
    return spec(node).dtype.is_floating_point or name(node) not in FUNCTIONS or is_modulo


def is_reduction(node: Node) -> bool:
    if name(node) not in REDUCTIONS or not _suits(node.args[0]) or len(node.all_input_nodes) > 1:
        return False
    given = options(node)
    dtypes = {spec(given["self"]).dtype, given.get("dtype") or torch.float32}
    is_floating = all(dtype.is_floating_point and dtype in TYPES for dtype in dtypes)
    # The backward of a maximum counts its ties.
    return (is_floating or (name(node) == "sum" and dtypes == {torch.bool, torch.float32})) and (
        given.get("ord", 2) in (1, 2) and "unbiased" not in given
    )


def _suits(node: object) -> bool:
    return isinstance(node, Node) and graphs.is_tensor(node) and spec(node).dtype in TYPES


def elementwise(node: Node, value_of: Callable[[Node], Value]) -> Value:
    dtype, given = spec(node).dtype, options(node)
    if name(node) in COMPARISONS:
        examples = [
            torch.empty([1] * len(spec(x).shape), dtype=spec(x).dtype, device="meta") if isinstance(x, Node) else x
            for x in given.values()
        ]
        dtype = torch.result_type(*examples)

    def operand(key: str, x: Any) -> Any:
        if not isinstance(x, Node):
            return x
        return value_of(x) if key in ("condition", "mask") or name(node) in _OF_ANY_TYPE else value_of(x).to(dtype)

    return _RULES[name(node)](dtype, *(operand(*item) for item in given.items()))


def _number(x: Any, dtype: torch.dtype) -> Value:
    """Arithmetic takes a Python number unrounded."""
    return x if isinstance(x, Value) else literal(x, torch.float32 if dtype.is_floating_point else dtype)


def _plain(op: str, dtype: torch.dtype, *operands: Any) -> Value:
    count = {**ARITHMETIC, **FUNCTIONS}[op].source.count("{}")
    return apply(op, *(_number(x, dtype) for x in operands[:count]), dtype=dtype)


def _exact(op: str, dtype: torch.dtype, *operands: Any) -> Value:
    return apply(op, *(_number(x, dtype).to(dtype) for x in operands))


def _add(op: str, dtype: torch.dtype, a: Any, b: Any, alpha: float = 1) -> Value:
    a, b = _number(a, dtype), _number(b, dtype)
    if alpha != 1:
        b = apply("mul", b, alpha, dtype=_number(0, dtype).dtype)
    # The backward of slices is a sum of mostly zeros.
    for zero, other in [(b, a), (a, b)][: 1 + (op == "add")]:
        if zero.op == "literal" and zero.detail == 0:
            return other.to(dtype)
    return apply(op, a, b, dtype=dtype)


def _divide(dtype: torch.dtype, a: Any, b: Any, *_: Any) -> Value:
    if isinstance(b, Value) or not 1e-30 < abs(b) < 1e30:
        return _plain("div", dtype, a, b)
    return _plain("mul", dtype, a, 1 / b)  # As PyTorch's own kernel does


def _power(dtype: torch.dtype, base: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or exponent not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return _plain("pow", dtype, base, exponent)
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    power: Value = math.prod([base.to(torch.float32)] * (int(abs(exponent)) - 1), start=base.to(torch.float32))
    return (power if exponent > 0 else apply("div", 1, power)).to(dtype)


def _clamp(dtype: torch.dtype, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _exact("maximum", dtype, x, low)
    return x if high is None else _exact("minimum", dtype, x, high)


def _where(dtype: torch.dtype, condition: Value, a: Any, b: Any) -> Value:
    return apply("where", condition, _number(a, dtype).to(dtype), _number(b, dtype).to(dtype))


def _sign(dtype: torch.dtype, x: Value) -> Value:
    return _where(dtype, apply("gt", x, 0), 1, _where(dtype, apply("lt", x, 0), -1, 0))


def _logical(op: str, _: torch.dtype, a: Value, b: Value) -> Value:
    return apply(f"bitwise_{op}", a.to(torch.bool), b.to(torch.bool))


_CASTS = "_to_copy", "convert_element_type"
_OF_ANY_TYPE = "logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf"
_RULES: dict[str, Callable[..., Value]] = {
    **{op: functools.partial(_plain, op) for op in (*ARITHMETIC, *FUNCTIONS)},
    **{op: functools.partial(_exact, op) for op in (*COMPARISONS, "maximum", "minimum")},
    **{op: functools.partial(_add, op) for op in ("add", "sub")},
    **{f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor")},
    **dict.fromkeys((*_CASTS, "conj_physical"), lambda dtype, x, *_: x),
    **dict.fromkeys(("sign", "sgn"), _sign),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda dtype, x, high: _clamp(dtype, x, None, high),
    "relu": lambda dtype, x: _clamp(dtype, x, 0),
    "rsub": lambda dtype, a, b, alpha: _add("sub", dtype, b, a, alpha),
    "div": _divide,
    "reciprocal": lambda dtype, x: _plain("div", dtype, 1, x),
    "remainder": lambda dtype, a, b: (
        _plain("remainder", dtype, a, b) if dtype.is_floating_point else apply("modulo", a, b)
    ),
    "pow": _power,
    "tanh": lambda dtype, x: apply("tanh" if dtype == torch.float32 else "rough_tanh", x),
    "where": _where,
    "masked_fill": lambda dtype, x, mask, value: _where(dtype, mask, value, x),
    "logical_not": lambda _, x: apply("eq", x, 0),
    "bitwise_not": lambda dtype, x: apply("bitwise_xor", x, -1),
    "isnan": lambda _, x: apply("ne", x, x),
    "isinf": lambda _, x: apply("eq", apply("abs", x.to(torch.float32)), math.inf),
}

# Given a kind of Reduction and its terms, this returns the results.
Reduce = Callable[[str, Sequence[Value]], Sequence[Value]]


def reduction(node: Node, terms: Sequence[Value], count: int, reduce: Reduce) -> Sequence[Value]:
    """Its results in float32. The terms have `count` elements in all."""
    kind, given, terms = name(node), options(node), [term.to(torch.float32) for term in terms]
    if kind in ("sum", "mean"):
        (total,) = reduce("sum", terms)
        return [total * (1 / count) if kind == "mean" else total]
    if kind == "amax":
        return reduce("max", terms)
    if kind == "amin":
        return [apply("neg", *reduce("max", [apply("neg", term) for term in terms]))]
    if kind == "linalg_vector_norm":
        (total,) = reduce("sum", [term * term if given["ord"] == 2 else apply("abs", term) for term in terms])
        return [apply("sqrt", total) if given["ord"] == 2 else total]
    mean, spread = reduce("moments", terms)
    freedom = max(0, count - (1 if given["correction"] is None else given["correction"]))
    variance = _divide(torch.float32, spread, freedom)
    return [apply("sqrt", variance) if kind.startswith("std") else variance, mean]
