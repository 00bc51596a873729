"""The command `jaxrl tune`."""

from collections.abc import Sequence

from jaxrl.cli.train import read_arguments
from jaxrl.tuning.command import tune
from jaxrl.tuning.settings import TuneSettings


def run(words: Sequence[str]) -> None:
    usage = "jaxrl tune ALGO ENV [--search NAME=RANGE ...] [flags], or jaxrl tune FILE [flags]"
    purpose = "Searches for the settings that score highest. The same command resumes a study."
    tune(**read_arguments(words, usage, purpose, TuneSettings))
