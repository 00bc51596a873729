"""`jaxrl eval`."""

import dataclasses
import json
import statistics
from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.training.console import Console
from jaxrl.training.evaluation import EvaluationSettings, score


def run(words: Sequence[str]) -> None:
    parser = Parser("jaxrl eval RUN [flags]", "Scores a policy on whole games, with raw rewards.")
    parser.add_policy()
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_settings(EvaluationSettings)
    given, console = parser.read(words), Console(quiet=False)
    as_json, policy, env = given.pop("json", False), given.pop("policy"), given.pop("env", None)
    result = score(policy, env, given, console.say, console.warn)
    if as_json:
        print(json.dumps({name: x for name, x in dataclasses.asdict(result).items() if x != {}}))
        return
    print(
        f"return {result.mean:.5g} ± {result.std:.3g} over {len(result.returns)} episodes "
        f"(from {min(result.returns):.5g} to {max(result.returns):.5g})"
    )
    for key, values in (*result.info.items(), *result.player_returns.items()):
        print(f"{key} {statistics.fmean(values):.5g}")
