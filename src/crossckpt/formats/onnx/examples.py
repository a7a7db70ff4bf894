"""Runs the file itself in onnxruntime, for the outputs that anything made from it must give."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.layers.exported import Port
from crossckpt.core.limits import MOST_EXAMPLE_ELEMENTS, require_at_most
from crossckpt.core.network import Input, Network
from crossckpt.core.shapes import ShapeError, agree
from crossckpt.core.tensor import Array, Tensor
from crossckpt.engine import probing, runtime
from crossckpt.formats.onnx.file import FLOATS, Opened
from crossckpt.graph.exported import inlining, stored
from crossckpt.graph.exported.describing import index_limits

TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2
_SIZES = (7, 32, 64, 224)
_LATEST_OPSET = 21  # Of onnxruntime 1.19. Later ones give the operators of opset 17 only further types.
_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Array]
    outputs: dict[str, Array]


@dataclass(frozen=True)
class Interface:
    """`rows` is the batch size that the file fixes, if it does. `examples` has two batches, as unlike as it takes."""

    inputs: tuple[Input, ...]
    ports: tuple[Port, ...]
    outputs: dict[str, Port]
    left_out: tuple[str, ...]
    rows: int | None
    examples: tuple[Example, ...]
    tolerance: float

    def error(self, network: Network, tensors: Mapping[str, Tensor], *, as_in_training: bool = False) -> float:
        """The worst relative error of the network's outputs."""
        arrays = {
            name: each.numpy().astype(np.float32) if each.is_float else each.numpy() for name, each in tensors.items()
        }
        errors = [0.0]
        for example in self.examples:
            feeds = {each.name: example.inputs[each.name].astype(each.dtype) for each in network.inputs}
            for name, found in probing.outputs(network, arrays, feeds, as_in_training=as_in_training).items():
                expected = example.outputs[name].astype(np.float32)
                if found.shape != expected.shape or (np.isfinite(found) != np.isfinite(expected)).any():
                    return np.inf
                finite = np.isfinite(expected)
                gap, size = (
                    np.abs(each).max(initial=0) for each in (found[finite] - expected[finite], expected[finite])
                )
                errors.append(float(gap / max(size, 1e-30)))
        return max(errors)


