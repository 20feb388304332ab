"""From the names and options that a user gives to the runners and the case of each family."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..._values import unknown_name
from ...factory import lstm
from ...factory._case import Case
from ...factory._family import Family
from .._core.backends import RNN_LIBRARIES
from .._core.comparison import Comparison
from .._core.runner import RNNRunner
from .loading import load_runner
from .own_family import BY_PATH, family_of
from .registry import BUILT_IN, get_nn_runners, nn_runners


def select(
    names: Sequence[str], implied: Sequence[str], controls: Sequence[str], options: Sequence[str], case: Case
) -> list[Comparison]:
    """Sizes that a family cannot take are an error if the user named one of its runners, not if it is only implied."""
    if "all" in names:
        names, implied = [name for name in names if name != "all"], [*nn_runners, *implied]
    known = resolve([*implied, *names], controls)
    chosen_controls: dict[Family, RNNRunner] = {}
    for runner in map(known.__getitem__, controls):
        if chosen_controls.setdefault(runner.family, runner) is not runner:
            other = chosen_controls[runner.family].name
            raise ValueError(f"--control names both {other} and {runner.name} for the {runner.family.name} family")

    by_family: dict[Family, list[RNNRunner]] = {}
    for runner in map(known.__getitem__, dict.fromkeys([*implied, *names, *controls])):
        members = by_family.setdefault(runner.family, [chosen_controls.get(runner.family) or default_control(runner)])
        if all((runner.name, runner.creator) != (member.name, member.creator) for member in members):
            members.append(runner)
    for name, count in Counter(runner.name for members in by_family.values() for runner in members).items():
        if count > 1:
            raise ValueError(f"two runners are named {name!r}; give one a label, as in LABEL=FILE.py:CREATOR")

    settings = _split_options(options, list(by_family))
    comparisons = [
        Comparison(runners, replace(case, options=_parse_options(family, settings)))
        for family, runners in by_family.items()
    ]
    named = {known[name].family for name in [*names, *controls]}
    for comparison in comparisons:
        if comparison.family in named and (objection := comparison.family.objection(comparison.case)):
            raise ValueError(objection)
    return comparisons


def unreached(comparisons: list[Comparison]) -> list[str]:
    """A notice for each option that some selected families lack, lest their rows be read as having it."""
    notices = []
    for key in dict.fromkeys(key for comparison in comparisons for key in comparison.case.options):
        if without := [comparison.family.name for comparison in comparisons if key not in comparison.case.options]:
            notices.append(f"option {key} does not apply to {_listed(without)}")
    return notices


def _listed(families: list[str]) -> str:
    *others, last = families
    return f"the {', '.join(others)} and {last} families" if others else f"the {last} family"


def _split_options(options: Sequence[str], families: list[Family]) -> dict[str, str]:
    owners: dict[str, list[str]] = {}
    for family in dict.fromkeys([*(runner.family for runner in nn_runners.values()), *families]):
        for key in family.options:
            owners.setdefault(key, []).append(family.name)
    settings: dict[str, str] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise ValueError(f"--option {option!r} is not of the form KEY=VALUE")
        if key not in owners:
            raise ValueError(unknown_name("option", key, owners))
        if not any(key in family.options for family in families):
            whose = "its" if len(owners[key]) == 1 else "their"
            raise ValueError(f"option {key} belongs to {_listed(owners[key])}, and none of {whose} runners is selected")
        if settings.setdefault(key, text) != text:
            raise ValueError(f"option {key} is given twice, as {settings[key]!r} and {text!r}")
    return settings


def _parse_options(family: Family, settings: dict[str, str]) -> dict[str, object]:
    values = {}
    for key in sorted(settings.keys() & family.options.keys()):
        try:
            values[key] = family.options[key].parse(settings[key])
        except ValueError as error:
            raise ValueError(f"option {key} is {settings[key]!r}; {error}") from error
    return values


def resolve(names: Sequence[str], controls: Sequence[str]) -> dict[str, RNNRunner]:
    """Each name's runner. A user's creator joins the first control's family; as a control, it gets its own."""
    # Loading comes first, since a file may register runners.
    specs = [name for name in dict.fromkeys([*controls, *names]) if ":" in name and name not in nn_runners]
    loaded = {spec: load_runner(spec) for spec in specs}
    for name, entry in nn_runners.items():
        if not isinstance(entry, RNNRunner):
            raise ValueError(f"nn_runners[{name!r}] is a {type(entry).__name__}; expected an RNNRunner")
    for name in [*controls, *names]:
        if name.endswith(".py") and name not in nn_runners:
            raise ValueError(f"{name} names no creator; write {name}:CREATOR")
    runners = {name: get_nn_runners(name)[0] for name in [*controls, *names] if name not in loaded}
    for spec, runner in loaded.items():
        if runner.family is not lstm.FAMILY:
            runners[spec] = runner
        elif spec in controls:
            runners[spec] = with_own_family(runner)
        else:
            runners[spec] = in_family_of(runners[controls[0]] if controls else nn_runners["cudnn"], runner)
    return runners


def with_own_family(control: RNNRunner) -> RNNRunner:
    return replace(control, family=family_of(control.creator, control.name), layout=BY_PATH)


def in_family_of(control: RNNRunner, runner: RNNRunner) -> RNNRunner:
    """Nothing is known of its algorithm, so it gets all of the family's yardsticks beside its own."""
    family = control.family
    relatives = [other for other in BUILT_IN.values() if other.family is family]
    of_library = tuple(BUILT_IN[family.control].yardsticks or ()) if relatives else ()
    return replace(
        runner,
        family=family,
        layout=control.layout if runner.layout == RNNRunner("", runner.creator).layout else runner.layout,
        yardsticks=(*family.yardsticks, *(runner.yardsticks or ())),
        yardsticks_for=(lambda backend, case: of_library if backend in RNN_LIBRARIES.values() else ())
        if of_library
        else None,
        uses_tf32=runner.uses_tf32 and (not relatives or any(other.uses_tf32 for other in relatives)),
        truncates=True,
        unverifiable=runner.unverifiable or (BUILT_IN[family.control].unverifiable if relatives else None),
    )


def default_control(runner: RNNRunner) -> RNNRunner:
    family = runner.family
    if family.control == runner.name:
        return runner
    if family.control not in nn_runners:
        raise ValueError(
            f"the {family.name} family's control is an {unknown_name('runner', family.control, nn_runners)}"
        )
    return nn_runners[family.control]


def repeat_command(comparison: Comparison, runner: RNNRunner, regime: str, flags: Sequence[str]) -> str:
    """For a runner that only a script knows, the flags to give that script."""
    case, control = comparison.case, comparison.control
    words = ["--rnns", runner.spec or runner.name, "--control", control.spec or control.name, "--regime", regime]
    words += ["--device", str(case.device), "--dtype", case.precision, "--seed", str(case.seed)]
    words += [word for size in comparison.family.sizes for word in (f"--{size}", str(getattr(case, size)))]
    words += [word for key, value in case.options.items() for word in ("--option", f"{key}={value}")]
    # argparse would take a name that starts with a hyphen for a flag.
    for place in 3, 1:
        if words[place].startswith("-"):
            words[place - 1 : place + 1] = ["=".join(words[place - 1 : place + 1])]
    is_loadable = runner.spec or runner.name in BUILT_IN
    return ("python -m fastrnn.test " if is_loadable else "give test.main ") + shlex.join([*words, *flags])
