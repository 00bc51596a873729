"""What a robot's controller must know in order to turn a policy's actions into motor commands."""

from typing import Any

import mujoco
import numpy as np


def describe(env: Any, action_repeat: int) -> dict[str, Any]:
    """Returns the facts that an `MjxEnv` has. Each list has an entry for each entry of the action.

    The env's own attribute `policy_metadata` adds to them, or replaces them.
    """
    model = env.mj_model
    facts: dict[str, Any] = {"control_period": float(env.dt) * action_repeat}
    if "action_scale" in env._config:
        facts["action_scale"] = env._config.action_scale
    drives_joints = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT).all()
    if env.action_size == model.nu and drives_joints:
        joints = model.actuator_trnid[:, 0]
        facts["joint_names"] = [model.joint(joint).name for joint in joints]
        facts |= _gains(model, joints)
        pose = getattr(env, "_default_pose", ())
        if np.shape(pose) == joints.shape:
            facts["default_joint_pos"] = pose
    return facts | dict(getattr(env, "policy_metadata", {}))


def _gains(model: Any, joints: np.ndarray) -> dict[str, Any]:
    """Returns the gains at the joints, if each actuator is a position servo."""
    gain, bias = model.actuator_gainprm[:, 0], model.actuator_biasprm
    is_affine = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE
    if not (is_affine & (bias[:, 1] == -gain)).all():
        return {}
    squared_gear = model.actuator_gear[:, 0] ** 2
    own_damping = model.dof_damping[model.jnt_dofadr[joints]]  # Playground puts its Kd here.
    return {
        "joint_stiffness": squared_gear * gain,
        "joint_damping": own_damping - squared_gear * bias[:, 2],
    }
