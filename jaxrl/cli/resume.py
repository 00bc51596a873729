"""`jaxrl resume`."""

from collections.abc import Sequence

from jaxrl.cli.flags import Parser
from jaxrl.training.launch import resume


def run(words: Sequence[str]) -> None:
    parser = Parser("jaxrl resume RUN [--steps N]", "Carries on from a run's latest checkpoint.")
    parser.add_argument("path", metavar="RUN", help="the run's folder")
    parser.add_argument("--steps", metavar="N", help="a new total budget")
    parser.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    resume(**parser.read(words))
