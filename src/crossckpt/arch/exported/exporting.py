"""Traces a module into an ONNX model that takes every tensor as an input, so that none is folded, merged or renamed.

The TorchScript exporter does it: it needs no further package, and takes a fiftieth of the time of the newer one.
"""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from unittest import mock

import onnx
import torch
from torch import Tensor, nn

from crossckpt.arch.exported.modes import Exporting
from crossckpt.arch.exported.signature import Signature
from crossckpt.arch.exported.subject import ExportError, Subject
from crossckpt.arch.exported.substitutes import apply_function
from crossckpt.graph.builder import IR_VERSION, OPSET
from crossckpt.graph.exported import stored


class _Pass(nn.Module):
    """The subject is no child, so the exporter finds no weights of its own."""

    def __init__(self, subject: Subject, signature: Signature, training: bool, counters: Collection[str]) -> None:
        super().__init__()
        self.subject, self.signature, self.is_training, self.counters = subject, signature, training, counters
        self.names: list[str] = []

    def forward(self, *operands: Tensor) -> tuple[Tensor, ...]:
        arguments = self.signature.arguments
        functions = mock.patch.object(torch.autograd.Function, "apply", classmethod(apply_function))
        with functions, Exporting(operands, self.is_training) as watcher:
            outcome = self.subject.run(arguments, operands[: len(arguments)], self.is_training)
        ends = {f"y{at}": outcome.outputs[name].float() for at, name in enumerate(self.signature.outputs)}
        if self.is_training:
            keys = {role: key for key, role in stored.roles(self.subject.tensors).items()}
            changed = (name for name in outcome.new_buffers if name not in self.counters)
            ends |= {keys[name].replace("t", "new"): outcome.new_buffers[name] for name in changed}
            ends |= {f"guard{at}": each for at, each in enumerate(watcher.guards)}
        self.names = list(ends)
        return tuple(ends.values())


def export(
    subject: Subject, signature: Signature, inputs: Sequence[Tensor], training: bool, counters: Collection[str]
) -> onnx.ModelProto:
    wrapper, stream = _Pass(subject, signature, training, counters), io.BytesIO()
    free = {
        f"x{at}": {axis: size for axis, size in enumerate(("batch", *port.shape)) if isinstance(size, str)}
        for at, port in enumerate(signature.inputs)
    }
    try:
        with _quiet(), _traced_lengths(subject.module):
            torch.onnx.export(
                wrapper,
                (*inputs, *subject.tensors.values()),
                stream,  # type: ignore[arg-type]
                input_names=[*free, *stored.roles(subject.tensors)],
                dynamic_axes=free,
                opset_version=OPSET,
                dynamo=False,
                do_constant_folding=False,
                training=torch.onnx.TrainingMode.PRESERVE,
            )
    except ExportError:
        raise
    except Exception as error:
        problem = stored.first_line(error).partition(". ")[0].partition(" [Caused by")[0]
        raise ExportError(f"PyTorch's exporter fails ({problem})") from error
    return _tidied(onnx.load_from_string(stream.getvalue()), wrapper.names)


def _tidied(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    graph = model.graph
    if foreign := [node for node in stored.all_nodes(graph) if node.domain not in ("", stored.DOMAIN)]:
        raise ExportError(f"its {foreign[0].op_type} is no ONNX operator")
    for name, output in zip(names, graph.output, strict=True):
        graph.node.add(op_type="Identity", input=[output.name], output=[name])
        output.name = name
    stored.prune(graph)
    # The exporter numbers values anew in each process, and notes paths on this machine.
    values = (name for node in stored.all_nodes(graph) for name in node.output if name and name not in names)
    stored.rename(graph, {name: f"v{index}" for index, name in enumerate(values)})
    for node in stored.all_nodes(graph):
        node.ClearField("name")
        node.ClearField("doc_string")
    for output in graph.output:
        for size in output.type.tensor_type.shape.dim:
            size.Clear()
        output.type.tensor_type.shape.SetInParent()
    del graph.value_info[:]
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=IR_VERSION)


@contextlib.contextmanager
def _traced_lengths(module: nn.Module) -> Iterator[None]:
    """`len(x)` would fix the batch size, so the module's own files get a `len` that is traced."""

    def length(value: Any) -> Any:
        return value.size(0) if isinstance(value, Tensor) else len(value)

    spaces = (getattr(type(each).forward, "__globals__", {}) for each in module.modules())
    with contextlib.ExitStack() as restore:
        for names in spaces:
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                restore.callback(names.pop, "len")
                names["len"] = length
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of what the check settles, and prints a whole graph from C++ when it fails."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        with warnings.catch_warnings(), open(os.devnull, "w") as sink:  # noqa: PTH123
            warnings.simplefilter("ignore")
            for number in saved:
                os.dup2(sink.fileno(), number)
            with contextlib.redirect_stdout(sink):
                yield
    finally:
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)
