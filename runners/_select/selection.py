"""From the names and options that a user gives to the runners and the case of each family."""

import shlex
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..._values import unknown_name
from ...factory import lstm
from ...factory._case import Case
from ...factory._family import Family
from .._core.backends import RNN_LIBRARIES
from .._core.comparison import Comparison
from .._core.runner import RNNRunner
from .cells import cell_runners
from .loading import load_runner
from .options import option_texts, options_by_family, takes
from .own_family import BY_PATH, family_of
from .registry import BUILT_IN, REPLACEABLE, UnknownName, gives_way, nn_runners

_NO_CELLS: Mapping[str, RNNRunner] = {}


def select(
    names: Sequence[str],
    implied: Sequence[str],
    controls: Sequence[str],
    options: Sequence[str],
    case: Case,
    versus: str | None = None,
    cells: Sequence[str] = (),
) -> list[Comparison]:
    """Sizes that a family cannot take are an error if the user named one of its runners, not if it is only implied."""
    if "all" in names:
        names, implied = [name for name in names if name != "all"], [*nn_runners, *implied]
    of_cells = _load_cells(cells, options, case)
    # Naming some of a cell's runners leaves the others out.
    narrowed = {of_cells[name].family for name in names if name in of_cells}
    names = [*(name for name, runner in of_cells.items() if runner.family not in narrowed), *names]
    known = resolve([*implied, *names], controls, of_cells)
    implied = [name for name in implied if not any(_displaces(other, known[name]) for other in known.values())]
    known = {name: known[name] for name in [*controls, *implied, *names]}
    if versus is not None:
        known[versus] = _versus_runner(versus, known | of_cells)
        names = [*names, versus]
    chosen_controls: dict[Family, RNNRunner] = {}
    for runner in map(known.__getitem__, controls):
        if chosen_controls.setdefault(runner.family, runner) is not runner:
            other = chosen_controls[runner.family].name
            raise ValueError(f"--control names both {other} and {runner.name} for the {runner.family.name} family")

    by_family: dict[Family, list[RNNRunner]] = {}
    for runner in map(known.__getitem__, dict.fromkeys([*implied, *names, *controls])):
        control = chosen_controls.get(runner.family) or default_control(runner, of_cells)
        members = by_family.setdefault(runner.family, [control])
        if all((runner.name, runner.creator) != (member.name, member.creator) for member in members):
            members.append(runner)
    runner_names = [runner.name for members in by_family.values() for runner in members]
    for kind, given in ("runners", runner_names), ("families", [family.name for family in by_family]):
        if repeated := [name for name, count in Counter(given).items() if count > 1]:
            raise ValueError(f"two {kind} are named {repeated[0]!r}; give one a label, as in LABEL=FILE.py:CREATOR")

    families = sorted(
        by_family.values(), key=lambda runners: not versus or runners[0].family is not known[versus].family
    )
    comparisons = [
        Comparison(runners, replace(case, options=values), versus and known[versus].name)
        for runners, values in zip(families, options_by_family(options, families), strict=True)
    ]
    named = {known[name].family for name in [*names, *controls]}
    for comparison in comparisons:
        if comparison.family in named and (objection := comparison.family.objection(comparison.case)):
            raise ValueError(objection)
    return comparisons


def _displaces(own: RNNRunner, runner: RNNRunner) -> bool:
    """A newer family gives way whole if the user has taken its name, or its control's."""
    family = runner.family
    takes_family = own.family is not family and (own.family.name == family.name or own.name == family.control)
    return gives_way(runner) and (takes_family or bool(own.spec and own.name == runner.name))


def _load_cells(specs: Sequence[str], options: Sequence[str], case: Case) -> dict[str, RNNRunner]:
    """Their runners, by name."""
    runners: dict[str, RNNRunner] = {}
    for spec in dict.fromkeys(specs):
        own = cell_runners(spec, options, case)
        others = [one for one in [*nn_runners.values(), *runners.values()] if isinstance(one, RNNRunner)]
        taken = {"all", *(name for one in others if not gives_way(one) for name in (one.name, one.family.name))}
        if clash := sorted(taken & {runner.name for runner in own}):
            raise ValueError(f"--cell {spec}: the name {clash[0]!r} is taken; write it as LABEL=FILE.py:NAME")
        runners |= {runner.name: runner for runner in own}
    return runners


def _versus_runner(name: str, selected: Mapping[str, RNNRunner]) -> RNNRunner:
    """A selected runner, by its label or its creator, or else one more. A further creator is its own reference."""
    labelled = {runner.name: runner for runner in selected.values()}
    if runner := selected.get(name) or labelled.get(name):
        return runner
    if ":" not in name and name not in nn_runners and not name.endswith(".py"):
        raise ValueError(f"--versus: {unknown_name('runner', name, [*labelled, *nn_runners])}")
    runner = resolve([], [name])[name]
    return next(
        (one for one in selected.values() if runner.spec and one.spec and one.creator is runner.creator), runner
    )


