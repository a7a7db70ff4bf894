"""The sidecar's block tree to a Network."""

import math
from collections.abc import Mapping
from typing import Literal, cast

import msgspec
from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.layers import Layer
from crossckpt.core.limits import LARGEST_FLOAT32
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.shapes import Shape, known, show
from crossckpt.formats.djl.functions import identify
from crossckpt.formats.djl.naming import end_name, role_of
from crossckpt.formats.djl.sidecar import RECORD_FIELD, Block, Sidecar, Unrunnable

INPUT, OUTPUT = "input", "output"
_ATTENTION = "ScaledDotProductAttentionBlock"
_CELLS: dict[str | None, Literal["lstm", "gru", "rnn"]] = {"LSTM": "lstm", "GRU": "gru", "RNN": "rnn"}


def read_network(sidecar: Sidecar, root: Block, names: Mapping[str, str]) -> tuple[Network, list[Finding]]:
    """`names` gives the checkpoint's name for each of DJL's. Raises Unrunnable, naming the block."""
    shapes = root.input_shapes or []
    is_graph = _is_graph(root)
    if not shapes or (len(shapes) > 1 and not is_graph) or any(min(each[1:], default=is_graph) < 1 for each in shapes):
        raise Unrunnable(f"the root block takes inputs of {shapes}, and not one batch of rows")
    rows: dict[str, Shape] = {end_name(INPUT, number): tuple(each[1:]) for number, each in enumerate(shapes)}
    walk = _Walk(sidecar, names, rows)
    ends = walk.graph(root, list(rows)) if is_graph else [walk.visit(root, f"00{root.kind}", "", INPUT)]
    if not walk.nodes or not rows.keys().isdisjoint(ends):
        raise Unrunnable("it has no layers")
    indexed = {node.inputs[0] for node in walk.nodes if isinstance(node.layer, layers.Embedding)}
    for node in reversed(walk.nodes):
        indexed.update(node.inputs if node.name in indexed else ())
    inputs = tuple(
        Input(
            name, row if is_graph else _with_free_time_axis(row, walk.nodes), "int64" if name in indexed else "float32"
        )
        for name, row in rows.items()
    )
    outputs = tuple(Output(end_name(OUTPUT, number), name) for number, name in enumerate(ends))
    return Network(inputs, tuple(walk.nodes), outputs), walk.findings + dropout_findings(walk.nodes)


def _recorded_layer(block: Block) -> Layer:
    return block.record(cast(type[Layer], Layer))


def _validated(layer: Layer) -> Layer:
    """A record checks the ranges of its fields only when it is decoded. Raises ValueError."""
    plain = msgspec.to_builtins(layer)
    for key, value in plain.items():
        if isinstance(value, float) and LARGEST_FLOAT32 < abs(value) < math.inf:
            raise ValueError(f"its {key} is {value}")
    return msgspec.convert(plain, cast(type[Layer], Layer))


def _is_graph(block: Block) -> bool:
    return (block.settings or {}).get(RECORD_FIELD) == "graph"


def _with_free_time_axis(shape: Shape, nodes: list[Node]) -> Shape:
    """DJL records the length of one batch, and runs a recurrent network on any."""
    free = (layers.Recurrent, layers.Embedding, layers.Dense, layers.Activation, layers.Dropout, layers.Select)
    starts_in_time = isinstance(nodes[0].layer, layers.Recurrent | layers.Embedding)
    return (None, *shape[1:]) if starts_in_time and all(isinstance(node.layer, free) for node in nodes) else shape


