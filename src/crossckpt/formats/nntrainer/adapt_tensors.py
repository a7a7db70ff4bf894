"""Gives a checkpoint the tensors that nntrainer's layers have: float32, untied, unpacked, and none optional."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.layers import BatchNorm, Dense, Layer, LayerNorm, SelfAttention
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.core.tensor import Tensor

_PACKED = ("query", "key", "value")


@dataclasses.dataclass
class Adapted:
    """`sources` maps each of the network's tensors to the checkpoint's whose training it takes over, if any.

    thirds: for a query, key or value, which third of that tensor it is.
    """

    network: Network
    tensors: dict[str, Tensor]
    sources: dict[str, str]
    findings: list[Finding]
    thirds: dict[str, int] = dataclasses.field(default_factory=dict)


def as_it_is(checkpoint: Checkpoint, network: Network) -> Adapted:
    return Adapted(network, dict(checkpoint.tensors), {name: name for name in checkpoint.tensors}, [])


def adapt_tensors(checkpoint: Checkpoint, network: Network, *, shares: bool) -> Adapted:
    """With `shares`, a dense layer that is used twice stays tied. Releases disagree on where they store it."""
    adapted, names = Adapted(network, {}, {}, []), UniqueNames(checkpoint.tensors)
    nodes = network.leading_to(output.name for output in network.outputs)
    done: list[Node] = []
    dense: set[tuple[Dense, frozenset[tuple[str, str]]]] = set()
    for node in nodes:
        is_twin = isinstance(node.layer, Dense) and (node.layer, frozenset(node.tensors.items())) in dense
        done.append(node if shares and is_twin else _adapt_node(node, checkpoint, adapted, names))
        if isinstance(done[-1].layer, Dense):
            dense.add((done[-1].layer, frozenset(done[-1].tensors.items())))
    adapted.network = replace(network, nodes=tuple(done))
    used = {name for node in nodes for name in node.tensors.values()}
    if unused := [name for name in checkpoint.tensors if name not in used]:
        adapted.findings.append(Finding("dropped", ", ".join(unused), "no output depends on it, so it has no place"))
    return adapted


def third_of(tensor: Tensor, number: int) -> Tensor:
    shape = (tensor.shape[0] // 3, *tensor.shape[1:])
    return Tensor(shape, tensor.dtype, lambda: np.split(tensor.numpy(), 3)[number])


def as_float32(tensor: Tensor, factor: float = 1.0) -> Tensor:
    if tensor.dtype == "float32" and factor == 1:
        return tensor
    return Tensor(tensor.shape, "float32", lambda: (tensor.numpy().astype(np.float64) * factor).astype(np.float32))


def _adapt_node(node: Node, checkpoint: Checkpoint, adapted: Adapted, names: UniqueNames) -> Node:
    layer, tensors = _with_every_tensor(node.layer), {}
    for role, spec in layer.tensor_specs().items():
        source = node.tensors.get(role)
        name = source if source and source not in adapted.tensors else names.claim(f"{node.name}.{role}")
        if source:
            tensor, adapted.sources[name] = checkpoint.tensors[source], source
        elif (part := role.partition(".")[0]) in _PACKED:
            packed = node.tensors[role.replace(f"{part}.", "in_proj_")]
            adapted.sources[name], adapted.thirds[name] = packed, _PACKED.index(part)
            tensor = third_of(checkpoint.tensors[packed], adapted.thirds[name])
        elif role == "running_var":
            log10_std = checkpoint.tensors[node.tensors["running_log10_std"]]
            tensor = log10_std.map(lambda values: 10 ** (2 * values.astype(np.float64)))
        else:
            # A gamma of 1 and a beta of 0 change nothing, and stay so in a frozen layer.
            tensor = Tensor.of(np.full(spec.shape, role == "weight", np.float32))
        if source and name != source:
            detail = f"it is tied to {source}; nntrainer gets a copy, which will train apart from it"
            detail += "; --to nntrainer@0.5 shares a whole dense layer" * isinstance(layer, Dense)
            adapted.findings.append(Finding("approximated", name, detail))
        tensors[role], adapted.tensors[name] = name, tensor
    return Node(node.name, layer, node.inputs, tensors)


def _with_every_tensor(layer: Layer) -> Layer:
    if isinstance(layer, SelfAttention):
        return replace(layer, packed=False)
    if isinstance(layer, BatchNorm):
        return replace(layer, affine=True, variance_form="variance")
    return replace(layer, affine=True, bias=True) if isinstance(layer, LayerNorm) else layer
