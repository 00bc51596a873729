"""A saved policy that says what it would have done in another policy's place."""

import json
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl import spaces
from jaxrl.config.fields import setting
from jaxrl.config.trust import UntrustedError
from jaxrl.core.extensions import DataSource, SharedData
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.spaces import Box, Leaf
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.spaces.preprocessing import MASK
from jaxrl.storage import files

if TYPE_CHECKING:
    from jaxrl.policy.policy import Policy


class Teacher(DataSource):
    """The policy that a student imitates. It becomes the student's `context.data`."""

    title = "The teacher"
    teacher: str | None = setting(
        None,
        "the policy to imitate: the folder of a run of any algorithm, or a .safetensors file",
        metavar="RUN",
        is_path=True,
        checksum="teacher_sha256",
        replaces="teacher_sha256",
    )
    teacher_sha256: str | None = setting(
        None,
        "the checksum of the teacher. A run stores it, to notice a changed teacher",
        metavar="HEX",
    )

    def load(self, spec: EnvSpec) -> SharedData:
        if self.teacher is None:
            raise UsageError("this algorithm imitates a trained policy. Give its run as teacher.")
        try:
            policy = jax.device_get(jaxrl.load(self.teacher))
            _check_fit(policy.spec, spec)
            checksum = files.sha256(files.named(policy.params), json.dumps(policy.spec.to_json()))
            if self.teacher_sha256 not in (None, checksum):
                raise UsageError(
                    "it is not the policy of teacher_sha256. Put the run's teacher back; or for a "
                    "new run, give teacher again."
                )
        except UntrustedError:
            raise UsageError(
                f"teacher = {self.teacher!r} needs a module or a file of your own. A teacher must "
                "have one of jaxrl's networks."
            ) from None
        except UsageError as error:
            raise UsageError(f"teacher = {self.teacher!r}: {error}") from None
        return SharedData(policy, checksum, f"teacher: {policy!r}")


def advise(
    teacher: "Policy", spec: EnvSpec, carry: PyTree, step: TimeStep
) -> tuple[PyTree, PyTree]:
    """Returns the teacher's next carry, and its most likely actions as the env takes them.

    Args:
        teacher: A policy that `Teacher.load` has accepted for `spec`.
        spec: The spaces of the student's env.
        carry: The teacher's memory and stacked frames, or None to start an episode in each env.
        step: One timestep of the student's N envs.
    """
    preprocessor = spec.preprocessor
    values = spaces.values(preprocessor.space, spec.without_mask(step.obs))
    seen = dict(zip(spaces.leaves(preprocessor.space), values, strict=True))
    inputs = _inputs(teacher.spec)

    def newest_frame(path: str, leaf: Leaf) -> PyTree:
        shape = (len(step.first), *leaf.shape)
        if path not in inputs:
            return jnp.zeros(shape, leaf.dtype)
        return seen[path] if seen[path].shape == shape else seen[path][:, -1]

    raw = teacher.spec.preprocessor.raw
    obs = spaces.assemble(raw, (newest_frame(*part) for part in spaces.leaves(raw).items()))
    mask = step.obs[MASK] if spec.mask == "beside" else None
    action, carry = teacher.step(obs, carry, mask=mask, first=step.first)
    return carry, action


def _inputs(spec: EnvSpec) -> dict[str, Leaf]:
    """Returns the parts of a raw observation that a policy needs in order to act."""
    parts = spaces.leaves(spec.preprocessor.raw).items()
    return {path: leaf for path, leaf in parts if spec.seen_by(path) != "critic"}


def _check_fit(teacher: EnvSpec, student: EnvSpec) -> None:
    """Refuses a teacher that cannot act on what the student's rollouts hold."""
    inputs, offered = _inputs(teacher), spaces.leaves(student.preprocessor.raw)
    if missing := inputs.keys() - offered.keys():
        wanted, found = (
            ", ".join(sorted(filter(None, x))) or "one array" for x in (missing, offered)
        )
        raise UsageError(f"it observes {wanted}, and this env's observation has {found}.")
    shared = {path: offered[path] for path in inputs}
    if difference := _of_env(student, shared).mismatch(_of_env(teacher, inputs)):
        raise UsageError(difference)
    frames = spaces.leaves(student.preprocessor.frame_space)
    if any(frames[path] != offered[path] for path in inputs):
        raise UsageError("it needs the raw images, which resize or greyscale would change.")
    if student.preprocessor.action_repeat > 1 or teacher.preprocessor.action_repeat > 1:
        raise UsageError("neither a teacher nor its student may have an action_repeat.")
    parts = (*inputs.values(), *shared.values(), *spaces.boxes(student.action))
    if any(isinstance(leaf, Box) and leaf.origin for leaf in parts):
        raise UsageError(
            "the env has numbers with a large offset, which would reach the teacher rounded to "
            "float32. Subtract the offset in a wrapper."
        )


def _of_env(spec: EnvSpec, observed: dict[str, Leaf]) -> EnvSpec:
    """Returns what the env has decided of a spec, without a run's own scaling."""

    def unscaled(_: str, leaf: Leaf) -> Leaf:
        return Box(leaf.shape, leaf.dtype, leaf.low, leaf.high) if isinstance(leaf, Box) else leaf

    parts = {path: unscaled(path, leaf) for path, leaf in observed.items()}
    observation = parts[""] if "" in parts else spaces.Dict.of(parts)
    action = spaces.changed(unscaled, spec.action)
    return EnvSpec(observation, action, mask=spec.mask, players=spec.players)
