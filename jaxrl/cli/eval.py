"""`jaxrl eval`."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.loggers.console import Console
from jaxrl.training.evaluation import EvaluationSettings, run_evaluation


def run(words: Sequence[str]) -> None:
    parser = Parser("jaxrl eval RUN [flags]", "Scores a policy on whole games, with raw rewards.")
    parser.add_policy()
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_settings(EvaluationSettings)
    given, console = parser.read(words), Console(quiet=False)
    as_json, policy, env = given.pop("json", False), given.pop("policy"), given.pop("env", None)
    result = run_evaluation(policy, env, given, console.say, console.warn)
    if as_json:
        found = {name: x for name, x in dataclasses.asdict(result).items() if x != {}}
        for values in found.get("info", {}).values():
            values[:] = [None if math.isnan(x) else x for x in values]
        print(json.dumps(found))
        return
    games = len(result.returns)
    print(
        f"return {result.mean:.7g} ± {result.std:.3g} over {games} episodes "
        f"(from {min(result.returns):.7g} to {max(result.returns):.7g})"
    )
    for key, values in (*result.info.items(), *result.player_returns.items()):
        known = [x for x in values if not math.isnan(x)]
        mean = f"{statistics.fmean(known):.7g}" if known else "missing"
        share = f" (reported in {len(known)} of {games} episodes)" if len(known) < games else ""
        print(f"{key} {mean}{share}")
