"""The elementwise operations that a core may use, as C++. Their names are ATen's."""

from typing import NamedTuple

import torch


class Operation(NamedTuple):
    source: str
    cost: int = 1  # Roughly, in instructions
    rounds: bool = True  # Whether its result may need more bits than its arguments have


def _call(function: str, cost: int, arguments: int = 1) -> Operation:
    return Operation(f"{function}({', '.join(['{}'] * arguments)})", cost)


COMPARISONS = {
    name: Operation(f"{{}} {sign} {{}}")
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
}
# These take integers and booleans too.
ARITHMETIC = {
    "add": Operation("{} + {}"),
    "sub": Operation("{} - {}"),
    "mul": Operation("{} * {}"),
    "neg": Operation("-{}", 0, False),
    "maximum": Operation("maximum({}, {})", 3, False),
    "minimum": Operation("minimum({}, {})", 3, False),
    "bitwise_and": Operation("{} & {}"),
    "bitwise_or": Operation("{} | {}"),
    "bitwise_xor": Operation("{} ^ {}"),
}
FUNCTIONS = {
    "div": _call("divide", 12, 2),
    "sigmoid": _call("sigmoid", 8),
    "pow": _call("powf", 60, 2),
    "atan2": _call("atan2f", 50, 2),
    "fmod": _call("fmodf", 40, 2),
    "remainder": _call("floored_remainder", 45, 2),
    "copysign": _call("copysignf", 1, 2),
    "round": _call("rintf", 2),
    "abs": Operation("fabsf({})", 0, False),
    **{name: _call(f"{name}f", 2) for name in ("floor", "ceil", "trunc")},
    **{name: _call(f"{name}f", 8) for name in ("exp", "exp2", "sqrt", "rsqrt")},
    **{name: _call(f"{name}f", 20) for name in ("tanh", "expm1", "log", "log2", "log10", "log1p", "erf")},
    **{name: _call(f"{name}f", 40) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "erfc")},
    **{name: _call(f"{name}f", 40) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
}
OPERATIONS = {
    **COMPARISONS,
    **ARITHMETIC,
    **FUNCTIONS,
    "where": Operation("{} ? {} : {}", 1, False),
    "cast": Operation("{}"),
    "modulo": Operation("({0} % {1} + {1}) % {1}", 20),
    "rough_tanh": _call("fast_tanh", 2),  # To 11 bits
    # The power of two in whose units a magnitude is just under 2¹⁵, and its inverse
    "scale": Operation("Scale::to_fit(magnitude({})).down()", 4),
    "inverse_scale": Operation("Scale::to_fit(magnitude({})).up()", 4),
    "squash": _call("squash", 2),  # tanh, as exact as the kernel's products
}


class Type(NamedTuple):
    held: str
    stored: str
    read: str  # From the bits that were loaded
    write: str = "{}"
    rounded: str = "{}"
    write_in_run: str = "{}"


TYPES = {
    torch.float32: Type("float", "float", "__uint_as_float({})"),
    torch.float16: Type("float", "u16", "from_fp16({})", "to_fp16({})", "as_fp16({})", "Half<false>{{{}}}"),
    torch.bfloat16: Type("float", "u16", "from_bf16_bits({})", "to_bf16({})", "as_bf16({})", "Half<true>{{{}}}"),
    torch.bool: Type("bool", "u8", "{} != 0"),
    torch.uint8: Type("u8", "u8", "{}"),
    torch.int32: Type("int", "int", "{}"),
    torch.int64: Type("i64", "i64", "{}"),
}
