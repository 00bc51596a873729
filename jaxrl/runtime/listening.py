"""Keeps the servers of a run that spans processes on the network that the user has named."""

import ipaddress
import os
import socket
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax


def confine_collectives(coordinator: str) -> None:
    """Has this process listen only on the address from which it reaches the coordinator."""
    own = _own_address(coordinator)

    def cpu_client() -> Any:
        store = distributed.global_state.client
        if not store or jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(store, hostname=own))

    # JAX has no option for gloo's address, which would be that of the host's name.
    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
    if ipaddress.ip_address(own).is_loopback:
        confine_gpus_to_this_host()


def confine_gpus_to_this_host() -> None:
    """NCCL would listen on an outer interface, even for the GPUs of one host."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _own_address(coordinator: str) -> str:
    host, _, port = coordinator.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # it sends nothing, and only picks a route
        return probe.getsockname()[0]
