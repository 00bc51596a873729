"""Builds and steps every id of the JAX env suites, and lists those that fail.

    python benchmarks/every_id.py                # every suite that is installed
    python benchmarks/every_id.py jumanji navix

Each id goes through `check_env`, with a time limit that is short enough to see resets. The ids that
download files are left out. The exit status is 1 if an id fails that docs/suites.md does not list.
"""

import argparse
import os
import sys
import time

import jax

from jaxrl.envs import jax_suites
from jaxrl.errors import UsageError
from jaxrl.runtime import compilation_cache
from jaxrl.testing import check_env

KNOWN_TO_FAIL = ("JaxRobotarium_", "LearnedPolicyEnemySMAX")  # docs/suites.md says why.


def check_suite(suite: str) -> list[str]:
    """Prints a line for each id, and returns the ids that should work and do not."""
    failed = []
    for env_id in jax_suites.known_ids(suite):
        if env_id.startswith("Sokoban"):
            print(f"{suite} {env_id}: left out, since it downloads files")
            continue
        began = time.monotonic()
        try:
            check_env(env_id, backend=suite, steps=30, time_limit=12)
            outcome = f"works ({time.monotonic() - began:.0f} s)"
        except UsageError as error:
            outcome = f"FAILS: {error}"
            if not env_id.startswith(KNOWN_TO_FAIL):
                failed.append(env_id)
        print(f"{suite} {env_id}: {outcome}", flush=True)
        jax.clear_caches()  # Hundreds of compiled programs would fill the memory.
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(jax_suites.LIBRARIES))
    installed = [x for x in jax_suites.LIBRARIES if jax_suites.OptionalSuite(x).is_installed]
    chosen = parser.parse_args().suites or installed
    if not chosen or not set(chosen) <= set(installed):
        parser.error(f"the installed suites are: {', '.join(installed) or 'none'}.")
    # The programs run only a few times, so they are not worth optimising.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    compilation_cache.turn_on()
    failed = [env_id for suite in chosen for env_id in check_suite(suite)]
    if failed:
        sys.exit(f"These ids failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
