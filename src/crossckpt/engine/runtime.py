"""The calls into onnxruntime."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx

from crossckpt.core.errors import MachineError, UnsupportedError
from crossckpt.core.tensor import Array
from crossckpt.engine import Device

# A failure is raised anyway, so the log would only repeat it.
_FATAL_ONLY = 4


def require_training(device: Device) -> None:
    if not hasattr(_native(), "GradientGraphBuilder"):
        raise MachineError(
            "Training needs onnxruntime-training, and the installed onnxruntime is a build without it. Use Python 3.10 "
            f"to 3.12 (this is {sys.version_info.major}.{sys.version_info.minor}) in an environment with no other "
            "onnxruntime package. There is no build for Linux on Arm."
        )
    if device == "cuda":
        raise MachineError("This release cannot train on CUDA, and will not use the CPU instead. Pass --device cpu.")


def gradient_name(value: str) -> str:
    return f"{value}_grad"


def runnable(
    forward: onnx.ModelProto, detached: Mapping[str, str], minimized: str, differentiated: Collection[str]
) -> onnx.ModelProto:
    """The forward graph, with the gradients of these of its inputs as further outputs. `detached` is its builder's."""
    model = _with_backward_pass(forward, minimized, differentiated) if differentiated else copy.copy(forward)
    graph = model.graph
    real_inputs = [each for each in graph.input if each.name not in detached]
    del graph.input[:]
    graph.input.extend(real_inputs)
    graph.node.extend(onnx.helper.make_node("Identity", [value], [name]) for name, value in detached.items())
    published = {each.name for each in graph.output}
    graph.output.extend(each for each in forward.graph.output if each.name not in published)
    return model


def _with_backward_pass(forward: onnx.ModelProto, minimized: str, values: Collection[str]) -> onnx.ModelProto:
    # The gradient of a pool kills the process if its input's shape is not written in the graph.
    with_shapes = onnx.shape_inference.infer_shapes(forward, strict_mode=True, data_prop=True)
    try:
        builder = _native().GradientGraphBuilder(
            with_shapes.SerializeToString(), {minimized}, set(values), minimized, _options()
        )
        builder.build()
    except RuntimeError as error:
        raise UnsupportedError(f"onnxruntime cannot derive this network's gradients: {error}") from error
    return onnx.load_from_string(builder.get_model())


def run_once(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    options = _onnxruntime().RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return list(_session(model).run(None, dict(inputs), options))


class BoundSession:
    """A graph whose inputs and outputs are fixed arrays, so that a run copies nothing."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._arrays = [*inputs.values(), *outputs.values()]  # The binding holds bare addresses.
        self._session = _session(model)
        self._binding = self._session.io_binding()
        for bind, arrays in [(self._binding.bind_input, inputs), (self._binding.bind_output, outputs)]:
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        # Past the Python wrapper, which costs a small model a twentieth of its step.
        native, binding = self._session._sess, self._binding._iobinding
        self.run: Callable[[], None] = functools.partial(native.run_with_iobinding, binding, None)


def _session(model: onnx.ModelProto) -> Any:
    # This fusion can lose an input when both terms of a sum are products, as in a recurrent layer without biases.
    return _onnxruntime().InferenceSession(
        model.SerializeToString(), _options(), ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def _options() -> Any:
    options = _onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # torchrun sets this so that ranks do not compete for cores. onnxruntime does not read it.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        options.intra_op_num_threads = min(int(threads), os.cpu_count() or 1)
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
