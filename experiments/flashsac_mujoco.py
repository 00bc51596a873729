"""FlashSAC on MuJoCo: HalfCheetah, or another task with `--env Hopper-v4`."""

from jaxrl.cli import experiment

if __name__ == "__main__":
    experiment("flashsac", "HalfCheetah-v4")
