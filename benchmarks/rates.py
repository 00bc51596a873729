"""Times runs of `jaxrl train` within a time limit, for `throughput.py` and `gpu_report.py`."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import processes
import report
from workloads import CARTPOLE

Result = dict[str, Any]
_PHASES = ("env", "act", "transfer", "rollout", "learn")
_KEPT = ("steps_per_second", "compile_seconds", "startup_seconds", "peak_bytes")
_ENDLESS = 10**6  # No run reaches this many iterations.
_MIN_SECONDS = 15  # No process starts with less time left.
_MAX_SECONDS = 150  # No process may take longer, beyond its time to train.


class Row(NamedTuple):
    """One run to time, which is a row of the table."""

    suite: str
    title: str
    settings: dict[str, Any]
    varies: str | None = None  # The title of the row from which it differs in one setting.
    iterations: int | None = None  # With None, it is stopped with Ctrl-C after some seconds.
    slack: float = 0  # The further seconds that a process gets, if its env compiles slowly.
    seconds: float = 0  # If it is stopped with Ctrl-C, it trains for at least this long.
    xla_options: dict[str, Any] | None = None

    def varied(self, title: str, **change: Any) -> "Row":
        """Returns a row that changes some settings, and is compared with this one."""
        changed = {"title": f"{self.title}, {title}", "settings": self.settings | change}
        return self._replace(**changed, varies=self.title)


def pong(num_envs: int) -> Row:
    sizes = {"num_envs": num_envs, "rollout_length": 16}
    return Row("atari", f"Pong, {num_envs} envs", {"env": "Pong-v5", **sizes})


def cheetah(num_envs: int) -> Row:
    settings = {"env": "HalfCheetah-v4", "num_envs": num_envs, "rollout_length": 64}
    return Row("mujoco", f"HalfCheetah, {num_envs} envs", settings)


def population(size: int) -> Row:
    seeds = {"seeds": f"0:{size}"} if size > 1 else {}
    return Row("populations", f"CartPole, {size:,} x 4 envs", CARTPOLE | seeds | {"num_envs": 4})


def jax_suites(on_cpu: bool) -> list[Row]:
    """Returns a row for Playground and one for Craftax. The presets give the other settings."""

    def row(backend: str, env: str, num_envs: int, rollout_length: int, **more: Any) -> Row:
        settings = {"env": env, "backend": backend, "num_envs": num_envs, **more}
        settings |= {"rollout_length": rollout_length, "minibatches": 8}
        return Row(backend, f"{env}, {num_envs:,} envs", settings, slack=150)

    craftax = ("Craftax-Classic-Symbolic-v1", 32) if on_cpu else ("Craftax-Symbolic-v1", 1024)
    return [
        row("playground", "CheetahRun", 32 if on_cpu else 2048, 32, env_kwargs={"impl": "jax"}),
        row("craftax", *craftax, 64),
    ]


def robots(on_cpu: bool) -> list[Row]:
    """Returns rows for Go1 on MJX and on Warp, which on a GPU have the preset's sizes."""
    num_envs = 32 if on_cpu else 8192
    settings = {"env": "Go1JoystickFlatTerrain", "backend": "playground", "num_envs": num_envs}
    settings |= {"rollout_length": 20}
    mjx = Row("playground", f"Go1, {num_envs:,} envs", settings, slack=150)
    return [mjx, mjx.varied("Warp", env_kwargs={"impl": "warp", "naconmax": 4 * num_envs})]


class Deadline:
    """Runs parts one by one. One that fails, hangs or comes too late is noted in `failures`."""

    def __init__(self, minutes: float) -> None:
        self.failures: dict[str, str] = {}
        self._began = time.monotonic()
        self._seconds = 60 * minutes

    @property
    def minutes_used(self) -> float:
        return (time.monotonic() - self._began) / 60

    def attempt(
        self, what: str, part: Callable[..., Result], *given: Any, slack: float = 0, **options: Any
    ) -> Result:
        """Calls `part` with a `limit` in seconds, and returns its result, or {} if it fails."""
        left = self._seconds - 60 * self.minutes_used
        try:
            if left < _MIN_SECONDS:
                raise processes.ChildError("no time was left")
            limit = _MAX_SECONDS + slack + options.get("seconds", 0)
            return part(*given, limit=min(left, limit), **options)
        except processes.ChildError as error:
            self.failures[what] = str(error)
            print(f"{what}: not measured: {error}", file=sys.stderr, flush=True)
            return {}


