"""Reads the arguments of each command but `train`, and runs it.

Each command imports its own code when it runs, so that it does not wait for that of the others.
"""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from jaxrl.cli.flags import POLICY_HELP, Parser
from jaxrl.config.fields import declared
from jaxrl.errors import UsageError
from jaxrl.loggers.console import Console

_RUNS_HELP = "a run, or a folder that holds runs at any depth"


def resume_command(words: Sequence[str]) -> None:
    from jaxrl.planning.run_settings import LaunchSettings
    from jaxrl.training.api import resume

    parser = Parser("jaxrl resume RUN [flags]", "Continues a run from its latest checkpoint.")
    parser.add_argument("path", metavar="RUN", help="the run's folder")
    parser.add_argument("--steps", metavar="N", help="a new budget of env steps, for the whole run")
    parser.add_argument("--devices", metavar="N|all", help="a new number of devices on each host")
    parser.add_argument(
        "--env-loop", metavar="compiled|stepwise", help="a new way to step the envs"
    )
    parser.add_argument(
        "--trust",
        action="store_true",
        help="allow the code, programs and paths that the run's config names",
    )
    for flag in ("--callbacks", "--loggers"):
        parser.add_argument(
            flag,
            nargs="+",
            action="extend",
            metavar="FILE.py:NAME",
            help=f"replace the run's {flag.removeprefix('--')}; none removes them",
        )
    again = parser.add_argument_group("The run's own code, options and data, named again")
    for name in ("algo", "env", "backend", "encoder", "network", "optimizer"):
        again.add_argument(f"--{name}", metavar="FILE.py:NAME")
    again.add_argument("--expert", metavar="PATH|ID")
    for name in ("wrapper", "loss-terms", "reward-transforms", "curriculum"):
        again.add_argument(f"--{name}", nargs="+", action="extend", metavar="NAME")
    for name in ("env-kwargs", "eval-env-kwargs", "reset-options", "eval-reset-options"):
        again.add_argument(f"--{name}", nargs="+", action="extend", metavar="NAME=VALUE")
    parser.add_argument(
        "--no-exact-resume",
        dest="exact_resume",
        action="store_false",
        help="start new episodes, instead of restoring the envs by replaying the run's actions",
    )
    parser.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    parser.add_settings(LaunchSettings)
    # Which schedules there are depends on the run's algorithm, and `resume` checks their names.
    _, unknown = parser.read_known(words)
    for flag in {word.partition("=")[0] for word in unknown}:
        if flag.startswith("--") and flag.endswith("-schedule"):
            again.add_argument(flag)
        elif flag.startswith("--"):
            raise UsageError(
                f"unknown flag {flag}. A resume changes only what `jaxrl resume --help` lists. For "
                "other settings, start a new run with --init-from."
            )
    resume(**parser.read(words))


def eval_command(words: Sequence[str]) -> None:
    from jaxrl.evaluation.evaluate import EvaluationSettings, run_evaluation

    parser = Parser(
        "jaxrl eval RUN [flags]", "Evaluates a policy on whole episodes, with raw rewards."
    )
    parser.add_policy()
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_settings(EvaluationSettings)
    arguments = parser.read(words)
    console = Console(quiet=False)
    as_json = arguments.pop("json", False)
    policy = arguments.pop("policy")
    env = arguments.pop("env", None)
    result = run_evaluation(policy, env, arguments, console.say, console.warn)
    if as_json:
        found = {name: x for name, x in dataclasses.asdict(result).items() if x != {}}
        for values in found.get("info", {}).values():
            values[:] = [None if math.isnan(x) else x for x in values]
        print(json.dumps(found))
        return
    episodes = len(result.returns)
    print(
        f"return {result.mean:.7g} ± {result.std:.3g} over {episodes} episodes "
        f"(from {min(result.returns):.7g} to {max(result.returns):.7g})"
    )
    for key, values in (*result.info.items(), *result.player_returns.items()):
        reported = [x for x in values if not math.isnan(x)]
        mean = f"{statistics.fmean(reported):.7g}" if reported else "missing"
        share = ""
        if len(reported) < episodes:
            share = f" (reported in {len(reported)} of {episodes} episodes)"
        print(f"{key} {mean}{share}")


def plot_command(words: Sequence[str]) -> None:
    from jaxrl.reports.plot import PlotSettings, plot

    parser = Parser(
        "jaxrl plot RUN... [flags]", "Plots the learning curves of finished or live runs."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=_RUNS_HELP)
    parser.add_settings(PlotSettings)
    arguments = parser.read(words)
    plot(arguments.pop("runs"), arguments, Console(quiet=False))


def report_command(words: Sequence[str]) -> None:
    from jaxrl.reports.command import ReportSettings, report

    parser = Parser(
        "jaxrl report FOLDER... [flags]",
        "Compares algorithms over envs and seeds, in tables and figures with intervals.",
    )
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help=_RUNS_HELP)
    parser.add_settings(ReportSettings)
    arguments = parser.read(words)
    report(*arguments.pop("folders"), **arguments)


def record_command(words: Sequence[str]) -> None:
    from jaxrl.reports.recording import RecordSettings, record

    usage = "jaxrl record RUN [--video FILE] [--dataset FILE] [flags]"
    parser = Parser(usage, "Saves a policy's episodes as a video, as a dataset, or as both.")
    parser.add_policy()
    parser.add_settings(RecordSettings)
    arguments = parser.read(words)
    record(arguments.pop("policy"), arguments.pop("env", None), arguments, Console(quiet=False))


def export_command(words: Sequence[str]) -> None:
    from jaxrl.exporting.command import ExportSettings, run_export

    parser = Parser(
        "jaxrl export RUN --onnx FILE [flags]",
        "Writes a policy, with its normalisers and its scaling of actions, as one ONNX file.",
    )
    parser.add_argument("policy", metavar="RUN", help=POLICY_HELP)
    parser.add_settings(ExportSettings)
    arguments = parser.read(words)
    run_export(arguments.pop("policy"), arguments, Console(quiet=False))


def tune_command(words: Sequence[str]) -> None:
    from jaxrl.cli.train import read_arguments
    from jaxrl.tuning.command import tune
    from jaxrl.tuning.settings import TuneSettings

    usage = "jaxrl tune ALGO ENV [--search NAME=RANGE ...] [flags], or jaxrl tune FILE [flags]"
    purpose = "Searches for the settings that score highest. The same command resumes a study."
    tune(**read_arguments(words, usage, purpose, TuneSettings))


def envs_command(words: Sequence[str]) -> None:
    from jaxrl.envs import lookup
    from jaxrl.envs.env_settings import EnvSettings

    parser = Parser("jaxrl envs [TEXT]", "Lists each env's id, back end and family.")
    parser.add_argument(
        "text",
        nargs="?",
        default="",
        metavar="TEXT",
        help="list only ids or families that contain it",
    )
    parser.add_argument("--backend", metavar="SUITE", help="list only the envs of this suite")
    arguments = parser.read(words)
    if "backend" in arguments:
        arguments["backend"] = declared(EnvSettings)["backend"].parse(arguments["backend"])
    # `find` knows the old Atari ids, and offers the nearest ids for anything else.
    found = lookup.search(**arguments) or [lookup.find(arguments["text"], arguments.get("backend"))]
    width = max(len(env.id) for env in found)
    for env in found:
        print(f"{env.id:{width}}  {env.backend_name:9}  {env.family}")
