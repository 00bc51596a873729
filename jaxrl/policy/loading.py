"""Opens a stored policy."""

import os
from typing import Any

from jaxrl.config import fields
from jaxrl.config.trust import Trusted
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.policy.policy import Policy
from jaxrl.storage.policy_file import read


def load(
    path: str | os.PathLike[str],
    *,
    member: int | None = None,
    best: bool = False,
    trust: bool = False,
    encoder: Any = None,
    network: Any = None,
) -> Policy:
    """The policy of a run folder or of a `.safetensors` file. It needs no env.

    `best` takes the one that scored highest in the run's evaluations, in place of the latest.
    Of a population it takes `member`, or else the best one. If its `encoder` or `network` is the
    user's own code, give that again, or allow its import with `trust`.
    """
    given = {"encoder": encoder, "network": network}
    given = fields.parse(fields.declared(NetworkSettings), given)
    return read(path, best).policy(member, trust, given, trusted_in(path))


def trusted_in(source: Any) -> Trusted:
    """What a policy, or a `Run` that this process has trained, knows of its code."""
    return getattr(getattr(source, "policy", source), "_trusted", Trusted())