def measure(
    rows: Iterable[Row], seconds: float, deadline: Deadline, cache: Path | None = None
) -> Iterator[tuple[str, Result]]:
    """Yields the title and the result of each row that could be measured, as it ends."""
    alone: dict[str, float | None] = {}
    for row in rows:
        steps_per_iteration = row.settings["num_envs"] * row.settings["rollout_length"]
        sizes = {
            "steps": (row.iterations or _ENDLESS) * steps_per_iteration,
            "log_every": 10 * steps_per_iteration,
        }
        options = {"cache": cache, "slack": row.slack, "xla_options": row.xla_options}
        options["seconds"] = 0 if row.iterations else max(seconds, row.seconds)
        summary = deadline.attempt(row.title, processes.train, row.settings | sizes, **options)
        if not summary:
            continue
        print(f"{row.title}: {summary['steps_per_second']:,.0f} steps/s", file=sys.stderr)
        base = row.varies or row.title
        if row.suite != "populations" and base not in alone:
            names = ("env", "backend", "env_kwargs", "num_envs", "rollout_length")
            envs = {name: x for name, x in row.settings.items() if name in names}
            command = (
                sys.executable,
                "ceilings.py",
                "envs",
                [envs | {"steps": 64 * envs["num_envs"]}],
            )
            found = deadline.attempt(
                f"the envs of {base}", processes.script, *command, slack=row.slack
            )
            alone[base] = found["rates"][0] if found else None
        result = {
            "settings": row.settings,
            "env_loop": summary.get("env_loop"),
            "env_loop_reason": summary.get("env_loop_reason"),
            "envs_alone": alone.get(base),
            "shares": {name: x / summary["seconds"] for name, x in summary["seconds_in"].items()},
            "params_sha256": summary["members"][0]["params_sha256"] if row.iterations else None,
        }
        yield row.title, result | {name: summary[name] for name in _KEPT}


def plain_ppo(row: Row, result: Result, seconds: float, deadline: Deadline) -> Result:
    """Times the plain PPO on a population's row, for as many steps as jaxrl took in `seconds`."""
    members = int(row.settings.get("seeds", "0:1").partition(":")[2])
    per_iteration = row.settings["num_envs"] * row.settings["rollout_length"]
    steps = max(int(result["steps_per_second"] * seconds / members), 2 * per_iteration)
    settings = row.settings | {"members": members, "steps": steps}
    command = (sys.executable, "peers/run_plain_ppo.py", settings)
    return deadline.attempt(f"the plain PPO on {row.title}", processes.script, *command)


def table(rows: Sequence[Row], results: dict[str, Result]) -> str:
    head = ["Work", "Steps/s", "Of the envs alone", *map(str.title, _PHASES)]
    head += ["Start-up (s)", "Host peak (GB)"]

    def cells(row: Row) -> list[str]:
        result = results.get(row.title)
        if not result:
            return ["not measured", *["-"] * (len(head) - 2)]
        rate = result["steps_per_second"]
        alone = result["envs_alone"]
        shares = result["shares"]
        base = results.get(row.varies or "")
        return [
            f"{rate:,.0f}" + (f" ({rate / base['steps_per_second'] - 1:+.0%})" if base else ""),
            f"{rate / alone:.0%}" if alone else "-",
            *(f"{shares[name]:.0%}" if name in shares else "-" for name in _PHASES),
            f"{result['startup_seconds']:.1f}",
            f"{result['peak_bytes'] / 1e9:.1f}",
        ]

    def place(row: Row) -> tuple[Any, ...]:
        return row.suite, row.settings["num_envs"], len(row.settings.get("seeds", ""))

    return report.markdown(head, [[row.title, *cells(row)] for row in sorted(rows, key=place)])
