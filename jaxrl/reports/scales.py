"""The two scores of each env that a report maps to 0 and to 1."""

import functools
import math
import re
import tomllib
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxrl.envs.envpool.atari import parse_id
from jaxrl.errors import EnvError, UsageError, suggest
from jaxrl.loggers.console import Console
from jaxrl.reports import outside, random_policy
from jaxrl.reports.runs import Group

ENDS = ("random", "reference")


class End(NamedTuple):
    """A score at one end of an env's scale, and where it comes from."""

    score: float
    source: str


@functools.cache
def published() -> dict[str, Any]:
    """Returns the tables of `published.toml`."""
    return tomllib.loads(resources.files("jaxrl.reports").joinpath("published.toml").read_text())


def game_of(env: str) -> str | None:
    """Returns the game that an id names, if that is one of Atari's 57."""
    found = parse_id(env)
    return found.game if found and found.game in published()["atari"] else None


def match_envs(
    names: Collection[str], envs: Collection[str], path: Path, notes: list[str]
) -> dict[str, str]:
    """Maps the names in a user's file to envs, and notes those that fit none.

    Case does not matter, and an Atari game may have any of its ids or its bare name.
    """

    def key(name: str) -> str:
        return re.sub(r"[\s_*']", "", game_of(name) or name).lower()

    by_key = {key(env): env for env in envs}
    found = {x: x if x in envs else by_key[key(x)] for x in names if key(x) in by_key}
    if others := sorted(set(names) - found.keys()):
        hint = suggest(others[0], envs) if len(others) == 1 else ""
        notes.append(
            f"{path} has rows for envs without runs, which are unused: {', '.join(others)}.{hint}"
        )
    return found


def normalize(
    scores: pd.DataFrame,
    groups: Sequence[Group],
    file: str | None,
    trust: bool,
    console: Console,
    notes: list[str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Fills in the normalised scores, and the scores of the seeds that diverged.

    Args:
        scores: The table of scores.
        groups: The groups of the runs.
        file: The user's file of references, if any.
        trust: Whether envs of the user's own may be built.
        console: Says which env is being measured.
        notes: Receives a sentence on each env that lacks a proper scale.

    Returns:
        The filled table, and the rows of `references.csv`.
    """
    given = _read_given(Path(file), set(scores.env), notes) if file else {}
    scores = scores.assign(normalized=math.nan)
    ends = []
    for env, rows in scores[scores.score.notna() | (scores.status == "diverged")].groupby("env"):
        of_env = [group for group in groups if group.env == env and group.members]
        if not of_env:
            continue
        random = given.get((env, "random")) or _random(of_env, rows["first"], trust, console, notes)
        # As in a population's ranking, settings gain nothing by failing.
        lowest = pd.Series([*rows.score, random.score]).min()
        raw = rows.score.mask(rows.status == "diverged", lowest)
        reference = given.get((env, "reference")) or _reference(
            of_env, raw.groupby(rows.algo).mean()
        )
        scores.loc[rows.index, "score"] = raw
        if reference.score > random.score:
            scores.loc[rows.index, "normalized"] = (raw - random.score) / (
                reference.score - random.score
            )
        else:
            notes.append(
                f"The aggregates leave out {env}, whose reference ({reference.score:.6g}) is not "
                f"above a random policy's score ({random.score:.6g}). Give one with --references."
            )
        ends.append([env, random.score, reference.score, random.source, reference.source])
    return scores, pd.DataFrame(ends, columns=["env", *ENDS, "random_from", "reference_from"])


def _read_given(path: Path, envs: Collection[str], notes: list[str]) -> dict[tuple[str, str], End]:
    """Returns the ends that a file of references gives, by their env and column."""
    rows = outside.read_rows(path, ["env"], ENDS)
    env_of = match_envs({row["env"] for row in rows}, envs, path, notes)
    given = {}
    for row in (row for row in rows if row["env"] in env_of):
        for column in (column for column in ENDS if row[column] is not None):
            if (key := (env_of[row["env"]], column)) in given:
                raise UsageError(f"{path}, line {row['line']}: {key[0]} has a row already.")
            given[key] = End(row[column], path.name)
    return given


def _random(
    groups: Sequence[Group],
    first_returns: pd.Series,
    trust: bool,
    console: Console,
    notes: list[str],
) -> End:
    """Returns a random policy's score on the env of some groups.

    If the env cannot be run, the mean of `first_returns`, which the seeds logged, stands in.
    """
    env = groups[0].env
    if game := game_of(env):
        return End(published()["atari"][game]["random"], "published")
    group = min(groups, key=lambda x: (len(x.task), repr(x.settings)))
    try:
        with console.explaining(f"measuring a random policy on {env}"):
            score = random_policy.mean_return(group.config, trust)
        return End(score, f"measured over {random_policy.EPISODES} episodes")
    except (UsageError, EnvError) as error:
        cause = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        notes.append(
            f"No random policy was run on {env}: {cause}. The runs' first returns stand in for it. "
            f"Give its score with --references{'' if trust else ', or allow it with --trust'}."
        )
        return End(first_returns.mean(), "the runs' first returns")


def _reference(groups: Sequence[Group], means: pd.Series) -> End:
    """Returns the published score on the env of some groups, or else the best of the `means`."""
    env = groups[0].env
    if game := game_of(env):
        return End(published()["atari"][game]["human"], "human")
    for source, scores in published()["references"].items():
        if env in scores and not any(group.task for group in groups):
            return End(scores[env], source)
    if means.isna().all():
        return End(math.nan, "")
    return End(means.max(), f"the best mean here, by {means.idxmax()}")
