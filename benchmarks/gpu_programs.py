"""Compiles a program for an H100 that is not there, and reads what it would launch.

XLA's CUDA compiler needs only a description of the chip. Its dump lists the steps that the runtime
would take, which XLA calls thunks. Nothing is run or autotuned, so a real GPU may choose other
kernels for a product, and adds cuDNN's workspaces to the memory.
"""

import functools
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jax.experimental import topologies
from jax.stages import Lowered

# These are NVIDIA's figures for the H100 SXM5 with 80 GB, and the limits of compute capability 9.0.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "device_address_bits": 64,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.19.0"',
}
LARGE_BYTES = 2**23  # A copy or a transpose of this size is listed.
_WRAPPERS = ("Sequential", "CommandBuffer", "DynamicSliceFusion", "AsyncStart", "AsyncDone")


def has_compiler() -> bool:
    """Returns whether the extra `gpu-compile` is installed, or the extra `cuda`."""
    return find_spec("jax_cuda13_plugin") is not None


@functools.cache
def h100() -> Any:
    """Returns a device that can be compiled for, and that can hold no array."""
    figures = " ".join(f"{name}: {value}" for name, value in _H100.items())
    described = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" '
        f"dnn_version_info {{ major: 9 minor: 19 }} device_description_str: {_H100['name']}"
    )
    topology = topologies.get_topology_desc("", "cuda", target_config=described, topology="1x1x1")
    return topology.devices[0]


@dataclass
class Block:
    """A whole program, one of its loops, or one of its conditionals.

    Attributes:
        title: What it is, and the line of Python that it comes from.
        turns: How often its body runs. A loop of unknown length counts once, as do all branches.
        syncs: Whether the host waits for the device to learn what to run, at every turn.
        steps: The kind and the source of each launch in its own body.
        outside_graphs: How many of those are in no CUDA graph.
        sorts, copies: The sources of its sorts, and of its large copies.
        inner: The loops and conditionals in its body.
    """

    title: str
    turns: int = 1
    syncs: bool = False
    steps: list[str] = field(default_factory=list)
    outside_graphs: int = 0
    sorts: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    inner: list["Block"] = field(default_factory=list)

    def own(self) -> dict[str, int]:
        """Counts the work of one turn, without that of the blocks inside."""
        return {
            "launches": len(self.steps),
            "outside_graphs": self.outside_graphs,
            "syncs": int(self.syncs),
            "sorts": len(self.sorts),
            "large_copies": len(self.copies),
        }

    def total(self) -> dict[str, int]:
        """Counts the work of all turns, with that of the blocks inside."""
        counts = Counter(self.own())
        for block in self.inner:
            counts.update(block.total())
        return {name: self.turns * count for name, count in counts.items()}

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Block"]]:
        """Yields this block and all inside it, each with its depth."""
        yield depth, self
        for block in self.inner:
            yield from block.walk(depth + 1)


@dataclass
class Program:
    """What a program would launch, and the bytes of its arguments and of its temporary arrays."""

    root: Block
    argument_bytes: int
    temporary_bytes: int


def compile_for_h100(lowered: Lowered, deterministic: bool, options: dict[str, Any]) -> Program:
    """Compiles a program that was lowered for `h100()`. JAX's compilation cache must be off."""
    needs_no_device = {
        "xla_gpu_enable_cub_radix_sort": False,  # CUB asks the device for its scratch space.
        # Under deterministic operations a GPU splits fused products again, which takes a device.
        "xla_gpu_enable_triton_gemm": not deterministic,
    }
    options = needs_no_device | {"xla_gpu_deterministic_ops": deterministic} | options
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(options | {"xla_dump_to": folder})
        # The sequence is dumped again after any of its parts have become graphs.
        sequence = max(Path(folder).glob("*.thunk_sequence*.txt")).read_text()
        metadata = next(Path(folder).glob("*.thunk_metadata.txt")).read_text()
    memory = compiled.memory_analysis()
    root = _read_thunks(sequence, metadata, _Instructions(compiled.as_text()))
    return Program(root, memory.argument_size_in_bytes, memory.temp_size_in_bytes)


