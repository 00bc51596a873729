"""Names the groups of runs, so that a name means one algorithm on every env."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jaxrl.planning.population import as_text
from jaxrl.reports.runs import Group

Names = dict[Group, str]


def of(groups: Sequence[Group]) -> Names:
    """Returns a name for each group, which no other group on its env has.

    It is the algorithm's name. Groups that would share one get their folder added, or else the
    settings in which they differ, or else a number.
    """
    names = {group: group.algo for group in groups}
    rules: list[Callable[[list[list[Group]]], Names]] = [_folders, _settings, _numbers]
    for rule in rules:
        for by_env in list(_by_name_and_env(names)):
            names |= {x: f"{names[x]} {text}" for x, text in rule(by_env).items() if text}
    return names


def _by_name_and_env(names: Names) -> Iterator[list[list[Group]]]:
    found: dict[str, dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group, name in names.items():
        found[name][group.env].append(group)
    return (list(by_env.values()) for by_env in found.values())


def _folders(by_env: list[list[Group]]) -> Names:
    if all(len({x.origin for x in rivals}) == 1 for rivals in by_env):
        return {}
    return {x: f"({x.origin})" for rivals in by_env for x in rivals if x.origin}


def _settings(by_env: list[list[Group]]) -> Names:
    differing = sorted({name for rivals in by_env for name in _differing(rivals)})
    labels = [
        {x: " ".join(f"{name}={_value(x, name)}" for name in differing) for x in rivals}
        for rivals in by_env
    ]
    # Presets differ between envs. If each env has one choice that is its own, that is the preset.
    everywhere = set.intersection(*(set(of_env.values()) for of_env in labels))
    has_preset = all(len(set(of_env.values()) - everywhere) == 1 for of_env in labels)
    pairs = (pair for of_env in labels for pair in of_env.items())
    return {x: label for x, label in pairs if label in everywhere or not has_preset}


def _numbers(by_env: list[list[Group]]) -> Names:
    return {x: f"#{number}" for rivals in by_env for number, x in enumerate(rivals[1:], 2)}


def _differing(rivals: list[Group]) -> Iterator[str]:
    for name in {name for x in rivals for name in x.settings}:
        if len({_value(x, name) for x in rivals}) > 1:
            yield name


def _value(group: Group, name: str) -> str:
    return as_text(group.settings.get(name, group.defaults.get(name)))
