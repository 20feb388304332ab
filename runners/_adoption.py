"""Gives users' runners their families."""

from collections.abc import Sequence
from dataclasses import replace

from ..factory import lstm
from ._loading import load_runner
from ._own_family import BY_PATH, family_of
from ._registry import BUILT_IN, UnknownName, get_nn_runners, nn_runners
from ._runner import RNNRunner

_RNN_LIBRARIES = ("cuDNN", "oneDNN", "MIOpen")


def resolve(names: Sequence[str], controls: Sequence[str]) -> dict[str, RNNRunner]:
    """Each name's runner. A user's creator takes after the first control; as a control, it founds a family."""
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
            runners[spec] = founding(runner)
        else:
            runners[spec] = taking_after(runners[controls[0]] if controls else nn_runners["cudnn"], runner)
    return runners


def founding(control: RNNRunner) -> RNNRunner:
    return replace(control, family=family_of(control.creator, control.name), layout=BY_PATH)


def taking_after(control: RNNRunner, runner: RNNRunner) -> RNNRunner:
    """Nothing is known of its algorithm, so it gets all of the family's yardsticks beside its own."""
    family = control.family
    relatives = [other for other in BUILT_IN.values() if other.family is family]
    of_library = tuple(BUILT_IN[family.control].yardsticks or ()) if relatives else ()
    return replace(
        runner,
        family=family,
        layout=control.layout if runner.layout == RNNRunner("", runner.creator).layout else runner.layout,
        yardsticks=(*family.yardsticks, *(runner.yardsticks or ())),
        yardsticks_for=(lambda backend, case: of_library if backend in _RNN_LIBRARIES else ()) if of_library else None,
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
            f"the {family.name} family's control is an {UnknownName('runner', family.control, nn_runners)}"
        )
    return nn_runners[family.control]
