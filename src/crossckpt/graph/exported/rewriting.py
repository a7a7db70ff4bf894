"""Rebuilds an exported graph for one batch shape, from operators whose gradients onnxruntime gets right.

Whatever only shapes decide is computed here, so each rule sees plain numbers.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.layers.exported import Exported
from crossckpt.core.network import Node
from crossckpt.core.shapes import known, show
from crossckpt.graph.builder import OPSET, GraphBuilder
from crossckpt.graph.exported import arithmetic, images, rearranging, recurrence, stored
from crossckpt.graph.exported.values import FLOATS, Call, NoGradientError, Value, evaluate, name_of
from crossckpt.graph.layers.site import Site, TrainingPass

RULES: dict[str, Callable[[Call], str | list[str]]] = {
    **arithmetic.RULES, **images.RULES, **rearranging.RULES, **recurrence.RULES,
}  # fmt: skip
# Their own gradients agree with autograd.
NATIVE = {
    "Abs", "Add", "Cos", "Div", "Erf", "Exp", "Gather", "Gemm", "Log", "Mul", "Neg", "Relu", "Sin", "Slice", "Sqrt",
    "Sub", "Tanh", "Where",
}  # fmt: skip
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_MOST_FOLDED = 1 << 20
_MOST_SHAPE_DATA = 4096

_Item = Value | list[Value]


def lower(layer: Exported, site: Site) -> list[str]:
    return [name_of(each, site) for each in _outputs(layer, site)]


def gradient_sources(layer: Exported, rows: int, shapes: Sequence[tuple[int, ...]]) -> list[set[str]]:
    """For each output, the parameters that its gradient reaches."""
    inputs = tuple(f"x{index}" for index in range(len(shapes)))
    node, tensors = Node.of("graph", layer, *inputs), {role: f"tensor:{role}" for role in layer.tensors}
    outputs = _outputs(layer, Site(node, inputs, tuple(shapes), tensors, GraphBuilder(), TrainingPass(rows)))
    return [{role for bit, role in enumerate(sorted(layer.tensors)) if each.sources >> bit & 1} for each in outputs]


def _outputs(layer: Exported, site: Site) -> list[Value]:
    assert site.training is not None
    graph, rows = stored.parse(layer.graph, site.node.name), site.training.rows
    names, roles = stored.operands(layer, site, graph), stored.roles(layer.tensors)
    shapes = {f"x{index}": (rows, *(known(shape) or ())) for index, shape in enumerate(site.shapes)}
    shapes |= {key: layer.tensors[role].shape for key, role in roles.items()}
    bits = {key: 1 << bit for bit, (key, role) in enumerate(roles.items()) if not layer.tensors[role].is_buffer}
    rewriter = _Rewriter(site)
    for each in graph.input:
        key, dtype = each.name, each.type.tensor_type.elem_type
        rewriter.items[key] = Value(names[key], shapes[key], dtype, sources=bits.get(key, 0))
    rewriter.run(graph)

    ends = {each.name: rewriter.value(each.name) for each in graph.output}
    for name, value in ends.items():
        if name.startswith("guard") and not (value.data is not None and value.data.all()):
            raise rewriter.misfit("its forward would take another path than when it was exported")
        if role := roles.get(name.replace("new", "t")):
            site.training.new_buffers[site.node.tensors[role]] = name_of(value, site)
    site.training.counters.extend(site.node.tensors[role] for role in layer.counters)
    outputs = [ends[f"y{index}"] for index in range(len(layer.outputs))]
    for value, shape in zip(outputs, layer.output_shapes(site.shapes), strict=True):
        if value.shape != (rows, *shape):
            raise rewriter.misfit(f"it gives {show(value.shape)} in place of {show((rows, *shape))}")
    return outputs


class _Rewriter:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.items: dict[str, _Item] = {}

    def value(self, name: str) -> Value:
        item = self.items.get(name)
        if not isinstance(item, Value):
            raise self._refusal(f"it needs {name!r}, a list or a side result that has no gradient")
        return item

    def misfit(self, problem: str) -> MismatchError:
        assert self.site.training is not None
        return MismatchError(
            f"layer {self.site.node.name!r} cannot take a batch of {self.site.training.rows} with rows of "
            f"{', '.join(map(show, self.site.shapes))}: {problem}. Give it data of another shape, or convert it again "
            "with --input-shape."
        )

    def run(self, graph: onnx.GraphProto) -> None:
        self.items |= {each.name: Value.of(numpy_helper.to_array(each)) for each in graph.initializer}
        for node in graph.node:
            try:
                self.items.update(zip(node.output, self._results(node), strict=False))
            except NoGradientError as error:
                raise self._refusal(f"its {node.op_type} has no gradient {error}") from None

    def _refusal(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"layer {self.site.node.name!r} cannot be trained here: {problem}.")

    def _results(self, node: onnx.NodeProto) -> Sequence[_Item]:
        kind, settings = node.op_type, stored.attributes(node)
        if "Sequence" in kind:
            return self._of_sequence(node)
        if kind in _RANDOM:
            raise self._refusal(f"its {kind} draws random numbers that a resumed run could not repeat")
        inputs = [self.value(name) if name else None for name in node.input]
        present = [each for each in inputs if each]
        if kind == "Constant" and "value" in settings:
            return [Value.of(numpy_helper.to_array(settings["value"]))]
        if kind in ("Shape", "Size"):
            sizes = present[0].shape[settings.get("start") : settings.get("end")]
            return [Value.of(np.array(sizes if kind == "Shape" else present[0].size, np.int64))]
        if kind == "If" and present[0].data is not None:
            branch = settings["then_branch" if present[0].data.all() else "else_branch"]
            self.run(branch)
            return [self.items[each.name] for each in branch.output]
        if any(stored.subgraphs(node)):
            raise self._refusal(f"its {kind} lets the data decide what runs")
        if kind == "CastLike":
            return self._results(helper.make_node("Cast", node.input[:1], node.output, to=present[1].dtype))
        if kind == "Identity" or (kind == "Cast" and settings["to"] == present[0].dtype):
            return present
        if kind == stored.DETACH:
            return [self._detached(present[0])]
        if kind == "Gather" and (indices := present[1].data) is not None and indices.size:
            size = present[0].shape[settings.get("axis", 0)]
            if not -size <= indices.min() <= indices.max() < size:
                raise self.misfit(f"it would look up position {indices.max()} in a table of {size}")
        results = self._inferred(node)
        is_constant = kind != "Dropout" and all(each.data is not None for each in present)
        if is_constant and all(each.size <= _MOST_FOLDED for each in results):
            return self._folded(node)
        return self._emitted(Call(self.site, kind, inputs, settings, results))

    def _emitted(self, call: Call) -> list[Value]:
        floats = [each for each in call.inputs if each and each.dtype in FLOATS]
        sources = 0
        for each in floats:
            sources |= each.sources
        gives_floats = call.results[0].dtype in FLOATS
        if not gives_floats and call.kind not in _COMPARISONS:
            call.inputs = [each and self._detached(each) for each in call.inputs]
        if call.kind in RULES and gives_floats:
            found = RULES[call.kind](call)
            names = [found] if isinstance(found, str) else found
        elif sources and gives_floats and call.kind not in NATIVE:
            raise NoGradientError("in onnxruntime")
        else:
            names = self.site.graph.op_with_outputs(call.kind, len(call.results), *call.names, **call.settings)
        for result, name in zip(call.results, names, strict=False):
            result.name, result.sources = name, sources if result.dtype in FLOATS else 0
        return call.results[: len(names)]

    def _detached(self, value: Value) -> Value:
        if value.data is not None or value.dtype != onnx.TensorProto.FLOAT:
            return value
        return Value(self.site.graph.detach(value.name, value.shape), value.shape, value.dtype)

    def _inferred(self, node: onnx.NodeProto) -> list[Value]:
        inputs = {name: self.value(name) for name in node.input if name}
        types = {name: helper.make_tensor_type_proto(each.dtype, each.shape) for name, each in inputs.items()}
        data = {
            name: numpy_helper.from_array(each.data)
            for name, each in inputs.items()
            if each.data is not None and each.size <= _MOST_SHAPE_DATA
        }
        schema, opsets = onnx.defs.get_schema(node.op_type, OPSET), [helper.make_opsetid("", OPSET)]
        # Inference skips an output that has no name, and wants a type for an input that has none.
        named = helper.make_node(node.op_type, node.input, [name or f"#{at}" for at, name in enumerate(node.output)])
        named.attribute.extend(node.attribute)
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, named, types | {"": onnx.TypeProto()}, data, None, opsets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise self.misfit(f"its {node.op_type} fails ({stored.first_line(error)})") from error
        results = []
        for name in named.output:
            tensor = found.get(name, onnx.TypeProto()).tensor_type
            if not tensor.HasField("shape") or not all(size.HasField("dim_value") for size in tensor.shape.dim):
                if all(each.data is not None for each in inputs.values()):
                    return []
                raise self._refusal(f"the data decides the shape that its {node.op_type} gives")
            results.append(Value("", tuple(size.dim_value for size in tensor.shape.dim), tensor.elem_type))
        if node.op_type == "Reshape" and results[0].size != inputs[node.input[0]].size:
            raise self.misfit(f"it would reshape {show(inputs[node.input[0]].shape)} to {show(results[0].shape)}")
        return results

    def _folded(self, node: onnx.NodeProto) -> list[Value]:
        feeds = {name: data for name in node.input if name and (data := self.value(name).data) is not None}
        try:
            arrays = evaluate([node], feeds, node.output)
        except Exception as error:
            raise self.misfit(f"its {node.op_type} fails ({stored.first_line(error)})") from error
        return [Value.of(each) for each in arrays]

    def _of_sequence(self, node: onnx.NodeProto) -> Sequence[_Item]:
        """Lists of tensors block the gradient, so they exist only here."""
        items, axis = self.items.get(node.input[0]) if node.input else None, stored.attributes(node).get("axis", 0)
        second = self.items[node.input[1]] if node.input[1:] else None
        number = second.data if isinstance(second, Value) else None
        if node.op_type == "SequenceConstruct":
            return [[self.value(name) for name in node.input]]
        if node.op_type == "SequenceAt" and isinstance(items, list) and number is not None:
            if not -len(items) <= number.item() < len(items):
                raise self.misfit(f"it would take item {number.item()} of {len(items)}")
            return [items[number.item()]]
        if node.op_type == "SplitToSequence" and isinstance(items, Value) and number is not None:
            size = items.shape[axis]
            steps = number if number.ndim else np.diff([*range(0, size, number.item()), size])
            self.items["#sizes"] = Value.of(steps.astype(np.int64))
            parts = [f"#{index}" for index in range(len(steps))]
            split = helper.make_node("Split", [node.input[0], "#sizes"], parts, axis=axis)
            return [[each for each in self._results(split) if isinstance(each, Value)]]
        raise NoGradientError("in onnxruntime")
