"""Trains briefly in both env loops, and fails unless they agree. `rollout/gpu_trial.py` runs it.

An argument names the device that JAX must have found, as `runtime.hardware.name` writes it.
"""

import signal
import sys
import tempfile
from typing import Any

from jaxrl.rollout.gpu_trial import OTHER_BITS
from jaxrl.training.api import train

_MOST_SECONDS = 600
_SIZES: dict[str, Any] = {"num_envs": 4, "env_groups": 2, "rollout_length": 8, "steps": 96}
# envpool passes Atari's observations as bytes, and MuJoCo's as float64.
_ENVS: dict[str, dict[str, Any]] = {
    "Pong-v5": {"encoder": "mlp", "pixel_stride": 8},
    "Hopper-v4": {},
}


def main(device: str | None = None) -> None:
    """Exits with a message if the device is another, or if the loops give different bits."""
    for env, settings in _ENVS.items():
        hashes = set()
        for loop in ("stepwise", "compiled"):
            with tempfile.TemporaryDirectory() as out:
                given: Any = _SIZES | settings | {"env_loop": loop, "hidden": 8}
                summary = train("a2c", env, out=out, quiet=True, **given).summary
            if device and summary["devices"] != [device]:
                sys.exit(f"JAX has found {summary['devices'][0]}, and not {device}.")
            hashes.add(summary["members"][0]["params_sha256"])
        if len(hashes) > 1:
            print(f"On {env}, the two env loops give different bits.", file=sys.stderr)
            sys.exit(OTHER_BITS)


if __name__ == "__main__":
    signal.alarm(_MOST_SECONDS)  # This ends a trial that hangs, even if its run has been killed.
    main(*sys.argv[1:2])
