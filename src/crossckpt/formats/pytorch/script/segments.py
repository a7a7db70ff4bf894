"""The script's `segments` function, for truncated backpropagation through time."""

from collections.abc import Sequence

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers import Recurrent
from crossckpt.core.network import Network
from crossckpt.core.objective import Objective
from crossckpt.core.shapes import Shape
from crossckpt.formats.pytorch.script.text import block, literal

_CARRYING = """carried, reached = {}, {}

def kept(layer, state):
    if isinstance(layer, nn.LSTM) and isinstance(state, tuple):
        return tuple(kept(layer, each) for each in state)
    state = torch.stack([torch.stack(pair) for pair in state]) if isinstance(state, tuple) else state
    state = state.detach().clone()
    if layer.bidirectional:  # The reverse direction starts each piece from zero.
        state[1::2] = 0
    return state

def start(layer, args):
    earlier, call = carried.get(layer), len(reached.setdefault(layer, []))
    return args[0], earlier[call] if earlier else None

def finish(layer, args, output):
    reached[layer].append(kept(layer, output[1]))

def cut(values, axes, first):
    if isinstance(values, dict):
        return {name: cut(each, {name: axes.get(name)}, first) for name, each in values.items()}
    if isinstance(values, (tuple, list)):
        return [cut(each, {name: axes[name]}, first) for each, name in zip(values, axes)]
    axis, *_ = axes.values()
    if values is None or axis is None:
        return values
    axis = min(axis, values.ndim - 1)  # Class indices and masks lack an axis.
    return values[(slice(None),) * axis + (slice(first, first + length),)]

layers = [each for each in model.modules() if hasattr(each, "bidirectional")]
hooks = [each.register_forward_pre_hook(start) for each in layers]
hooks += [each.register_forward_hook(finish) for each in layers]
try:
    for first in range(0, steps, length):
        yield cut(x, input_axes, first), *(cut(each, label_axes, first) for each in labels)
        carried, reached = reached, {}
finally:
    for hook in hooks:
        hook.remove()"""

_DOCSTRING = '''"""Cuts x, the labels and any mask along time. Take a step on each piece, with one call of the model.

Meanwhile each recurrent layer starts from the state that the last piece left, without its gradient.
"""'''
_SEQUENCE_RANK = 2


def segments_definition(objective: Objective, network: Network, *, has_masked_model: bool) -> str:
    shapes = network.shapes()
    inputs = {each.name: _time_axis(each.shape) for each in network.inputs}
    with_loss = [each for each in network.outputs if any(loss.output == each.name for loss in objective.losses)]
    labels = {each.name: _time_axis(shapes[each.node]) for each in with_loss}
    name = next((name for name, axis in inputs.items() if axis), None)
    if name is None or not _has_free_time(
        [shapes[each.name] for each in network.nodes if isinstance(each.layer, Recurrent)]
    ):
        raise UnsupportedError(
            "Truncated backpropagation through time needs sequences of a free length, and this network fixes it. "
            "Convert to a bundle instead."
        )
    first = f"in_order(x, Model.input_shapes)[{list(inputs).index(name)}]" if network.inputs[1:] else "x"
    if has_masked_model:
        first, inputs = "in_order(x, MaskedModel.input_shapes)[0]", inputs | {"mask": 1}
    settings = [
        f"length, steps = {objective.segment_length}, {first}.size({inputs[name]})",
        f"input_axes, label_axes = {literal(inputs)}, {literal(labels)}",
    ]
    return block("def segments(model, x, *labels)", [_DOCSTRING, *settings, _CARRYING])


def _has_free_time(sequences: Sequence[Shape]) -> bool:
    return all(shape[0] is None for shape in sequences)


def _time_axis(shape: Shape) -> int | None:
    return shape.index(None) + 1 if shape.count(None) == 1 and len(shape) <= _SEQUENCE_RANK else None
