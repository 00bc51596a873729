"""The settings of a benchmark, and the named sets of envs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxrl.config.fields import declared, setting
from jaxrl.planning.run_settings import LaunchSettings

_ATARI_57 = """
    Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling
    Boxing Breakout Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro
    FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull
    KungFuMaster MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong PrivateEye Qbert
    Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders StarGunner Surround Tennis
    TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge Zaxxon
"""


def _ids(names: str, suffix: str = "") -> list[str]:
    return [name + suffix for name in names.split()]


ENV_SETS = {
    "atari5": _ids("BattleZone DoubleDunk NameThisGame Phoenix Qbert", "-v5"),
    "atari57": _ids(_ATARI_57, "-v5"),
    "minatar": _ids("Asterix Breakout Freeway Seaquest SpaceInvaders", "-MinAtar"),
    "mujoco": _ids("Ant HalfCheetah Hopper Humanoid Walker2d", "-v4"),
    "classic": _ids("Acrobot-v1 CartPole-v1 MountainCar-v0"),
}
# The settings of `train` that a benchmark refuses, each with the reason.
NOT_TAKEN = {
    "sweep": "Give a run file for each variant",
    "stop_return": "Its runs all train to the end of their budget",
    **dict.fromkeys(["devices", *declared(LaunchSettings)], "Each run has one process and device"),
}


def with_sets_expanded(envs: Iterable[Any]) -> list[Any]:
    """Returns the envs, with the ids of each named set in its place."""
    return [x for env in envs for x in ENV_SETS.get(str(env).strip().lower(), [env])]


@dataclass(frozen=True)
class BenchmarkSettings:
    """Where a benchmark writes, and how it shares out its runs."""

    title = "Benchmark"
    out: str = setting("runs/benchmark", "the benchmark's folder", metavar="DIR", is_path=True)
    quiet: bool = setting(False, "show only warnings and errors")
    jobs: int | None = setting(
        None,
        "how many runs train at once. Default: one for each GPU, or as many as the cores and "
        "the memory hold",
        ge=1,
    )
    threads: int = setting(
        1, "the cores on which each run computes on a CPU. They decide its rounding", ge=1
    )
    seeds_per_run: int | None = setting(
        None,
        "the most seeds in one run's population. Default: on a CPU, as many as take 4M steps "
        "together, and on a GPU all. For envpool and Gymnasium envs it is 1, on a GPU only if they "
        "have images",
        ge=1,
    )
    wait: bool = setting(
        True, "wait for the runs that other launches are training, and take over any that stop"
    )