class _Walk:
    def __init__(self, sidecar: Sidecar, names: Mapping[str, str], rows: Mapping[str, Shape]) -> None:
        self._sidecar, self._names, self._unique = sidecar, names, UniqueNames([*rows, OUTPUT])
        self._on_mxnet = sidecar.contents.engine == "MXNet"
        self.shapes = dict(rows)
        self._in_graph = False
        self.nodes: list[Node] = []
        self.findings: list[Finding] = []

    def graph(self, root: Block, values: list[str]) -> list[str]:
        """Adds the layers of a generated Graph, whose inputs are `values`, and returns its outputs."""

        def picked(numbers: list[int]) -> list[str]:
            if not numbers or not all(0 <= number < len(values) for number in numbers):
                raise Unrunnable(f"its wiring reads the values {numbers} of {len(values)}")
            return [values[number] for number in numbers]

        self._in_graph = True
        for child, numbers in zip(root.children or [], root.setting("sources", list[list[int]]), strict=False):
            values.append(self.visit(child, f"{child.key}", f"{child.key}_", *picked(numbers)))
        return picked(root.setting("outputs", list[int]))

    def visit(self, block: Block, name: str, prefix: str, source: str, *further: str) -> str:
        """Adds the block's layers, reading from `source`, and returns the last one's name."""
        # A block that is used twice records only its last inputs.
        recorded = [] if self._in_graph else [tuple(shape[1:]) for shape in block.input_shapes or []]
        if recorded and recorded != [self.shapes[source]]:
            raise Unrunnable(f"block {name} takes {block.input_shapes}, not rows of {show(self.shapes[source])}")
        if (block.own_forward and not block.is_generated) or (block.settings or {}).get("returnIntermediate"):
            raise Unrunnable(f"block {name} ({block.java_class}) has a forward pass of its own")
        children = [(child, f"{prefix}{child.key}") for child in block.children or []]
        if block.kind == "SequentialBlock":
            for child, key in children:
                source = self.visit(child, key, f"{key}_", source)
            return source
        branches = [
            self.visit(child, key, f"{key}_", source) for child, key in children if block.kind == "ParallelBlock"
        ]
        inputs = tuple(branches or [source, *further])
        try:
            tensors = self._tensors(block, prefix)
            for layer in self._layers(block, name, known(self.shapes[inputs[0]]) or (), set(tensors)):
                node = Node(self._unique.claim(name), _validated(layer), inputs, tensors)
                self.shapes[node.name] = layer.output_shape(tuple(self.shapes[each] for each in inputs))
                self.nodes.append(node)
                inputs = (node.name,)
        except (Unrunnable, ValueError, KeyError) as error:
            raise Unrunnable(f"block {name}: {error}") from None
        return inputs[0]

    def _tensors(self, block: Block, prefix: str) -> dict[str, str]:
        own = block.parameters or []
        if block.is_generated:
            return dict(zip(_recorded_layer(block).tensor_specs(), (self._names[each] for each in own), strict=True))
        if block.kind == _ATTENTION:
            pairs = zip(["key", "query", "value", "out_proj"], block.children or [], strict=False)
            return {
                f"{part}.{each.rpartition('_')[2]}": self._names[each]
                for part, child in pairs
                for each in child.parameters or []
            }
        return {role_of(each.removeprefix(prefix)): self._names[each] for each in own}

    def _layers(self, block: Block, name: str, shape: tuple[int, ...], roles: set[str]) -> tuple[Layer, ...]:
        if block.kind not in ("LambdaBlock", "ParallelBlock"):
            return (self._layer(block, name, shape, roles),)
        found = identify(block.function, self._sidecar, shape)
        is_djl_own = block.function and (block.function.java_class or "").startswith("ai.djl.")
        if found == (layers.Activation("identity"),) and not is_djl_own:
            detail = "its function returned its input, and is taken to pass the gradient too; --arch can say otherwise"
            self.findings.append(Finding("assumed", name, detail))
        elif block.function and block.function.may_stop_gradient:
            detail = (
                f"{block.function.java_class} comes from a class that calls stopGradient, which a sample cannot show; "
                "the gradient is taken to pass here, and --arch can say otherwise"
            )
            self.findings.append(Finding("assumed", name, detail))
        return found

    def _layer(self, block: Block, name: str, shape: tuple[int, ...], roles: set[str]) -> Layer:
        def size(key: str) -> int:
            if (value := block.setting(key, int)) < 1:
                raise Unrunnable(f"its {key} is {value}")
            return value

        if block.is_generated:
            return _recorded_layer(block)
        if block.kind == _ATTENTION:
            width, heads = size("embeddingSize"), size("headCount")
            rate = sum(child.setting("rate", float) for child in block.children or [] if child.kind == "Dropout")
            return layers.SelfAttention(shape[-1], heads, width // heads, width, dropout=rate)
        if block.kind == "Linear":
            return layers.Dense(shape[-1], size("units"), "bias" in roles)
        if block.kind in ("Conv1d", "Conv2d", "Conv3d", "Conv1dTranspose", "Conv2dTranspose"):
            kernel, stride, dilation, padding = (
                block.setting(key, tuple[int, ...]) for key in ("kernelShape", "stride", "dilation", "padding")
            )
            if min(kernel + stride + dilation, default=0) < 1 or min(padding, default=0) < 0:
                raise Unrunnable("its window is not valid")
            window = layers.Window(kernel, stride, dilation, tuple((pad, pad) for pad in padding))
            if not block.kind.endswith("Transpose"):
                return layers.Conv(shape[0], size("filters"), window, size("groups"), "bias" in roles)
            if size("filters") != shape[0]:
                raise Unrunnable(
                    "DJL swaps the axes of its weight, and so runs it only with as many filters as channels"
                )
            extra = block.setting("outPadding", tuple[int, ...])
            return layers.ConvTranspose(shape[0], shape[0], window, size("groups"), "bias" in roles, extra)
        if block.kind == "BatchNorm":
            momentum = round(1 - block.setting("momentum", float), 12)
            norm = layers.BatchNorm(size("inChannels"), block.setting("epsilon", float), momentum, size("axis"))
            return replace(norm, unbiased=not self._on_mxnet)
        if block.kind == "LayerNorm":
            return layers.LayerNorm(block.setting("normalizedShape", tuple[int, ...]), block.setting("epsilon", float))
        if block.kind == "Dropout":
            return layers.Dropout(block.setting("rate", float))
        if block.kind == "Embedding":
            return layers.Embedding(size("numEmbeddings"), size("embeddingSize"))
        if block.kind == "IdEmbedding":
            return layers.Embedding(size("dictionarySize"), size("embeddingSize"))
        if block.kind == "Prelu":
            return layers.PRelu()
        if block.kind in _CELLS:
            plain = layers.Recurrent(_CELLS[block.kind], shape[-1], size("stateSize"), size("numLayers"))
            return self._recurrent(block, name, plain)
        raise Unrunnable(f"crossckpt has no layer for {block.java_class}")

    def _recurrent(self, block: Block, name: str, layer: layers.Recurrent) -> Layer:
        both_ways, biased = block.setting("bidirectional", bool), block.setting("hasBiases", bool)
        if not block.setting("batchFirst", bool) or block.setting("returnState", bool):
            raise Unrunnable("it takes time as its first axis, or also returns its state")
        if both_ways and biased and not self._on_mxnet:
            raise Unrunnable("DJL's PyTorch engine mixes up the tensors of a bidirectional layer that has biases")
        if block.setting("dropRate", float) and layer.depth > 1:
            self.findings.append(Finding("dropped", name, "training here has no dropout between its stacked layers"))
        is_relu = layer.cell == "rnn" and block.setting("activation", str) == "RELU"
        return replace(layer, bidirectional=both_ways, biases=2 * biased, activation="relu" if is_relu else "tanh")
