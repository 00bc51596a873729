"""Times the main job and Stable-Baselines3's PPO on the same settings, in alternating repeats.

Run it on an idle machine. The first run installs the peer into benchmarks/.venvs/sb3.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEER = ("stable-baselines3>=2.7,<3", "envpool>=1.2.5,<1.3")


def install_peer() -> Path:
    venv = HERE / ".venvs/sb3"
    python = venv / "bin/python"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", *PEER], check=True, stdout=sys.stderr)
        (venv / "installed").touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", default="16384", help="per repeat; an iteration is 8192")
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="that have jaxrl")
    parser.add_argument("--peer-python", help="an interpreter that has the peer and envpool")
    arguments = parser.parse_args()
    peer = arguments.peer_python or install_peer()

    rates: dict[str, list[float]] = {}

    def note(name: str, result: dict) -> None:
        versions = ", ".join(f"{package} {v}" for package, v in result["versions"].items())
        rates.setdefault(f"{name} ({versions})", []).append(result["steps_per_second"])
        print(f"{name}: {result['steps_per_second']:.0f} steps/s", file=sys.stderr)

    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as scratch:
            for index, python in enumerate(arguments.python):
                run = Path(scratch, str(index))
                job = [HERE.parent / "experiments/ppo_atari.py", "--num-envs", "64", "--quiet"]
                subprocess.run([python, *job, "--steps", arguments.steps, "--out", run], check=True)
                note("jaxrl", json.loads((run / "summary.json").read_text()))
            printed = subprocess.check_output([peer, HERE / "sb3_atari.py", run / "config.toml"])
            note("Stable-Baselines3", json.loads(printed.splitlines()[-1]))

    print("| Trainer | Median steps/s | Repeats |\n|---|---|---|")
    for name, repeats in rates.items():
        each = ", ".join(f"{rate:.0f}" for rate in repeats)
        print(f"| {name} | {statistics.median(repeats):.0f} | {each} |")


if __name__ == "__main__":
    main()