def interface_of(opened: Opened, input_shape: tuple[int, ...] | None) -> Interface:
    runner = _Runner(opened, input_shape)
    labels = list(dict.fromkeys(size for port in runner.ports for size in port.shape if isinstance(size, str)))
    sizes, first = runner.first_that_runs(labels)
    rows, old = len(next(iter(first.inputs.values()))), np.array([sizes[label] for label in labels], int)
    ends = {name: each for name, each in first.outputs.items() if _is_batch_of_floats(each, rows)}
    # Free sizes that are each their own, else that go together, else that stay as they are.
    for changed in (old * 2 + np.arange(len(old)), old * 2, old // 2, old):
        try:
            second = runner.run(runner.rows or rows + 1, dict(zip(labels, changed.tolist(), strict=True)))
        except _RunError as error:
            failure = error
            continue
        names = {(sizes[label], new): label for label, new in zip(labels, changed.tolist(), strict=True)}
        ends = {
            name: each
            for name, each in ends.items()
            if _is_batch_of_floats(second.outputs[name], runner.rows or rows + 1)
        }
        pairs = {
            name: list(zip(each.shape, second.outputs[name].shape, strict=False))[1:] for name, each in ends.items()
        }
        if all(a == b or (a, b) in names for each in pairs.values() for a, b in each):
            break
    else:
        raise UnsupportedError(
            f"{opened.path}: axis 0 of its inputs must be the batch, and another size fails ({failure})."
        )
    if not ends:
        raise UnsupportedError(f"{opened.path}: expected an output of floats with the batch on axis 0, found none.")
    meant = {
        label: old if old == new else names[old, new]
        for label, old, new in zip(labels, old.tolist(), changed.tolist(), strict=True)
    }
    ports = [Port(tuple(meant.get(n, n) for n in each.shape), each.limit, each.default) for each in runner.ports]  # type: ignore[arg-type]
    inputs = [
        Input(
            name, port.row, "int64" if name in runner.indices else "float32", x.shape[1:] if None in port.row else None
        )
        for (name, x), port in zip(first.inputs.items(), ports, strict=True)
    ]
    outputs = {name: Port(tuple(a if a == b else names[a, b] for a, b in each)) for name, each in pairs.items()}
    is_half = any(tensor.dtype in ("float16", "bfloat16") for tensor in opened.weights.values())
    left_out = tuple(name for name in first.outputs if name not in outputs)
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    return Interface(tuple(inputs), tuple(ports), outputs, left_out, runner.rows, (first, second), tolerance)


class _RunError(Exception):
    pass


class _Runner:
    def __init__(self, opened: Opened, input_shape: tuple[int, ...] | None) -> None:
        self._opened, self._model, self._stated = opened, copy.deepcopy(opened.model), input_shape
        self._model.opset_import[0].version = min(opened.opset, _LATEST_OPSET)
        inlining.keep_from_fusing(self._model.graph)
        self._weights = {name: tensor.numpy() for name, tensor in opened.weights.items()}
        limits = index_limits(self._model.graph, {name: (*each.shape, 1)[0] for name, each in opened.weights.items()})
        self.indices = {each.name for each in opened.inputs if each.type.tensor_type.elem_type not in FLOATS} | {
            *limits
        }
        if not opened.inputs:
            raise UnsupportedError(f"{opened.path}: expected a model with inputs, found none.")
        self.ports = [self._port(at, each, limits.get(each.name)) for at, each in enumerate(opened.inputs)]
        self.rows = max(
            each.type.tensor_type.shape.dim[0].dim_value if each.type.tensor_type.shape.dim else 0
            for each in opened.inputs
        )
        self.rows = self.rows if self.rows > 0 else None

    def _port(self, at: int, declared: onnx.ValueInfoProto, limit: int | None) -> Port:
        path, name, tensor = self._opened.path, declared.name, declared.type.tensor_type
        if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING) or (
            tensor.HasField("shape") and not tensor.shape.dim
        ):
            raise UnsupportedError(
                f"{path}: expected input {name!r} to be numbers with a batch axis, found another type."
            )
        stated = self._stated if at == 0 else None
        if not tensor.HasField("shape") and not stated:
            raise UsageError(f"{path}: it does not give the shape of input {name!r}. Pass --input-shape.")
        dims = enumerate(tensor.shape.dim[1:], start=1)
        shape = tuple(
            each.dim_value if each.dim_value > 0 else each.dim_param or f"x{at}_axis{axis}" for axis, each in dims
        )
        is_whole = name in self.indices
        limit = 2 if tensor.elem_type == onnx.TensorProto.BOOL else limit
        return Port(
            shape if tensor.HasField("shape") else stated or (), limit, _DEFAULTS.get(name) if is_whole else None
        )

    def first_that_runs(self, labels: Sequence[str]) -> tuple[dict[str, int], Example]:
        failures = []
        for sizes in self._guesses(labels):
            try:
                return sizes, self.run(self.rows or 2, sizes)
            except _RunError as error:
                failures.append(error)
        remedy = " Pass --input-shape, without the batch axis." if labels else ""
        raise UnsupportedError(f"{self._opened.path}: onnxruntime cannot run it ({failures[0]}).{remedy}")

    def _guesses(self, labels: Sequence[str]) -> Iterator[dict[str, int]]:
        given: dict[str, int] = {}
        if self._stated:
            try:
                pairs = zip(self.ports[0].shape, agree(self.ports[0].row, self._stated), strict=True)
            except ShapeError as error:
                raise UsageError(f"--input-shape: {self._opened.path} {error}.") from None
            given = {label: size for label, size in pairs if isinstance(label, str) and size}
        for size in dict.fromkeys([*given.values(), *_SIZES] if set(labels) - set(given) else _SIZES[:1]):
            yield dict.fromkeys(labels, size) | given

    def run(self, rows: int, sizes: Mapping[str, int]) -> Example:
        rng, inputs = np.random.default_rng(rows + sum(sizes.values())), {}
        for declared, port in zip(self._opened.inputs, self.ports, strict=True):
            shape = (rows, *(sizes[each] if isinstance(each, str) else each for each in port.shape))
            what = f"elements in a batch for input {declared.name!r}"
            require_at_most(self._opened.path, math.prod(shape), MOST_EXAMPLE_ELEMENTS, what)
            values: Array
            if declared.name not in self.indices:
                values = rng.standard_normal(shape)
            else:
                values = rng.integers(port.limit, size=shape) if port.limit else np.ones(shape)
            inputs[declared.name] = values.astype(helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type))
        try:
            outputs = runtime.run_once(self._model, inputs | self._weights)
        except Exception as error:  # onnxruntime's errors share no base.
            raise _RunError(stored.first_line(error).rpartition(" : ")[2]) from error
        return Example(inputs, dict(zip((each.name for each in self._model.graph.output), outputs, strict=True)))


def _is_batch_of_floats(value: object, rows: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape[:1] == (rows,)
