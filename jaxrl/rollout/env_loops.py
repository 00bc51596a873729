"""Chooses between the compiled and the stepwise loop for a host env."""

from jaxrl.core.env import HostEnv
from jaxrl.errors import UsageError
from jaxrl.rollout.compiled import CompiledCollector
from jaxrl.rollout.host import HostCollector
from jaxrl.rollout.stepwise import StepwiseCollector
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import DeviceMesh

# The platforms on which the compiled loop has been measured to be the faster one.
_COMPILED_BY_DEFAULT = ("cpu",)


def for_training(env: HostEnv, mesh: DeviceMesh) -> type[HostCollector]:
    """Returns the loop that the env asks for, or else the faster one on these devices."""
    if env.env_loop == "compiled" and mesh.size > 1:
        raise UsageError(
            f"env_loop = 'compiled' runs on one device, and this run has {mesh.size}. Leave "
            "env_loop out, or use stepwise."
        )
    by_default = mesh.size == 1 and xla.platform() in _COMPILED_BY_DEFAULT
    compiled = env.env_loop == "compiled" if env.env_loop else by_default
    return CompiledCollector if compiled else StepwiseCollector


def for_evaluation(env: HostEnv) -> type[HostCollector]:
    """Returns the stepwise loop, unless the env asks for the compiled one.

    Each evaluation builds new envs, and usually ends before compiling for them has paid off.
    """
    return CompiledCollector if env.env_loop == "compiled" else StepwiseCollector
