"""The command `jaxrl record`."""

from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.loggers.console import Console
from jaxrl.reports.recording import RecordSettings, record


def run(words: Sequence[str]) -> None:
    usage = "jaxrl record RUN [--video FILE] [--dataset FILE] [flags]"
    parser = Parser(usage, "Saves a policy's episodes as a video, as a dataset, or as both.")
    parser.add_policy()
    parser.add_settings(RecordSettings)
    given = parser.read(words)
    record(given.pop("policy"), given.pop("env", None), given, Console(quiet=False))
