"""The calls into onnxruntime."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from crossckpt.core.errors import MachineError, UnsupportedError
from crossckpt.core.tensor import Array
from crossckpt.engine import Device
from crossckpt.graph.forward import ForwardGraph

_ERRORS_ONLY = 3


def require_training(device: Device) -> None:
    if not hasattr(_native(), "GradientGraphBuilder"):
        raise MachineError(
            "Training needs onnxruntime-training, and the installed onnxruntime is a build without it. Use Python 3.10 "
            f"to 3.12 (this is {sys.version_info.major}.{sys.version_info.minor}) in an environment with no other "
            "onnxruntime package. There is no build for Linux on Arm."
        )
    if device == "cuda":
        raise MachineError("This release cannot train on CUDA, and will not use the CPU instead. Pass --device cpu.")


def with_backward_pass(forward: ForwardGraph, parameters: Iterable[str]) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The forward graph with gradients as further outputs, and their names by parameter."""
    values = {name: forward.tensors[name] for name in parameters}
    # The gradient of a pool kills the process if its input's shape is not written in the graph.
    with_shapes = onnx.shape_inference.infer_shapes(forward.model, strict_mode=True, data_prop=True)
    try:
        builder = _native().GradientGraphBuilder(
            with_shapes.SerializeToString(), {forward.minimized}, set(values.values()), forward.minimized, _options()
        )
        builder.build()
    except RuntimeError as error:
        raise UnsupportedError(f"onnxruntime cannot derive this network's gradients: {error}") from error
    model = onnx.load_from_string(builder.get_model())
    graph = model.graph
    real_inputs = [each for each in graph.input if each.name not in forward.detached]
    del graph.input[:]
    graph.input.extend(real_inputs)
    graph.node.extend(onnx.helper.make_node("Identity", [value], [name]) for name, value in forward.detached.items())
    published = {each.name for each in graph.output}
    graph.output.extend(each for each in forward.model.graph.output if each.name not in published)
    return model, {name: f"{value}_grad" for name, value in values.items()}


def run_once(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    return list(_session(model).run(None, dict(inputs)))


class BoundSession:
    """A graph whose inputs and outputs are fixed arrays, so that a run copies nothing."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._arrays = [*inputs.values(), *outputs.values()]  # The binding holds bare addresses.
        self._session = _session(model)
        self._binding = self._session.io_binding()
        for bind, arrays in [(self._binding.bind_input, inputs), (self._binding.bind_output, outputs)]:
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def _session(model: onnx.ModelProto) -> Any:
    # This fusion can lose an input when both terms of a sum are products, as in a recurrent layer without biases.
    return _onnxruntime().InferenceSession(
        model.SerializeToString(), _options(), ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def _options() -> Any:
    options = _onnxruntime().SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    return options


def _native() -> Any:
    return _onnxruntime().capi._pybind_state


def _onnxruntime() -> Any:
    # Recent builds of plain onnxruntime send telemetry unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # On import it tries its own training package, which is not used here and spends seconds importing torch.
    modules: dict[str, Any] = sys.modules
    hide_training = "onnxruntime" not in modules
    if hide_training:
        modules["onnxruntime.training"] = None
    try:
        import onnxruntime
    except ImportError as error:
        raise MachineError(f"onnxruntime cannot be loaded ({error}). Install crossckpt again.") from error
    finally:
        if hide_training:
            del modules["onnxruntime.training"]
    return onnxruntime
