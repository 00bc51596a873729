"""`jaxrl eval`."""

import dataclasses
import json
import sys
from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.runs.policy_file import members
from jaxrl.training.evaluation import EvaluationSettings, evaluate


def run(words: Sequence[str]) -> None:
    parser = Parser("jaxrl eval RUN [flags]", "Scores a policy on whole games, with raw rewards.")
    parser.add_argument("policy", metavar="RUN", help="a run's folder, or a policy file")
    parser.add_argument("--env", metavar="ID", help="another env with the same spaces")
    parser.add_argument("--json", action="store_true", help="print mean, std, returns and lengths")
    parser.add_settings(EvaluationSettings)
    given = parser.read(words)
    as_json = given.pop("json", False)
    result = evaluate(**given)
    if "member" not in given:
        default, size = members(given["policy"])
        if size > 1:
            print(f"member {default} of {size}, the best; --member picks another", file=sys.stderr)
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(
            f"return {result.mean:.5g} ± {result.std:.3g} over {len(result.returns)} episodes "
            f"(from {min(result.returns):.5g} to {max(result.returns):.5g})"
        )
