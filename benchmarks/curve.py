"""Draws the README's learning curve from the Monitor file of a run with host envs.

python benchmarks/curve.py runs/ppo-Pong-v5-1 docs/pong.png
"""

import argparse
import tomllib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

GAMES = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    config = tomllib.loads((arguments.run / "config.toml").read_text("utf-8"))
    log = np.genfromtxt(arguments.run / "metrics.csv", delimiter=",", names=True)
    score, _, seconds = np.loadtxt(arguments.run / "monitor.csv", delimiter=",", skiprows=2).T
    steps = np.interp(seconds, [0, *log["seconds"]], [0, *log["step"]]) / 1e6
    latest = [score[max(0, end - GAMES) : end].mean() for end in range(1, len(score) + 1)]

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, score, ".", markersize=3, alpha=0.3, color="tab:blue", label="one game")
    axes.plot(steps, latest, color="tab:blue", label=f"mean of the latest {GAMES}")
    axes.set(xlabel="million steps", ylabel="score in training")
    axes.set_title(f"{config['algo'].upper()} on {config['env']}, seed {config['seed']}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(arguments.image, dpi=110)


if __name__ == "__main__":
    main()
