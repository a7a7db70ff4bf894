"""The calls into onnxruntime."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from crossckpt.core.errors import MachineError, MismatchError, UnsupportedError
from crossckpt.core.tensor import Array
from crossckpt.engine import Device
from crossckpt.engine.hardware import CPU, Hardware, asked_threads

if TYPE_CHECKING:
    import onnx

# A failure is raised anyway, so the log would only repeat it.
_FATAL_ONLY = 4


def providers() -> list[str]:
    """Those that were built in, whether or not this machine can run them."""
    return list(_onnxruntime().get_available_providers())


def version() -> str:
    return str(_onnxruntime().__version__)


def require_training() -> None:
    if not hasattr(_native(), "GradientGraphBuilder"):
        raise MachineError(
            "Training needs onnxruntime-training, and the installed onnxruntime is a build without it. Use Python 3.10 "
            f"to 3.12 (this is {sys.version_info.major}.{sys.version_info.minor}) in an environment with no other "
            "onnxruntime package. There is no build for Linux on Arm."
        )


def gradient_name(value: str) -> str:
    return f"{value}_grad"


def runnable(
    forward: onnx.ModelProto,
    detached: Mapping[str, str],
    minimized: str,
    differentiated: Collection[str],
    device: Device = "cpu",
) -> onnx.ModelProto:
    """The forward graph, with these inputs' gradients as outputs in place of `minimized`. `detached`: its builder's."""
    import onnx  # Slow, and `run_once` does without it.

    from crossckpt.engine import rewrites

    model = (
        _with_backward_pass(forward, detached, minimized, differentiated, device)
        if differentiated
        else copy.copy(forward)
    )
    graph = model.graph
    real_inputs = [each for each in graph.input if each.name not in detached]
    del graph.input[:]
    graph.input.extend(real_inputs)
    graph.node.extend(onnx.helper.make_node("Identity", [value], [name]) for name, value in detached.items())
    published = {each.name for each in graph.output}
    graph.output.extend(each for each in forward.graph.output if each.name not in published)
    if differentiated:
        graph.output.remove(next(each for each in graph.output if each.name == minimized))
        rewrites.prune(model)
    return model


def _with_backward_pass(
    forward: onnx.ModelProto, detached: Mapping[str, str], minimized: str, values: Collection[str], device: Device
) -> onnx.ModelProto:
    import onnx

    from crossckpt.engine import rewrites

    infer_shapes = functools.partial(onnx.shape_inference.infer_shapes, strict_mode=True, data_prop=True)
    rewritten = infer_shapes(forward)
    rewrites.rewrite_forward(rewritten, device, detached.values())
    # The gradient of a pool kills the process if its input's shape is not written in the graph.
    with_shapes = infer_shapes(rewritten)
    try:
        builder = _native().GradientGraphBuilder(
            with_shapes.SerializeToString(), {minimized}, set(values), minimized, _options()
        )
        builder.build()
    except RuntimeError as error:
        raise UnsupportedError(f"onnxruntime cannot derive this network's gradients: {error}") from error
    model = onnx.load_from_string(builder.get_model())
    rewrites.rewrite_backward(model, device, rewrites.shapes_in(with_shapes))
    return model


def run_once(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    options = _onnxruntime().RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return list(_session(model, CPU, _options()).run(None, dict(inputs), options))


class Program:
    """A graph that is ready to run. `threads` is for each operator, and with `rests` they sleep between runs."""

    def __init__(
        self, model: onnx.ModelProto, hardware: Hardware, *, threads: int | None = None, rests: bool = False
    ) -> None:
        options = _options(threads)
        options.add_session_config_entry("session.force_spinning_stop", str(int(rests)))
        if hardware.is_remote:
            options.use_deterministic_compute = True
            _onnxruntime().set_default_logger_severity(_FATAL_ONLY)
        with _explaining():
            self._hardware, self._session = hardware, _session(model, hardware, options)

    def bind(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Callable[[], None]:
        """A function that runs the graph on these arrays of the hardware's, and copies nothing."""
        binding, hardware = self._session.io_binding(), self._hardware

        def places(arrays: Mapping[str, Array]) -> list[tuple[object, ...]]:
            device = hardware.device, hardware.index
            return [(name, *device, each.dtype.type, each.shape, each.ctypes.data) for name, each in arrays.items()]

        input_places = places(inputs)
        for bind, own in [(binding.bind_input, input_places), (binding.bind_output, places(outputs))]:
            for place in own:
                bind(*place)
        # Past the Python wrapper, which costs a small model a twentieth of its step.
        run: Any = functools.partial(self._session._sess.run_with_iobinding, binding._iobinding, None)
        run.arrays = [*inputs.values(), *outputs.values()]  # The binding holds bare addresses.

        def run_remotely() -> None:
            # An input that an operator wants on the host is copied there when it is bound, not when it is used.
            with _explaining():
                for place in input_places:
                    binding.bind_input(*place)
                run()
                binding.synchronize_outputs()

        return run_remotely if hardware.is_remote else run


def explained(error: Exception) -> Exception:
    """A failure of onnxruntime's as one of ours, if the data or the machine is the cause."""
    detail = str(error).rpartition("Status Message: ")[2].strip()
    if "out of data bounds" in detail:
        return MismatchError(f"The data has an index that the model cannot look up ({detail}).")
    if re.search("Failed to allocate memory|bad_alloc|out of memory", detail):
        return MachineError("Out of memory. Use a smaller --batch-size, or a machine with more.")
    if failure := re.search(r"CU(DA|DNN|BLAS) (failure|error)[^;\n]*", detail):
        return MachineError(f"The GPU failed: {failure[0].strip()}. Run crossckpt doctor, or pass --device cpu.")
    return error


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's own classes have no other base in common.
        raise explained(error) from None


def _session(model: onnx.ModelProto, hardware: Hardware, options: Any) -> Any:
    # If a provider does not start, onnxruntime prints why and goes on with the CPU.
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed) if hardware.is_remote else contextlib.nullcontext():
        # This fusion can lose an input when both terms of a sum are products, as in a recurrent layer without biases.
        session = _onnxruntime().InferenceSession(
            model.SerializeToString(), options, [hardware.provider], disabled_optimizers=["MatMulAddFusion"]
        )
    if session.get_providers()[0] != hardware.provider[0]:
        reason = " ".join(printed.getvalue().replace("*", "").partition("Falling back")[0].split())
        raise MachineError(
            f"onnxruntime could not start {hardware.provider[0]}, and the CPU is not used instead. {reason} "
            "Run crossckpt doctor, or pass --device cpu."
        )
    return session


def _options(threads: int | None = None) -> Any:
    options = _onnxruntime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or asked_threads() or 0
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
