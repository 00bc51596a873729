"""Builds the ONNX model of a policy, with a description of how to call it."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from onnx import ModelProto, helper

from jaxrl import __version__
from jaxrl.config.user_code import ObjectRef
from jaxrl.envs.workers import wrappers
from jaxrl.errors import UsageError
from jaxrl.exporting import translation
from jaxrl.exporting.graph import BATCH, Graph, NotExportableError, Tensor, widened
from jaxrl.exporting.interface import NEXT, Interface, Port
from jaxrl.networks import kernels
from jaxrl.policy.policy import Policy, description_of
from jaxrl.spaces.env_spec import EnvSpec

_MAX_BYTES = 2**31 - 2**24  # An ONNX file is one protobuf message, which holds under 2 GB.


class Exported(NamedTuple):
    """A model, and the policy that it must act like."""

    model: ModelProto
    policy: Policy
    interface: Interface


def convert(policy: Policy) -> Exported:
    """Translates a policy's greedy step, for batches of any size."""
    described = description_of(policy)
    if sum(x.nbytes for x in jax.tree.leaves(policy.params)) > _MAX_BYTES:
        raise UsageError("the policy's weights take over 2 GB, which one ONNX file cannot hold.")
    if described["settings"].get("precision") == "bfloat16":  # Few runtimes convolve in it.
        in_float32 = described | {"settings": described["settings"] | {"precision": "float32"}}
        policy = dataclasses.replace(policy, _description=json.dumps(in_float32, sort_keys=True))
    with kernels.forward_mode():  # Convolutions then have their plain form, even on a CPU.
        interface = Interface(policy)
        model = _translate(interface)
    outside = list(_left_to_the_env(described, interface.spec))
    model.producer_name = "jaxrl"
    model.producer_version = __version__
    model.doc_string = "\n".join([*_usage(interface, described["settings"]), *outside])
    names = {key: ObjectRef(described[key]).short_name for key in ("algo", "env")}
    of_env = {name: json.dumps(x) for name, x in described.get("policy_metadata", {}).items()}
    helper.set_model_props(model, of_env | names | {"preprocessing": " ".join(outside)})
    return Exported(model, policy, interface)


def _translate(interface: Interface) -> ModelProto:
    (batch,) = jax.export.symbolic_shape(BATCH)
    graph = Graph(batch)
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape), x.dtype) for x in interface.inputs.values()]

    def step(*arrays: jax.Array) -> list[jax.Array]:
        return interface(dict(zip(interface.inputs, arrays, strict=True)))

    program = jax.make_jaxpr(jax.vmap(step))(*shapes)
    try:
        inputs = [
            Tensor(_add_input(graph, name, x), (batch, *x.shape), widened(x.dtype))
            for name, x in interface.inputs.items()
        ]
        results = translation.translate(graph, program, inputs)
    except NotExportableError as error:
        raise UsageError(
            f"the policy uses {error}, which jaxrl cannot export to ONNX. It is in {error.place}."
        ) from None
    for (name, port), result in zip(interface.outputs.items(), results, strict=True):
        value = result.name
        if port.origin is not None:
            wide = port.origin.dtype
            value = graph.node("Add", graph.cast(value, wide), graph.constant(port.origin, wide))
        graph.add_output(name, port.shape, port.file_dtype, value)
    return graph.model()


def _add_input(graph: Graph, name: str, port: Port) -> str:
    """Declares an input, and returns its value as the policy's step takes it."""
    if port.origin is None:
        return graph.add_input(name, port.shape, port.file_dtype)
    graph.declare_input(name, port.shape, port.file_dtype)
    difference = graph.node("Sub", name, graph.constant(port.origin, port.file_dtype))
    return graph.cast(difference, widened(port.dtype))


def _usage(interface: Interface, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yields lines that say how to call the file."""
    for kind, ports in (("input", interface.inputs), ("output", interface.outputs)):
        for name, port in ports.items():
            yield f"{kind} {name}: {port.file_dtype} [{', '.join(map(str, (BATCH, *port.shape)))}]"
    if interface.state:
        yield (
            f"Feed each {NEXT}state back as that state, starting with zeros, and set first at the "
            "start of an episode."
        )
    repeat = interface.spec.preprocessor.action_repeat
    if repeat > 1:
        yield f"Call it at every step of the env. It repeats each action {repeat} times itself."
    if interface.spec.players:
        yield f"The second axis is that of the players: {', '.join(interface.spec.players)}."
    if settings.get("precision") == "bfloat16":
        yield "It computes in float32, where the policy has bfloat16 convolutions."


def _left_to_the_env(described: Mapping[str, Any], spec: EnvSpec) -> Iterator[str]:
    """Yields a sentence on each step of preprocessing that is not in the file."""
    settings = described["settings"]
    options = settings.get("env_kwargs", {})
    if "episodic_life" in settings:  # Only an Atari game has this setting.
        skip = options.get("frame_skip", options.get("frameskip", 4))
        colour = "grey " if options.get("gray_scale", True) else ""
        fire = ""
        if options.get("use_fire_reset", True):
            fire = " It presses FIRE at the start of a game"
            fire += " and of each life." if settings["episodic_life"] else "."
        yield (
            f"The env must preprocess Atari as envpool does: it repeats each action for {skip} "
            f"frames, takes the maximum of the last two, and shrinks that to a {colour}image.{fire}"
        )
    frames = settings.get("frame_stack") or 1
    if frames > spec.preprocessor.frame_stack:
        yield f"The env must give a frame stack of its latest {frames} frames, newest last."
    names = [wrapper.code.short_name for wrapper in wrappers.parse(settings.get("wrapper", ()))]
    replaced = described.get("replaced_wrappers", ())
    names = [name for name in names if name not in replaced]
    if names:
        yield f"The env must have the run's wrappers, innermost first: {', '.join(names)}."
    if "NormalizeObservation" in replaced:
        yield (
            "The env must leave out NormalizeObservation and any clip after it, since the file "
            "normalises observations itself."
        )
