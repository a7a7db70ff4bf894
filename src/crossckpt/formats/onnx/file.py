"""Opens an ONNX file, and takes its weights out of the graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.core.files import map_file, named_by
from crossckpt.core.names import UniqueNames
from crossckpt.core.tensor import Array, DType, Tensor
from crossckpt.formats.onnx.indices import look_up_directly
from crossckpt.graph.exported import stored
from crossckpt.graph.inference import NETWORK_KEY

CURE = "Copy it again, or export it again."
FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# Operands that are floats, and still settings or starting values rather than something learned.
_SETTINGS = {
    "Clip": (1, 2), "DequantizeLinear": (1,), "Dropout": (1,), "GRU": (5,), "LSTM": (5, 6), "OneHot": (1, 2),
    "Pad": (2,), "Pow": (1,), "QuantizeLinear": (1,), "Range": (0, 1, 2), "Resize": (1, 2), "RNN": (5,),
    "Upsample": (1,), "Expand": (0,), "Tile": (0,),
}  # fmt: skip
_WEIGHTS = {
    "BatchNormalization": (1, 2, 3, 4), "Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "GRU": (1, 2, 3),
    "LayerNormalization": (1, 2), "LSTM": (1, 2, 3), "MatMul": (1,), "PRelu": (1,), "RNN": (1, 2, 3),
}  # fmt: skip


@dataclass(frozen=True)
class Opened:
    """`model` takes each of `weights` as an input after its own, and holds every other constant in a node."""

    path: Path
    model: onnx.ModelProto
    inputs: tuple[onnx.ValueInfoProto, ...]
    weights: dict[str, Tensor]

    @property
    def opset(self) -> int:
        return int(self.model.opset_import[0].version)


def open_model(path: Path) -> Opened:
    try:
        model = onnx.load_from_string(bytes(map_file(path)))
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except UnreadableError:
        raise
    except Exception as error:
        raise UnreadableError(
            f"{path}: expected an ONNX model, found one that is damaged or cut short. {CURE}"
        ) from error
    graph = model.graph
    if problem := next(_malformations(model), None):
        raise UnreadableError(f"{path}: expected an ONNX model, found one with {problem}. {CURE}")
    for each in [*model.opset_import, *stored.all_nodes(graph)]:
        each.domain = "" if each.domain == "ai.onnx" else each.domain
    unknown = (node for node in stored.all_nodes(graph) if node.domain or not onnx.defs.has(node.op_type))
    if foreign := sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in unknown}):
        raise UnsupportedError(
            f"{path}: expected standard ONNX operators, found {', '.join(foreign[:4])}. Export the network again "
            "without those, and without optimizing it for one runtime."
        )
    versions = [each.version for each in model.opset_import if not each.domain]
    if not (graph.node and graph.output and versions):
        raise UnreadableError(f"{path}: expected an ONNX model, found one with no graph or no opset. {CURE}")
    if graph.sparse_initializer:
        raise UnsupportedError(f"{path}: sparse weights are not supported. Export it with dense ones.")
    inputs = tuple(each for each in graph.input if each.name not in {one.name for one in graph.initializer})
    weights = _separate(graph, path, any(each.key == NETWORK_KEY for each in model.metadata_props))
    for each in stored.constants(graph):
        each.CopyFrom(numpy_helper.from_array(_values(each, path), each.name))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.load().dtype), tensor.shape)
        for name, tensor in weights.items()
    ]
    bare = helper.make_graph(graph.node, "graph", [*inputs, *declared], graph.output)
    result = helper.make_model(bare, opset_imports=[helper.make_opsetid("", versions[0])], ir_version=8)
    result.producer_name = model.producer_name
    result.metadata_props.extend(model.metadata_props)
    look_up_directly(result, {name: each.shape[0] for name, each in weights.items() if each.shape})
    return Opened(path, result, tuple(result.graph.input[: len(inputs)]), weights)


def _malformations(message: Any) -> Iterator[str]:
    """What protobuf lets through, and every later step takes for granted. It gives bytes for text that is not UTF-8."""
    if isinstance(message, onnx.NodeProto):
        needs_input = message.op_type == "Identity"
        if not message.output or (needs_input and not message.input):
            yield f"a {message.op_type!r} node that lacks its input or output"
    if isinstance(message, onnx.AttributeProto) and (not message.type or message.ref_attr_name):
        yield f"no value for the attribute {message.name!r}"
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in ("doc_string", "functions"):
            continue
        value = getattr(message, field.name)
        is_single = isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR")
        if is_single and not message.HasField(field.name):
            continue
        for each in [value] if is_single else value:
            if isinstance(each, bytes):
                yield f"{each[:40]!r}, which is not text, as a {field.name}"
            elif not isinstance(each, str):
                yield from _malformations(each)


def _separate(graph: onnx.GraphProto, path: Path, is_own: bool) -> dict[str, Tensor]:
    """Removes the weights from the graph, and turns the other initializers into nodes. In our own, all are weights."""
    uses: dict[str, list[tuple[onnx.NodeProto, int]]] = {}
    for node in stored.all_nodes(graph):
        for at, name in enumerate(node.input):
            uses.setdefault(name, []).append((node, at))
    held = {each.name: each for each in graph.initializer}
    nodes = []
    for node in graph.node:
        name, value = (
            (*node.output, "")[0],
            stored.attributes(node).get("value") if node.op_type == "Constant" else None,
        )
        is_weight = any(at in _WEIGHTS.get(user.op_type, ()) for user, at in uses.get(name, ()))
        if value is not None and value.data_type in FLOATS and is_weight and graph.name != "crossckpt":
            held[name] = value
        elif node.op_type == "Identity" and node.input[0] in held and name in uses and not is_own:
            held[name] = held[node.input[0]]  # PyTorch stores equal parameters once.
        else:
            nodes.append(node)
    names = UniqueNames([*held, *uses, *(name for node in nodes for name in node.output)])
    weights, constants = {}, []
    for name, proto in held.items():
        values = _values(proto, path)
        users = [(node, at) for node, at in uses.get(name, ()) if node.output[0] not in held]
        if not (is_own or _is_learned(values, proto, users)):
            constants.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
        elif users or is_own:
            weights[name] = Tensor.of(values)
            # An exporter merges equal tensors, such as biases that are still zero. That does not tie them.
            for node, at in users[1:] if users[1:] and not is_own and values.min() == values.max() else ():
                node.input[at] = names.claim(name)
                weights[node.input[at]] = Tensor.of(values)
    kept = [*constants, *nodes]
    fresh = onnx.GraphProto(node=kept)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(fresh.node)
    return weights


def _is_learned(values: Array, proto: onnx.TensorProto, users: list[tuple[onnx.NodeProto, int]]) -> bool:
    if proto.data_type not in FLOATS or not values.size:
        return False
    if any(at in _WEIGHTS.get(node.op_type, ()) for node, at in users):
        return True
    # A class token is expanded too, but unlike a starting state it is not all zeros.
    if any(
        at in _SETTINGS.get(node.op_type, ()) and (at or node.op_type == "Range" or not values.any())
        for node, at in users
    ):
        return False
    return values.size > 1 or (values.ndim == 1 and all(node.op_type == "Add" for node, _ in users))


def _values(proto: onnx.TensorProto, path: Path) -> Array:
    try:
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            values = numpy_helper.to_array(proto)
        else:
            place = {each.key: each.value for each in proto.external_data}
            dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
            content = map_file(_beside(path, place["location"], proto.name))
            values = np.frombuffer(content, dtype, math.prod(proto.dims), int(place.get("offset", 0)))
            if min(proto.dims, default=0) < 0 or int(place.get("length", values.nbytes)) != values.nbytes:
                raise ValueError(f"{place.get('length')} bytes cannot hold {list(proto.dims)}")
            values = values.reshape(tuple(proto.dims))
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise UnreadableError(
            f"{path}: the data of tensor {proto.name!r} is damaged or cut short ({error}). {CURE}"
        ) from error
    if cast(DType, values.dtype.name) not in get_args(DType):
        raise UnsupportedError(f"{path}: tensor {proto.name!r} is of {values.dtype.name}. Export it in float32.")
    return values


def _beside(path: Path, location: str, tensor: str) -> Path:
    target = named_by(path, location)
    if not target.is_file():
        raise UnreadableError(
            f"{path}: expected the data of {tensor!r} in {location!r}, found no such file. Copy it too."
        )
    return target
