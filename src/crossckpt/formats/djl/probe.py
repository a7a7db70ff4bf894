"""Runs a network on recorded inputs, to tell whether it is the one that DJL ran."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from crossckpt.core.checkpoint import Checkpoint, Origin
from crossckpt.core.errors import MismatchError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Concat, Elementwise, Embedding, Layer
from crossckpt.core.network import Input, Network
from crossckpt.core.spool import all_at_once
from crossckpt.core.tensor import Array, Tensor
from crossckpt.formats.djl.sidecar import Sidecar, damaged

# The helper's own limits. The wider one allows for a GPU that multiplies in reduced precision.
NOTICE_ABOVE = 1e-4
REFUSE_ABOVE = 1e-2
_ROWS = 2


def outputs_of(network: Network, tensors: Mapping[str, Tensor], inputs: Sequence[Array]) -> list[Array]:
    from crossckpt.engine.runtime import run_once  # These are slow to import.
    from crossckpt.graph.inference import inference_model
    from crossckpt.graph.protos import make_tensor_value_info

    specs = network.tensor_specs()
    checkpoint = Checkpoint(tensors={name: _in_single_precision(tensors[name]) for name in specs}, origin=Origin("djl"))
    values: dict[str, str] = {}
    model = inference_model(checkpoint, network, lambda name, initializer: values.update({name: initializer.name}))
    # The weights go in as inputs, which onnxruntime reads where they lie. It would copy initializers several times.
    graph = model.graph
    graph.input.extend(make_tensor_value_info(each.name, each.data_type, each.dims) for each in graph.initializer)
    del graph.initializer[:]
    feeds = all_at_once({value: checkpoint.tensors[name] for name, value in values.items()})
    feeds |= {each.name: x.astype(each.dtype) for each, x in zip(network.inputs, inputs, strict=True)}
    return run_once(model, feeds)


def _in_single_precision(tensor: Tensor) -> Tensor:
    """The graph would cast it anyway, and onnxruntime takes no bfloat16 from NumPy."""
    return (
        Tensor(tensor.shape, "float32", lambda: tensor.numpy().astype(np.float32, copy=False))
        if tensor.is_float
        else tensor
    )


def probe_findings(sidecar: Sidecar, network: Network, tensors: Mapping[str, Tensor]) -> list[Finding]:
    """Raises MismatchError if the network does not give the recorded outputs."""
    probe = sidecar.contents.probe
    if probe is None or len(probe.inputs) != len(network.inputs):
        return []
    inputs = [sidecar.tensor(name).numpy() for name in probe.inputs]
    try:
        network.shapes({each.name: x.shape[1:] for each, x in zip(network.inputs, inputs, strict=True)})
    except MismatchError:
        return [Finding("assumed", "network", "it has another input shape than the sidecar's probe, so is not checked")]
    if len({x.shape[:1] for x in inputs}) > 1:
        return [Finding("assumed", "network", "the sidecar's probe is not one batch of rows, so it is not checked")]
    _require_indices(sidecar, network, inputs)
    found, expected = outputs_of(network, tensors, inputs), [sidecar.tensor(name).numpy() for name in probe.outputs]
    error = max(map(_relative_error, found, expected)) if len(found) == len(expected) else math.inf
    difference = f"outputs differ from those that DJL recorded in the sidecar by {error:.2g} of their size"
    if error > REFUSE_ABOVE:
        raise MismatchError(f"the network's {difference}. Compare its activations, strides, padding and pooling")
    return [Finding("approximated", "network", f"its {difference}")] if error > NOTICE_ABOVE else []


def _require_indices(sidecar: Sidecar, network: Network, inputs: Sequence[Array]) -> None:
    """An index must name a row of its embedding, or onnxruntime would refuse it."""
    for start, x in zip(network.inputs, inputs, strict=True):
        if (rows := network.index_limit(start.name)) and not ((x >= 0) & (x < rows)).all():
            raise damaged(sidecar.path, f"expected its probe's indices to be from 0 and below {rows}, found others")


def made_up_inputs(network: Network, shapes: Mapping[str, tuple[int, ...]]) -> list[Array]:
    random = np.random.RandomState(0)
    rows = min((node.layer.rows for node in network.nodes if isinstance(node.layer, Embedding)), default=1)
    masks = {node.inputs[1] for node in network.nodes if len(node.inputs) > 1 and not _is_merge(node.layer)}

    def made_up(start: Input) -> Array:
        shape = (_ROWS, *shapes[start.name])
        if start.name in masks:
            return np.ones(shape, start.dtype)
        if start.dtype == "float32":
            return np.asarray(random.standard_normal(shape), np.float32)
        return random.randint(rows, size=shape, dtype=np.int64)

    return list(map(made_up, network.inputs))


def _is_merge(layer: Layer) -> bool:
    return isinstance(layer, Concat | Elementwise)


def _relative_error(found: Array, expected: Array) -> float:
    finite = np.isfinite(expected)
    if found.shape != expected.shape or not np.isfinite(found[finite]).all():
        return math.inf
    wanted = expected[finite].astype(np.float64)
    return float(np.abs(found[finite] - wanted).max(initial=0) / np.abs(wanted).max(initial=1e-6))