def resolve(
    names: Sequence[str], controls: Sequence[str], of_cells: Mapping[str, RNNRunner] = _NO_CELLS
) -> dict[str, RNNRunner]:
    """Each name's runner. A user's creator joins its control's family; as a control, it gets its own."""
    known = ChainMap(dict(of_cells), nn_runners)
    # Loading comes first, since a file may register runners.
    specs = [name for name in dict.fromkeys([*controls, *names]) if ":" in name and name not in known]
    loaded = {spec: load_runner(spec) for spec in specs}
    for name, entry in nn_runners.items():
        if not isinstance(entry, RNNRunner):
            raise ValueError(f"nn_runners[{name!r}] is a {type(entry).__name__}; expected an RNNRunner")
    for name in [*controls, *names]:
        if name.endswith(".py") and name not in known:
            raise ValueError(f"{name} names no creator; write {name}:CREATOR")
        if name not in known and name not in loaded:
            raise UnknownName(unknown_name("runner", name, known))
    runners = {name: known[name] for name in [*controls, *names] if name not in loaded}
    paired = _pairs(loaded, names, controls)
    for spec, runner in loaded.items():
        if runner.family is not lstm.FAMILY:
            runners[spec] = runner
        elif spec in controls:
            runners[spec] = with_own_family(runner)
        else:
            control = runners[paired.get(spec, controls[0])] if controls else nn_runners["cudnn"]
            runners[spec] = in_family_of(control, runner)
    return runners


def _pairs(loaded: Mapping[str, RNNRunner], names: Sequence[str], controls: Sequence[str]) -> dict[str, str]:
    """The control of each of the user's runners, where several controls are the user's."""
    own_controls, own = ([spec for spec in specs if spec in loaded] for specs in (controls, dict.fromkeys(names)))
    if len(set(own_controls)) < 2:
        return {}
    unplaced = [spec for spec in own if spec not in controls and loaded[spec].family is lstm.FAMILY]
    for runners in unplaced, own:
        if len(runners) == len(own_controls):
            return dict(zip(runners, own_controls, strict=True))
    if own and not unplaced:  # Each is a control itself, or declares its family.
        return {}
    raise ValueError(
        f"--control names {len(own_controls)} creators of yours and --rnns {len(unplaced)}; "
        "give one control for all, or one for each runner, in the same order"
    )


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
        domains=control.domains if runner.domains is None else runner.domains,
        unverifiable=runner.unverifiable or (BUILT_IN[family.control].unverifiable if relatives else None),
    )


def default_control(runner: RNNRunner, of_cells: Mapping[str, RNNRunner] = _NO_CELLS) -> RNNRunner:
    family = runner.family
    if runner.cell:
        return of_cells[family.control]
    if family.control == runner.name:
        return runner
    if family.control not in nn_runners:
        raise ValueError(
            f"the {family.name} family's control is an {unknown_name('runner', family.control, nn_runners)}"
        )
    control = nn_runners[family.control]
    return BUILT_IN[family.control] if gives_way(runner) and control.family is not family else control


def repeat_command(comparison: Comparison, runner: RNNRunner, regime: str, flags: Sequence[str]) -> str:
    """For a runner that only a script knows, the flags to give that script."""
    case, control = comparison.case, comparison.control
    words = ["--rnns", runner.spec or runner.name, "--control", control.spec or control.name, "--regime", regime]
    words += ["--device", str(case.device), "--dtype", case.precision, "--seed", str(case.seed)]
    words += [word for size in comparison.family.sizes for word in (f"--{size}", str(getattr(case, size)))]
    options = {key: value for key, value in case.options.items() if takes(runner, key) or takes(control, key)}
    words += [word for option in option_texts(options) for word in ("--option", option)]
    # argparse would take a name that starts with a hyphen for a flag.
    for place in 3, 1:
        if words[place].startswith("-"):
            words[place - 1 : place + 1] = ["=".join(words[place - 1 : place + 1])]
    if cell := runner.cell or control.cell:
        words[:0] = [f"--cell={cell}"] if cell.startswith("-") else ["--cell", cell]
    is_built_in = runner.name in BUILT_IN and (runner.name not in REPLACEABLE or gives_way(runner))
    is_loadable = runner.spec or runner.cell or is_built_in
    return ("python -m fastrnn.test " if is_loadable else "give test.main ") + shlex.join([*words, *flags])
