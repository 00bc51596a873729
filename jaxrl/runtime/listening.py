"""Keeps the servers of a run with several processes on the network that the user has named."""

import ipaddress
import os
import socket

from jaxrl.runtime import jax_internals


def confine_collectives(coordinator: str) -> None:
    """Makes this process listen only on the address from which it reaches the coordinator."""
    address = _own_address(coordinator)
    jax_internals.bind_cpu_collectives(address)
    if ipaddress.ip_address(address).is_loopback:
        confine_gpus_to_this_host()


def confine_gpus_to_this_host() -> None:
    """Keeps NCCL on loopback. It would listen on an outer interface even for one host's GPUs."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _own_address(coordinator: str) -> str:
    host, _, port = coordinator.rpartition(":")
    candidates = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
    family, *_, address = min(candidates, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # This sends nothing, and only picks a route.
        return probe.getsockname()[0]
