"""Turns a traced graph into a network, for given input shapes, and goes on past a problem so as to find them all."""

import builtins
import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from crossckpt.arch.torch_module.arithmetic import ARITHMETIC
from crossckpt.arch.torch_module.builder import (
    UNKNOWN,
    Builder,
    FinalStates,
    Flow,
    Free,
    RefusedError,
    SkippedError,
    Zeros,
)
from crossckpt.arch.torch_module.generated import HELPER_OPERATIONS
from crossckpt.arch.torch_module.helpers import is_helper
from crossckpt.arch.torch_module.modules import add_module, has_own_forward, label
from crossckpt.arch.torch_module.operations import OPERATIONS, activation
from crossckpt.arch.torch_module.spatial import SPATIAL
from crossckpt.arch.torch_module.structure import STRUCTURE
from crossckpt.arch.torch_module.tracing import Trace
from crossckpt.core.layers import Activation, Concat, Embedding, Flatten, MaskOf, Permute, Reshape, Select, Slice
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network, Node, Output
from crossckpt.core.shapes import Shape, ShapeError

_HANDLERS = OPERATIONS | SPATIAL | ARITHMETIC | STRUCTURE
_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, operator, builtins)
_IN_PLACE_OPERATORS = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}
_WITH_TENSORS = ("linear", "conv", "batch_norm", "layer_norm", "embedding")
_REARRANGES = (Flatten, Permute, Reshape, Select)
_KEEPS_INDICES = (Concat, Slice, *_REARRANGES)


