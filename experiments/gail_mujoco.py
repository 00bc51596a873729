"""Imitation on Hopper: trains an expert, records 4 episodes, clones them, and goes on with GAIL.

Any other flag of `jaxrl train` goes to the GAIL run.
"""

import argparse

from jaxrl.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--env", default="Hopper-v4", metavar="ID", help="[%(default)s]")
    parser.add_argument("--out", default="runs/imitation", metavar="DIR", help="[%(default)s]")
    parser.add_argument("--expert-steps", default="1M", metavar="N", help="[%(default)s]")
    parser.add_argument("--expert", metavar="PATH|ID", help="your own demonstrations")
    given, flags = parser.parse_known_args()
    env = given.env
    out = given.out
    data = given.expert or f"{given.out}/expert.npz"

    if not given.expert:
        main(["train", "ppo", env, f"--steps={given.expert_steps}", f"--out={out}/expert"])
        main(["record", f"{out}/expert", "--episodes=4", f"--dataset={data}"])
    main(["train", "bc", env, f"--expert={data}", f"--out={out}/clone"])
    start = [f"--expert={data}", f"--init-from={out}/clone"]
    main(["train", "gail", env, *start, f"--out={out}/gail", *flags])
    runs = ["clone", "gail"] if given.expert else ["expert", "clone", "gail"]
    for name in runs:
        print(f"{name}: ", end="", flush=True)
        main(["eval", f"{out}/{name}"])
