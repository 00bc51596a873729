"""The largest run that jaxrl starts. What lies beyond is refused before it costs time or memory."""

from jaxrl.errors import UsageError

MAX_MEMBERS = 2**17
MAX_CHOICES = 2**14  # of a sweep's settings
MAX_PROGRAMS = 2**10
MAX_HOST_ENVS = 2**16  # of one process
MAX_WORKERS = 2**12  # of one process


def check(number: int, most: int, what: str, fix: str) -> None:
    """`what` has a place for the number."""
    if number > most:
        raise UsageError(f"{what.format(f'{number:,}')}, and the limit is {most:,}. {fix}")