class Translation:
    """problems: what no input shape would cure. misfits: layers that cannot take these shapes.

    dims: the shape that the network gives each tensor of the graph.
    """

    def __init__(self, trace: Trace, shapes: Mapping[str, Shape]) -> None:
        self._trace, self._shapes = trace, shapes
        module_names = (name for name, _ in trace.root.model.named_modules())
        self._builder = Builder(trace.inventory, shapes, module_names)
        self._outputs: tuple[Output, ...] = ()
        self.problems, self.findings = dict(trace.problems), self._builder.findings
        self.misfits: dict[str, str] = {}
        self.dims: dict[fx.Node, tuple[int | Free, ...]] = {}
        self.values: dict[fx.Node, Any] = {}
        for node in trace.graph.nodes:
            arguments, options = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            value = self.values[node] = self._attempt(node, arguments, options)
            if isinstance(value, Flow):
                self.dims[node] = value.dims
        self._index_inputs = self._find_index_inputs()

    @property
    def progress(self) -> int:
        return len(self.dims)

    @functools.cached_property
    def network(self) -> Network:
        nodes = list(self._builder.nodes.values())
        needed = {output.node for output in self._outputs} | {node.name for node in nodes if node.tensors}
        for node in reversed(nodes):
            needed.update(node.inputs if node.name in needed else ())
        inputs = (
            Input(name, shape, "int64" if name in self._index_inputs else "float32")
            for name, shape in self._shapes.items()
        )
        return Network(tuple(inputs), tuple(node for node in nodes if node.name in needed), self._outputs)

    def _attempt(self, node: fx.Node, arguments: Any, options: Any) -> object:
        place = self._name(node)
        try:
            if node.meta.get("autocast") and node.op != "get_attr":
                raise RefusedError("runs under autocast")
            self._builder.no_grad = node.meta.get("no_grad", False)
            return self._evaluate(node, arguments, dict(options))
        except SkippedError:
            pass
        except ShapeError as error:
            self.misfits[place] = str(error)
        except RefusedError as error:
            self.problems[place] = str(error)
        except (TypeError, ValueError, LookupError, ZeroDivisionError):
            if not any(each is UNKNOWN for each in (*arguments, *options.values())):
                self.problems[place] = "is called with arguments that are not supported"
        return UNKNOWN

    def _name(self, node: fx.Node) -> str:
        """Names the layers that the node will add, and returns how to refer to it in a message."""
        builder = self._builder
        builder.is_module = node.op == "call_module"
        if builder.is_module:
            module = self._trace.root.get_submodule(str(node.target))
            builder.name = str(node.target).partition(".")[2] or type(module).__name__.lower()
            return label(builder.name, module)
        builder.name = getattr(node.target, "__name__", str(node.target)).rstrip("_")
        builder.name = _IN_PLACE_OPERATORS.get(builder.name, builder.name)
        *_, scope = ["", *(path.partition(".")[2] for path, _ in node.meta.get("nn_module_stack", {}).values())]
        if scope and builder.name.startswith(_WITH_TENSORS) and has_own_forward(self._module(scope)):
            builder.name, builder.is_module = scope, True
        return "the result" if node.op == "output" else f"{node.name} in {f'{scope}.' if scope else ''}forward"

    def _module(self, path: str) -> torch.nn.Module:
        return self._trace.root.model.get_submodule(path)

    def _evaluate(self, node: fx.Node, arguments: Any, options: dict[str, Any]) -> object:
        builder, root = self._builder, self._trace.root
        match node.op:
            case "placeholder":
                return tuple(Flow(name, shape) for name, shape in self._shapes.items())
            case "get_attr":
                return functools.reduce(getattr, str(node.target).split("."), root)
            case "output":
                self._outputs = self._name_outputs(arguments[0])
                return None
            case "call_module":
                module = root.get_submodule(str(node.target))
                result = add_module(builder, module, *arguments, **options)
                is_in_place = getattr(module, "inplace", False)
            case _ if isinstance(node.target, type) and hasattr(node.target, "_fields"):
                return dict(zip(node.target._fields, arguments, strict=True))
            case _:
                name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
                is_in_place = options.pop("inplace", False) or name.endswith("_") or name in _IN_PLACE_OPERATORS
                options = {_NUMPY_SPELLINGS.get(key, key): value for key, value in options.items()}
                options |= {"counter": node.meta["counter"]} if "counter" in node.meta else {}
                result = self._handler(node, name)(builder, *arguments, **options)
        first = arguments[0] if arguments else options.get("input")
        if is_in_place and isinstance(first, FinalStates):
            first.sequence.stale = True
        elif is_in_place and isinstance(first, Flow) and isinstance(result, Flow):
            return first.overwrite_with(result)
        return result

    def _handler(self, node: fx.Node, name: str) -> Any:
        target = getattr(node.target, "__wrapped__", node.target)
        if is_helper(target):
            return HELPER_OPERATIONS[name]
        name = "threshold" if target is torch.nn.functional.threshold else name  # It calls itself _threshold.
        is_torch = node.op == "call_method" or any(getattr(each, name, None) is node.target for each in _NAMESPACES)
        key = _IN_PLACE_OPERATORS.get(name, name.rstrip("_"))
        if not is_torch or key not in _HANDLERS or node.target is torch.batch_norm:
            raise RefusedError("is not among the supported operations")
        return _HANDLERS[key]

    def _name_outputs(self, result: object) -> tuple[Output, ...]:
        builder = self._builder
        values = (
            list(result.values())
            if isinstance(result, dict)
            else result
            if isinstance(result, list | tuple)
            else [result]
        )
        names = [f"output_{index}" for index in range(len(values))] if values[1:] else ["output"]
        declared = getattr(self._trace.root.model, "output_names", None)
        if isinstance(result, dict):
            names = list(map(str, result))
        elif isinstance(declared, list | tuple) and len(declared) == len(values):
            names = list(map(str, declared))
        if not values or any(isinstance(each, list | tuple | dict | Zeros | None) for each in values):
            raise RefusedError("must be a tensor, or a flat tuple or dict of tensors")
        flows, taken = [builder.flow(each) for each in values], UniqueNames(builder.inputs)
        flows = [each if each.node in builder.nodes else activation(builder, each, "identity") for each in flows]
        ends = (self._with_sigmoid_last(flow.node) for flow in flows)
        return tuple(Output(taken.claim(name), end) for name, end in zip(names, ends, strict=True))

    def _with_sigmoid_last(self, end: str) -> str:
        """A loss tells probabilities from logits by the last layer, so a sigmoid moves past a final squeeze."""
        nodes = self._builder.nodes
        after, node = [], nodes[end]
        while (isinstance(node.layer, _REARRANGES) or node.layer == Activation("identity")) and node.inputs[0] in nodes:
            after.append(node)
            node = nodes[node.inputs[0]]
        if after and node.layer == Activation("sigmoid"):
            end = node.inputs[0]
            for each in (*reversed(after), node):
                end = self._builder.repeat(each, end)
        return end

    def _find_index_inputs(self) -> set[str]:
        nodes: list[Node] = list(self._builder.nodes.values())
        indices = set(self._builder.index_inputs)
        for node in reversed(nodes):
            if isinstance(node.layer, Embedding) or node.name in indices:
                indices.update(node.inputs)
        for node in nodes:
            if isinstance(node.layer, _KEEPS_INDICES) and not indices.isdisjoint(node.inputs):
                indices.add(node.name)
            elif not isinstance(node.layer, Embedding | MaskOf) and not indices.isdisjoint(node.inputs):
                self.problems[node.name] = "computes with a tensor that also holds an embedding's indices"
        return indices
