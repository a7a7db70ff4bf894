"""Lifts the operators that have weights, which go into PyTorch's layout."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from msgspec.structs import replace

from crossckpt.core.layers import BatchNorm, Conv, Dense, Embedding, LayerNorm, Recurrent, Select
from crossckpt.formats.onnx.lifting.flows import Constant, Draft, Flow, NoLayerError, Step
from crossckpt.formats.onnx.lifting.structure import as_image, image, is_idle, part_of, select, spatial_sizes
from crossckpt.graph.exported.images import conv_of
from crossckpt.graph.exported.recurrence import DEFAULT_ACTIVATIONS

# PyTorch's gates, as positions among ONNX's.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_CELLS: dict[str, Literal["lstm", "gru", "rnn"]] = {"LSTM": "lstm", "GRU": "gru", "RNN": "rnn"}


def _dense(draft: Draft, step: Step) -> Flow:
    x, weight, settings = step.x, step.constant(1), step.settings
    if weight.data.ndim != 2 or settings.get("transA") or {settings.get("alpha", 1), settings.get("beta", 1)} != {1}:
        raise NoLayerError("it is no plain product with a matrix")
    tensors = {"weight": weight if settings.get("transB") else Constant(weight.data.T, weight.origins)}
    outputs, inputs = tensors["weight"].data.shape
    if step.has(2):
        tensors["bias"] = Constant(step.constant(2).data.reshape(outputs), step.constant(2).origins)
    layer = Dense(inputs, outputs, step.has(2))
    if x.axes[-1] == len(x.sizes) - 1 and len(x.sizes) == len([each for each in x.axes if each is not None]):
        return draft.add(layer, x, **tensors).seen(x.axes)
    return draft.add(layer, draft.arranged(x), **tensors)


def _conv(draft: Draft, step: Step) -> Flow:
    x, weight = step.x, step.constant(1)
    layer = conv_of(step.kind, step.settings, weight.data.shape, spatial_sizes(draft, x), step.has(2))
    source, kept = image(draft, x, lambda at: isinstance(layer, Conv) and is_idle(layer.window, at))
    layer = replace(layer, window=part_of(layer.window, kept))
    tensors = {"weight": Constant(weight.data.reshape(layer.tensor_specs()["weight"].shape), weight.origins)}
    return as_image(draft.add(layer, source, **tensors, **({"bias": step.constant(2)} if step.has(2) else {})), x, kept)


def _batch_norm(draft: Draft, step: Step) -> Flow:
    x = step.x
    tensors = {role: step.constant(at) for at, role in enumerate(["weight", "bias", "running_mean", "running_var"], 1)}
    # The file holds these as float32, and the framework had them in decimals.
    epsilon, kept = (
        float(f"{step.settings.get(key, usual):.7g}") for key, usual in [("epsilon", 1e-5), ("momentum", 0.9)]
    )
    layer = BatchNorm(x.shape[1], epsilon, round(1 - kept, 7), x.axis(1))
    return draft.add(layer, x, **tensors).seen(x.axes)


def _layer_norm(draft: Draft, step: Step) -> Flow:
    x = draft.arranged(step.x)
    tensors = {role: step.constant(at) for at, role in enumerate(["weight", "bias"], 1) if step.has(at)}
    shape, epsilon = x.shape[step.settings.get("axis", -1) :], float(f"{step.settings.get('epsilon', 1e-5):.7g}")
    if any(each.data.shape != shape for each in tensors.values()):
        raise NoLayerError("its weights are broadcast")
    return draft.add(LayerNorm(shape, epsilon, bias=step.has(2)), x, **tensors)


def _gather(draft: Draft, step: Step) -> Flow:
    axis = step.settings.get("axis", 0)
    if isinstance(step.inputs[0], Flow):
        if step.constant(1).data.ndim:
            raise NoLayerError("it takes several positions")
        return select(draft, step.x, axis, step.numbers(1)[0])
    table = step.constant(0)
    if axis or table.data.ndim != 2 or not table.origins:
        raise NoLayerError("it looks up other than the rows of a matrix")
    rows, width = table.data.shape
    return draft.add(Embedding(rows, width), draft.arranged(step.flow(1)), weight=table)


def _recurrent(draft: Draft, step: Step) -> list[Flow]:
    kind, settings, x = step.kind, step.settings, step.x
    ways, _, size = step.constant(2).data.shape
    activations, usual = [each.decode() for each in settings.get("activations", [])], DEFAULT_ACTIVATIONS[kind] * ways
    is_relu = kind == "RNN" and set(activations) == {"Relu"}
    unusual = (
        any(settings.get(key) for key in ("clip", "input_forget", "layout")) or settings.get("direction") == "reverse"
    )
    if unusual or not (is_relu or activations[: len(usual)] in ([], usual)):
        raise NoLayerError("it has unusual settings")
    if set(step.numbers(4, x.shape[:1])) != {x.shape[0]} or any(
        step.has(at) and step.constant(at).data.any() for at in (5, 6, 7)
    ):
        raise NoLayerError("it has lengths, peepholes or a starting state")
    layer = Recurrent(
        _CELLS[kind], x.shape[2], size, bidirectional=ways == 2, biases=2 if step.has(3) else 0,
        activation="relu" if is_relu else "tanh",
        reset_after=kind != "GRU" or bool(settings.get("linear_before_reset")),
    )  # fmt: skip
    tensors = {}
    for way, suffix in enumerate(layer.role_suffixes(0)):
        parts = {"weight_ih": (1, 0, 1), "weight_hh": (2, 0, 1)} | (
            {"bias_ih": (3, 0, 2), "bias_hh": (3, 1, 2)} if step.has(3) else {}
        )
        for role, (operand, half, halves) in parts.items():
            gates = np.split(np.split(step.constant(operand).data[way], halves)[half], len(_GATES[kind]))
            tensors[role + suffix] = Constant(
                np.concatenate([gates[at] for at in _GATES[kind]]), step.constant(operand).origins
            )
    # Keras has one bias, which its exporter pads with zeros. Two would train at twice the rate.
    if (
        step.has(3)
        and not any(each.data.any() for role, each in tensors.items() if role.startswith("bias_hh"))
        and kind != "GRU"
    ):
        layer = replace(layer, biases=1)
    sequence = draft.add(layer, draft.arranged(x, [x.axes[1], x.axes[0], x.axes[2]]), **tensors)
    if ways == 2:
        return [Flow(sequence.node, (*sequence.sizes[:2], 2, size), (1, 2, 0, 3), halves=True)]
    return [sequence.seen([1, None, 0, 2]), draft.add(Select(1, -1), sequence).seen([None, 0, 1])]


RULES: dict[str, Callable[[Draft, Step], Flow | Sequence[Flow]]] = {
    **dict.fromkeys(["Gemm", "MatMul"], _dense),
    **dict.fromkeys(["Conv", "ConvTranspose"], _conv),
    **dict.fromkeys(_CELLS, _recurrent),
    "BatchNormalization": _batch_norm,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
}
