"""Installs each peer into a venv of its own: their requirements conflict with ours."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

VENVS = Path(__file__).resolve().parent.parent / ".venvs"
_ENVPOOL = "envpool>=1.2.5,<1.3"
_REQUIREMENTS = {
    "Stable-Baselines3": [
        "stable-baselines3>=2.9,<3",
        "sb3-contrib>=2.9,<3",
        "gymnasium[box2d]",
        _ENVPOOL,
        "optuna>=5,<6",
    ],
    "SBX": ["sbx-rl>=0.28,<1", _ENVPOOL],
    "rejax": ["rejax>=0.1.3,<0.2", "gymnax==0.0.9"],  # It needs five values from an env's step.
    "timm": ["timm>=1,<2"],
}
_SUITES = ("brax", "craftax", "jaxmarl", "jumanji", "mujoco", "mujoco-mjx", "navix", "playground")
_JAX_EXTRAS = {"jax-cuda13-plugin": "[cuda13]", "jax-cuda12-plugin": "[cuda12]", "libtpu": "[tpu]"}


def python_of(peer: str, *, suites: bool = False) -> Path:
    """Installs a peer if need be, with our versions of Python and JAX, and returns its Python.

    With `suites`, it gets another venv, which also has our versions of the env suites that we have.
    """
    peer = "Stable-Baselines3" if peer == "sb3-contrib" else peer
    requirements = list(_REQUIREMENTS[peer])
    ours = {package.name.replace("_", "-").lower() for package in metadata.distributions()}
    if suites:
        requirements += [f"{name}=={metadata.version(name)}" for name in _SUITES if name in ours]
    if peer in ("SBX", "rejax"):
        extra = next((extra for name, extra in _JAX_EXTRAS.items() if name in ours), "")
        requirements.append(f"jax{extra}=={metadata.version('jax')}")
    folder = peer.lower() + ("-suites" if suites else "")
    venv = VENVS / f"{folder}-{sys.version_info.major}.{sys.version_info.minor}"
    python = venv / "bin/python"
    stamp = venv / "requirements.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"installing {peer} into {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        installer = [python, "-m", "pip", "install", "--quiet", "--compile"]
        if shutil.which("uv"):
            installer = [
                "uv",
                "pip",
                "install",
                "--quiet",
                "--compile-bytecode",
                "--python",
                python,
            ]
        subprocess.run([*installer, *requirements], check=True, stdout=sys.stderr)
        stamp.write_text("\n".join(requirements))
    return python
