"""Rules for the operators that only move values."""

import math
from collections.abc import Callable

import numpy as np

from crossckpt.graph.exported.values import Call, NoGradientError


def _reshape(call: Call) -> str:
    return call.x if call.shape == call.result_shape else call.reshaped(call.x, call.result_shape)


def _transpose(call: Call) -> str:
    return call.transposed(call.x, list(call.settings.get("perm", range(len(call.shape))[::-1])))


def _expand(call: Call) -> str:
    shape = call.result_shape
    return call.x if call.shape == shape else call.graph.op("Expand", call.x, call.graph.ints(*shape))


def _tile(call: Call) -> str:
    pairs = list(zip(call.constant(1), call.shape, strict=True))
    spread = call.reshaped(call.x, tuple(each for _, size in pairs for each in (1, size)))
    repeated = call.graph.op("Expand", spread, call.graph.ints(*(each for pair in pairs for each in pair)))
    return call.reshaped(repeated, call.result_shape)


def _concat(call: Call) -> str:
    names = [call.name(index) for index in range(len(call.inputs)) if call.value(index).size] or [call.x]
    # Concat's gradient cannot take one value twice.
    names = [call.graph.op("Identity", name) if names.count(name) > 1 else name for name in names]
    return call.graph.op("Concat", *names, axis=call.axis(0)) if names[1:] else names[0]


def _split(call: Call) -> list[str]:
    """Split's own gradient needs one from every part."""
    axis = call.axis(0)
    stops = np.cumsum([each.shape[axis] for each in call.results]).tolist()
    return [call.graph.slice(call.x, axis, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def _pad(call: Call) -> str:
    graph, x, mode, rank = call.graph, call.x, call.settings.get("mode", "constant"), len(call.shape)
    pads = call.constant(1)
    for axis, (before, after) in enumerate(zip(pads[:rank], pads[rank:], strict=True)):
        if min(before, after) < 0 or (mode != "constant" and (before or after)):
            cells = np.arange(call.shape[axis])[max(-before, 0) : call.shape[axis] + min(after, 0)]
            cells = cells if mode == "constant" else np.pad(cells, (max(before, 0), max(after, 0)), mode)
            x = graph.op("Gather", x, graph.ints(*cells), axis=axis)
    if mode != "constant" or max(pads) <= 0:
        return x
    filler, amounts = float(np.ravel(call.constant(2, 0.0))[0]), graph.ints(*(max(each, 0) for each in pads))
    # onnxruntime would fold a bare Pad into a pool that follows it, which changes the result.
    return graph.op("Neg", graph.op("Pad", graph.op("Neg", x), amounts, *([-filler] if filler else [])))


def _triangle(call: Call) -> str:
    keep = np.triu if call.settings.get("upper", 1) else np.tril
    mask = keep(np.ones(call.shape[-2:], bool), int(np.ravel(call.constant(1, 0))[0]))
    return call.graph.op("Where", call.graph.constant(mask, "bool"), call.x, 0.0)


def _at_positions(call: Call, locate: Callable[[str], str]) -> str:
    """Any selection, as a Gather of the positions that the same operator selects from a numbered tensor."""
    graph = call.graph
    numbers = graph.op("Range", *(graph.constant(each, "int64") for each in (0, call.value(0).size, 1)))
    return graph.op("Gather", graph.reshape(call.x, -1), locate(call.reshaped(numbers, call.shape)), axis=0)


def _gather(call: Call) -> str:
    return _at_positions(call, lambda numbers: call.graph.op(call.kind, numbers, call.name(1), **call.settings))


def _scatter(call: Call) -> str:
    """Each position of the result comes from the data or from the updates, so it is a Gather from both."""
    graph, size, updates, settings = call.graph, call.value(0).size, call.value(2), call.settings
    if settings.get("reduction", "none") != "none":
        raise NoGradientError(f"with the reduction {settings['reduction']!r}")
    numbers = graph.op("Range", *(graph.constant(each, "int64") for each in (0, size + updates.size, 1)))
    old = call.reshaped(graph.slice(numbers, 0, 0, size), call.shape)
    new = call.reshaped(graph.slice(numbers, 0, size, size + updates.size), updates.shape)
    both = graph.op("Concat", graph.reshape(call.x, -1), graph.reshape(call.name(2), -1), axis=0)
    return graph.op("Gather", both, graph.op(call.kind, old, call.name(1), new, **settings), axis=0)


def _top(call: Call) -> list[str]:
    graph = call.graph
    _, indices = graph.op_with_outputs("TopK", 2, graph.detach(call.x, call.shape), call.name(1), **call.settings)
    return [_at_positions(call, lambda each: graph.op("GatherElements", each, indices, axis=call.axis(-1))), indices]


def _blocks(call: Call) -> str:
    rows, channels, height, width = call.shape
    block = call.settings["blocksize"]
    if call.kind == "SpaceToDepth":
        shape, order = (rows, channels, height // block, block, width // block, block), [0, 3, 5, 1, 2, 4]
    elif call.settings.get("mode", "DCR") == "DCR":
        shape, order = (rows, block, block, channels // block**2, height, width), [0, 3, 4, 1, 5, 2]
    else:
        shape, order = (rows, channels // block**2, block, block, height, width), [0, 1, 4, 2, 5, 3]
    assert math.prod(shape) == call.value(0).size
    return call.reshaped(call.transposed(call.reshaped(call.x, shape), order), call.result_shape)


RULES: dict[str, Callable[[Call], str | list[str]]] = {
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["GatherElements", "GatherND"], _gather),
    **dict.fromkeys(["ScatterElements", "ScatterND"], _scatter),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks),
    "Concat": _concat,
    "Expand": _expand,
    "Pad": _pad,
    "Split": _split,
    "Tile": _tile,
    "TopK": _top,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
