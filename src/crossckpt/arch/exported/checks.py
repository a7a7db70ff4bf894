"""Holds an exported layer against its module: outputs in both modes, every gradient, and the buffers after a step."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from crossckpt.arch.exported.modes import WithoutDropout
from crossckpt.arch.exported.signature import Signature
from crossckpt.arch.exported.subject import ExportError, Subject
from crossckpt.core.errors import CrossckptError
from crossckpt.core.network import Network
from crossckpt.core.tensor import Array
from crossckpt.engine import probing
from crossckpt.graph.exported.stored import first_line, problem_of

TOLERANCE = 5e-4
_NUDGE, _NOISE_ALLOWED = 1e-6, 10
# A gradient that is zero in truth is rounding noise, so errors are measured against this share of the largest too.
_FLOOR = 1e-2


def check(
    subject: Subject, signature: Signature, network: Network, inputs: Sequence[Tensor], with_gradients: bool
) -> None:
    """Raises ExportError. Dropout keeps everything on both sides."""
    feeds = {each.name: x.numpy() for each, x in zip(network.inputs, inputs, strict=True)}
    tensors = {name: each.detach().numpy() for name, each in subject.tensors.items()}
    shapes = network.shapes({name: each.shape[1:] for name, each in feeds.items()})
    weights = {each.name: torch.randn(len(inputs[0]), *filter(None, shapes[each.node])) for each in network.outputs}
    try:
        found = _labelled("eval-mode output", probing.outputs(network, tensors, feeds))
        if with_gradients:
            step = probing.gradients(network, tensors, feeds, {name: each.numpy() for name, each in weights.items()})
            found |= _labelled("output", step.outputs) | _labelled("gradient of", step.gradients)
            found |= _labelled("next value of", step.new_buffers)
    except CrossckptError as error:
        raise ExportError(problem_of(error)) from error
    except Exception as error:  # onnxruntime's errors share no base.
        raise ExportError(f"its graph fails in onnxruntime ({first_line(error)})") from error

    expected = _reference(subject, signature, inputs, list(weights.values()), with_gradients)
    if lone := sorted(found.keys() ^ expected.keys()):
        raise ExportError(f"only {'its graph' if lone[0] in found else 'PyTorch'} gives the {lone[0]}")
    errors = {key: error for key, error in _errors(found, expected).items() if not error <= TOLERANCE}
    noise = _noise(subject, signature, inputs, list(weights.values()), expected, with_gradients) if errors else {}
    for key, gap in errors.items():
        if not gap <= _NOISE_ALLOWED * noise[key]:
            given = ", ".join(str(list(each.shape)) for each in inputs)
            raise ExportError(f"for inputs of {given}, its graph's {key} is off by {gap:.1e} of PyTorch's")


def _reference(
    subject: Subject, signature: Signature, inputs: Sequence[Tensor], weights: Sequence[Tensor], with_gradients: bool
) -> dict[str, Array]:
    def named(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {str(at): outputs[name] for at, name in enumerate(signature.outputs)}

    with WithoutDropout():
        with torch.no_grad():
            values = _labelled("eval-mode output", named(subject.run(signature.arguments, inputs, False).outputs))
        if not with_gradients:
            return values
        outcome = subject.run(signature.arguments, inputs, training=True)
    outputs = named(outcome.outputs)
    total = torch.stack([(each * weight).sum() for each, weight in zip(outputs.values(), weights, strict=True)]).sum()
    if total.requires_grad:
        with WithoutDropout():  # A checkpointed block runs again.
            total.backward()  # type: ignore[no-untyped-call]
    reached = {name: each for name in subject.parameters if (each := subject.tensors[name].grad) is not None}
    subject.module.zero_grad(set_to_none=True)
    floats = {name: each for name, each in outcome.new_buffers.items() if each.is_floating_point()}
    return (
        values | _labelled("output", outputs) | _labelled("gradient of", reached) | _labelled("next value of", floats)
    )


def _noise(
    subject: Subject, signature: Signature, inputs: Sequence[Tensor], weights: Sequence[Tensor],
    expected: Mapping[str, Array], with_gradients: bool,
) -> dict[str, float]:  # fmt: skip
    """How far PyTorch's own values move when the weights change in their last bits, as they do in a deep network."""
    worst = dict.fromkeys(expected, 0.0)
    kept = {name: subject.tensors[name].data for name in subject.parameters}
    try:
        for _ in range(3):
            for name, each in kept.items():
                subject.tensors[name].data = each * (1 + _NUDGE * torch.randn_like(each))
            errors = _errors(_reference(subject, signature, inputs, weights, with_gradients), expected)
            worst = {key: max(worst[key], errors[key]) for key in worst}
    finally:
        for name, each in kept.items():
            subject.tensors[name].data = each
    # A module that differs from itself by more than this has state or chance in it, and that excuses nothing.
    return {key: error if error < 0.02 else 0.0 for key, error in worst.items()}


def _labelled(label: str, values: Mapping[str, Array] | Mapping[str, Tensor]) -> dict[str, Array]:
    """Outputs go by their numbers, since the network may have had to rename one."""
    arrays = [each.detach().numpy() if isinstance(each, Tensor) else each for each in values.values()]
    keys = range(len(values)) if label.endswith("output") else values
    return {f"{label} {key}": each for key, each in zip(keys, arrays, strict=True)}


def _errors(found: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, float]:
    """In the Euclidean norm, on which one unit that rounds to the other side of a kink has little effect."""
    errors, sizes = {}, {}
    for key, each in expected.items():
        if found[key].shape != each.shape:
            errors[key], sizes[key] = np.inf, 1.0
            continue
        with np.errstate(invalid="ignore"):  # A masked score may be infinite on both sides.
            errors[key] = float(np.linalg.norm(np.where(found[key] == each, 0, found[key] - each).ravel()))
        sizes[key] = float(np.linalg.norm(np.where(np.isfinite(each), each, 0).ravel()))
    floor = _FLOOR * max((size for key, size in sizes.items() if key.startswith("gradient")), default=0.0)
    return {key: errors[key] / max(sizes[key], floor * key.startswith("gradient"), 1e-20) for key in errors}