class _Instructions:
    """Looks up a compiled program's instructions, and the lines of Python that they come from."""

    def __init__(self, text: str) -> None:
        self.lines = dict(re.findall(r"(?m)^ +(?:ROOT )?%(\S+) = (.*)", text))
        self._computations = dict(re.findall(r"(?ms)^%(\S+) \((.*?)^}", text))
        self._files = dict(re.findall(r'(?m)^(\d+) "(.*\.py)"$', text))
        places = re.findall(r"(?m)^(\d+) {file_name_id=(\d+) \S+ line=(\d+)", text)
        self._places = {number: (file, line) for number, file, line in places}
        self._frames = dict(re.findall(r"(?m)^(\d+) {file_location_id=(\d+)", text))

    def source(self, name: str) -> str:
        """Returns an instruction's file and line, or its name if the compiler has added it."""
        frame = re.search(r"stack_frame_id=(\d+)", self.lines.get(name, ""))
        if not frame:
            return name
        file, line = self._places[self._frames[frame[1]]]
        return f"{'/'.join(Path(self._files.get(file, '?')).parts[-2:])}:{line}"

    def sorts(self, name: str) -> bool:
        """Returns whether an instruction is a sort, or a fusion that holds one."""
        line = self.lines.get(name, "")
        called = re.search(r"calls=%([\w.-]+)", line)
        return " sort(" in line + (self._computations.get(called[1], "") if called else "")

    def result(self, name: str) -> tuple[str, int]:
        """Returns the shape and the bytes of an instruction's first result."""
        found = re.search(r"[a-z]+(\d*)\w*\[([\d,]*)\]", self.lines.get(name, ""))
        if not found:
            return "", 0
        entries = math.prod(int(size) for size in found[2].split(",") if size)
        return found[0], entries * int(found[1] or 8) // 8


def _read_thunks(sequence: str, metadata: str, instructions: _Instructions) -> Block:
    """Reads XLA's indented list of thunks."""
    pairs = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    names = {int(number): name for name, number in pairs}
    root = Block("top level")
    around = [(-1, root, False)]  # each one's indent, its block, and whether it is in a graph
    for line in sequence.splitlines():
        indent = len(line) - len(line.lstrip())
        if line.endswith("condition:"):  # XLA does not indent this label.
            indent, loop, in_graph = around[-1]
            skips_test = not loop.syncs and not in_graph  # The host counts the turns itself.
            around.append((indent + 2, Block("") if skips_test else loop, in_graph))
            continue
        thunk = re.match(r" *(\d+): k(\w+)", line)
        if not thunk and not line.endswith("body:"):
            continue
        while around[-1][0] >= indent:
            around.pop()
        if not thunk:
            continue
        _, block, in_graph = around[-1]
        kind, name = thunk[2], names.get(int(thunk[1]), "")
        text, source = instructions.lines.get(name, ""), instructions.source(name)
        if kind in ("While", "Conditional"):
            known = re.search(r'"known_trip_count":{"n":"(\d+)"', text)
            what = f"loop of {known[1] if known else 'unknown length'}"
            title = f"{what if kind == 'While' else 'conditional'} at {source}"
            block.inner.append(Block(title, int(known[1]) if known else 1, not (known or in_graph)))
            block = block.inner[-1]
        elif kind not in _WRAPPERS:
            shape, size = instructions.result(name)
            block.steps.append(f"{kind} {name} {shape} at {source}")
            block.outside_graphs += not in_graph
            sort = f"{shape} at {source} ({name})"
            if instructions.sorts(name) and sort not in block.sorts:  # It takes several launches.
                block.sorts.append(sort)
            if re.search("copy|transpose", name) and size >= LARGE_BYTES:
                block.copies.append(f"{shape}, {size / 1e6:,.0f} MB, at {source}")
        around.append((indent, block, in_graph or kind == "CommandBuffer"))
    return root
