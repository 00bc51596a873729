"""The command `jaxrl export`."""

from collections.abc import Sequence

from jaxrl.cli.flags import POLICY_HELP, Parser
from jaxrl.exporting.command import ExportSettings, run_export
from jaxrl.loggers.console import Console


def run(words: Sequence[str]) -> None:
    parser = Parser(
        "jaxrl export RUN --onnx FILE [flags]",
        "Writes a policy, with its normalisers and its scaling of actions, as one ONNX file.",
    )
    parser.add_argument("policy", metavar="RUN", help=POLICY_HELP)
    parser.add_settings(ExportSettings)
    given = parser.read(words)
    run_export(given.pop("policy"), given, Console(quiet=False))
