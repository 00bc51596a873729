"""`jaxrl train`, and the scripts that preset it."""

import sys
from collections.abc import Sequence
from typing import Any

from jaxrl.algorithms import ALGORITHMS
from jaxrl.cli.flags import Parser
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.training.api import train
from jaxrl.training.request import is_file_name
from jaxrl.training.run_settings import LaunchSettings, OutputSettings, RunSettings

CLASSES = (OutputSettings, RunSettings, EnvSettings, *ALGORITHMS.values(), LaunchSettings)
_DEFAULTS = "The preset of the env's family overrides the defaults in brackets."


def run(words: Sequence[str]) -> None:
    usage = "jaxrl train ALGO ENV [flags], or jaxrl train FILE [--algo ALGO] [flags]"
    parser = Parser(usage, f"Trains an algorithm on an env. {_DEFAULTS}")
    parser.add_argument(
        "source", metavar="ALGO", help=f"{', '.join(ALGORITHMS)}, or a TOML, YAML or JSON file"
    )
    parser.add_argument("--algo", metavar="ALGO", help="which of a file's algorithms to train")
    parser.add_argument(
        "env_id", metavar="ENV", nargs="?", help="an id from `jaxrl envs`, or file.py:Name"
    )
    given = _with_flags(parser).read(words)
    if "env_id" in given and "env" in given:
        parser.error("the env is given twice")
    if "env_id" in given:
        given["env"] = given.pop("env_id")
    source = given.pop("source")
    if "algo" in given and not is_file_name(source):
        parser.error("the algorithm is given twice")
    train(**given | ({"file": source} if "algo" in given else {"algo": source}))


def run_experiment(algo: str, env: str, defaults: dict[str, Any], words: Sequence[str]) -> None:
    usage = f"python {sys.argv[0].replace('%', '%%')} [--env ID] [flags]"
    parser = Parser(usage, f"Trains {algo} on {env}, or on another --env. {_DEFAULTS}")
    train(algo, **{"env": env, **defaults, **_with_flags(parser).read(words)})


def _with_flags(parser: Parser) -> Parser:
    parser.add_argument("--env", metavar="ID", help="the env, in place of the script's or file's")
    parser.add_settings(*CLASSES)
    return parser
