"""Reports what has gone wrong in the Python envs of a run."""

from pathlib import Path

from jaxrl.envs.workers.resources import EnvResources
from jaxrl.loggers.console import Console
from jaxrl.runtime.multihost import ProcessGroup

ENV_LOG = "envs.log"


def report(
    folder: Path,
    step: int,
    env_resources: EnvResources,
    process_group: ProcessGroup,
    console: Console,
) -> str | None:
    """Shows the new warnings of the envs of all processes, and adds them to `envs.log`.

    Every process must make the same call. A resume does not cut the file back, since it may
    explain why the resume was needed.

    Returns:
        The description of an env that has failed for good, or None.
    """
    own_failure = str(env_resources.failure) if env_resources.failure else None
    reports = process_group.all_gather([env_resources.take_warnings(), own_failure])
    warnings = [text for texts, _ in reports for text in texts]
    failures = [failure for _, failure in reports if failure]
    for text in warnings:
        console.warn(text.partition("\n")[0])
    if process_group.is_primary and (warnings or failures):
        lines = "".join(f"by step {step:,}: {text}\n" for text in warnings + failures)
        with (folder / ENV_LOG).open("ab") as file:
            file.write(lines.encode(errors="backslashreplace"))
    return failures[0] if failures else None
