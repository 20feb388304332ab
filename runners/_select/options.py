"""Gives each --option to the families that declare it, and to users' creators that take it as a keyword."""

import ast
import contextlib
import difflib
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from ..._values import parse_bool, unknown_name
from ...factory._case import SIZES
from ...factory._family import Option
from .._core.comparison import Comparison
from .._core.runner import RNNRunner
from .registry import nn_runners

_FROM_THE_CASE = (*SIZES, "device", "dtype", "seed", "training")
_DEEPEST_CALL = 4
_WORDS = {"true": True, "false": False, "none": None}


def options_by_family(options: Sequence[str], families: Sequence[Sequence[RNNRunner]]) -> list[dict[str, Any]]:
    """From KEY=VALUE texts. Each family is given as its runners. Raises ValueError."""
    texts: dict[str, str] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise ValueError(f"--option {option!r} is not of the form KEY=VALUE")
        if texts.setdefault(key, text) != text:
            raise ValueError(f"option {key} is given twice, as {texts[key]!r} and {text!r}")
    values: list[dict[str, Any]] = [{} for _ in families]
    for key, text in sorted(texts.items()):
        for runners, own in zip(families, values, strict=True):
            if parse := _parser(key, runners):
                try:
                    own[key] = parse(text)
                except ValueError as error:
                    raise ValueError(f"option {key} is {text!r}; {error}") from error
        if not any(key in own for own in values):
            raise ValueError(_why_unknown(key, [runner for runners in families for runner in runners]))
    return values


def option_names(runners: Sequence[RNNRunner]) -> list[str]:
    """Those of any family, and those that these runners' creators name."""
    declared = [key for runner in [*nn_runners.values(), *runners] for key in runner.family.options]
    return list(dict.fromkeys([*declared, *(key for runner in runners for key in _keywords(runner.creator)[0])]))


def keywords_of(function: Callable[..., Any]) -> list[str]:
    return list(_keywords(function)[0])


def declared_by(runner: RNNRunner, options: Sequence[str]) -> tuple[dict[str, Option], dict[str, Any]]:
    """The options of its creator, whatever its family, and the values that KEY=VALUE texts give them."""
    runner = replace(runner, family=replace(runner.family, options={}))
    (values,) = options_by_family([text for text in options if takes(runner, text.partition("=")[0])], [[runner]])
    named = _keywords(runner.creator)[0]
    defaults = dict.fromkeys(values) | {key: one.default for key, one in named.items()}
    return {key: Option(one, _parser(key, [runner]) or _parse_literal) for key, one in defaults.items()}, values


def takes(runner: RNNRunner, key: str) -> bool:
    named, takes_any = _keywords(runner.creator)
    if key in runner.family.options or key in named:
        return True
    if not (takes_any and key.isidentifier()) or key in _FROM_THE_CASE:
        return False
    # A slip of the pen would be dropped there without a word.
    is_in_source = runner.source and re.search(rf"\b{key}\b".encode(), runner.source.read_bytes())
    return bool(is_in_source) or not difflib.get_close_matches(key, [*option_names([runner]), *SIZES], cutoff=0.75)


def option_texts(options: Mapping[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in options.items()]


def unreached(comparisons: Sequence[Comparison]) -> list[str]:
    """A notice for each option that some selected families lack, lest their rows be read as having it."""
    notices = []
    for key in dict.fromkeys(key for comparison in comparisons for key in comparison.case.options):
        if without := [comparison.family.name for comparison in comparisons if key not in comparison.case.options]:
            notices.append(f"option {key} does not apply to {_listed(without)}")
    return notices


def _why_unknown(key: str, selected: Sequence[RNNRunner]) -> str:
    if key in _FROM_THE_CASE:
        return f"{key} is no option; use --{'inference' if key == 'training' else key}"
    if key in ("input_size", "hidden_size") and any(runner.cell for runner in selected):
        return f"{key} is no option; use --{key.replace('_s', 'S')}"
    if owners := list(dict.fromkeys(one.family.name for one in nn_runners.values() if key in one.family.options)):
        whose = "its" if len(owners) == 1 else "their"
        return f"option {key} belongs to {_listed(owners)}, and none of {whose} runners is selected"
    return unknown_name("option", key, option_names(selected))


def _listed(families: list[str]) -> str:
    *others, last = families
    return f"the {', '.join(others)} and {last} families" if others else f"the {last} family"


def _parser(key: str, runners: Sequence[RNNRunner]) -> Callable[[str], Any] | None:
    """One for the whole family, so that the control, the oracle and the candidates get the same value."""
    if option := runners[0].family.options.get(key):
        return option.parse
    for parameter in filter(None, (_keywords(runner.creator)[0].get(key) for runner in runners)):
        kind = getattr(parameter.annotation, "__name__", parameter.annotation)
        parsers: dict[str, Callable[[str], Any]] = {
            "str": str,
            "bool": parse_bool,
            "float": _parse_float,
            "int": _parse_int,
        }
        if parse := parsers.get(type(parameter.default).__name__ if kind == "_empty" else str(kind)):
            return parse
    return _parse_literal if any(takes(runner, key) for runner in runners) else None


def _parse_float(text: str) -> float | None:
    if isinstance(value := _parse_literal(text), str | bool):
        raise ValueError("expected a number")
    return value if value is None else float(value)


def _parse_int(text: str) -> float | None:
    """A fraction stays one, as a default such as `scale=1` need not mean that only whole numbers will do."""
    if isinstance(value := _parse_literal(text), str):
        raise ValueError("expected a number")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_literal(text: str) -> Any:
    numerator, _, denominator = text.partition("/")
    for number in (lambda: int(text)), (lambda: float(text)), (lambda: float(numerator) / float(denominator)):
        with contextlib.suppress(ValueError, ZeroDivisionError):
            return number()
    return _WORDS.get(text.lower(), text)


def _keywords(creator: Any, given: int = 0, depth: int = 0) -> tuple[dict[str, inspect.Parameter], bool]:
    """The keywords that a user's function names after `given` arguments, and whether it may read any others.

    Most have `**others` only to ignore it or to pass it on, so this follows it through the source.
    """
    function, named = inspect.unwrap(getattr(creator, "func", creator)), {}
    if str(getattr(function, "__module__", "")).startswith("fastrnn."):
        return {}, False
    try:
        parameters = list(inspect.signature(creator).parameters.values())
        by_name = (one for one in parameters[given:] if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
        named = {one.name: one for one in by_name if one.name not in _FROM_THE_CASE}
        if not parameters or parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            return named, False
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == parameters[-1].name}
        scope = SimpleNamespace(**{**function.__globals__, **inspect.getclosurevars(function).nonlocals})
        takes_any = False
        for call in (node for node in nodes if isinstance(node, ast.Call) and depth < _DEEPEST_CALL):
            if passed_on := uses & {word.value for word in call.keywords if word.arg is None}:
                theirs, others = _keywords(attrgetter(ast.unparse(call.func))(scope), len(call.args), depth + 1)
                fixed = {word.arg for word in call.keywords}
                named = {key: one for key, one in theirs.items() if key not in fixed} | named
                uses, takes_any = uses - passed_on, takes_any or others
        return named, takes_any or bool(uses)
    except (AttributeError, OSError, SyntaxError, TypeError, ValueError):  # It has no signature, or no source.
        return named, True
