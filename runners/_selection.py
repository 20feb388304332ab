"""From the names and options that a user gives to the runners and the case of each family."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..factory._case import Case
from ..factory._family import Family
from ._adoption import default_control, resolve
from ._registry import UnknownName, nn_runners
from ._runner import RNNRunner


@dataclass(frozen=True)
class Contest:
    """The runners of one family on one case, control first."""

    runners: list[RNNRunner]
    case: Case

    @property
    def control(self) -> RNNRunner:
        return self.runners[0]

    @property
    def family(self) -> Family:
        return self.control.family


def select(
    names: Sequence[str], implied: Sequence[str], controls: Sequence[str], options: Sequence[str], case: Case
) -> list[Contest]:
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
    contests = [
        Contest(runners, replace(case, options=_parse_options(family, settings)))
        for family, runners in by_family.items()
    ]
    named = {known[name].family for name in [*names, *controls]}
    for contest in contests:
        if contest.family in named and (objection := contest.family.objection(contest.case)):
            raise ValueError(objection)
    return contests


def unreached(contests: list[Contest]) -> list[str]:
    """A notice for each option that some selected families lack, lest their rows be read as having it."""
    notices = []
    for key in dict.fromkeys(key for contest in contests for key in contest.case.options):
        if without := [contest.family.name for contest in contests if key not in contest.case.options]:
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
            raise UnknownName("option", key, owners)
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
