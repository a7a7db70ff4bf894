"""The layers that DJL has no block for, as the body of a generated `Formula` block.

A body is Java statements and then its result. It reads `x`, the further inputs in `in`, and the tensors in `p`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from crossckpt.core import layers
from crossckpt.core.layers import Activation, Layer
from crossckpt.core.layers.recurrent import GATE_COUNTS
from crossckpt.formats.djl.java_text import activated, java_float, java_ints, java_shape, lambda_body, listed
from crossckpt.formats.djl.records import Sizes

Lines = Iterator[str]
_MERGE_METHODS = {"add": "add", "average": "add", "subtract": "sub", "multiply": "mul", "max": "maximum"}
_MASK = "asFloats(in.get(1))"


def formula_of(layer: Layer, shapes: tuple[Sizes, ...]) -> str | None:
    """`shapes` are those of one row of each input."""
    if isinstance(layer, layers.Concat | layers.Elementwise):
        return merged(layer, [f"in.get({number})" for number in range(len(shapes))])
    if isinstance(layer, layers.BatchNorm) and not layer.frozen_statistics:
        return None
    return lambda_body(_BODIES[type(layer)](layer, shapes[0])) if type(layer) in _BODIES else None


def merged(layer: layers.Concat | layers.Elementwise, values: list[str]) -> str:
    if isinstance(layer, layers.Concat):
        return f"NDArrays.concat(new NDList({listed(values)}), {layer.axis})"
    code = values[0] + "".join(f".{_MERGE_METHODS[layer.kind]}({each})" for each in values[1:])
    return code + f".div({len(values)}f)" * (layer.kind == "average")


def _tensor(layer: Layer, role: str) -> str:
    roles = list(layer.tensor_specs())
    return f"p.get({roles.index(role)})" if role in roles else "null"


def _dense(layer: Layer, x: str, prefix: str = "") -> str:
    return f"dense({x}, {_tensor(layer, prefix + 'weight')}, {_tensor(layer, prefix + 'bias')})"


def _margins(x: str, pads: Any, value: float = 0.0) -> str:
    return f"withMargins({x}, {java_float(value)}, {listed(side for pair in pads for side in pair)})"


def _embedding(layer: layers.Embedding, shape: Sizes) -> Lines:
    yield "NDArray y = Embedding.embedding(x.toType(DataType.INT64, false), p.head(), SparseFormat.DENSE).head()"
    if layer.padding_index is not None:
        yield f"y = chosen(x.neq({layer.padding_index}).expandDims({len(shape) + 1}), y, Detached.of(y))"
    yield "y.add(p.get(1))" if layer.bias else "y"


def _convolved(layer: layers.Conv | layers.ConvTranspose, x: str, weight: str, stride: Sizes) -> str:
    rank = len(stride)
    window = listed(map(java_shape, [stride, [0] * rank, layer.window.dilation]))
    return f"Conv{rank}d.conv{rank}d({x}, {weight}, {_tensor(layer, 'bias')}, {window}, {layer.groups}).head()"


def _conv(layer: layers.Conv, shape: Sizes) -> Lines:
    yield _convolved(layer, _margins("x", layer.window.pads(shape[1:])), "p.head()", layer.window.stride)


def _conv_transpose(layer: layers.ConvTranspose, shape: Sizes) -> Lines:
    """A plain convolution of the spread-out input, since DJL's PyTorch engine has no transposed one."""
    window, ins = layer.window, layer.in_channels // layer.groups
    sides = zip(window.extent, window.stride, layer.cuts, strict=True)
    pads = [(extent - 1 - before, extent - stride - after) for extent, stride, (before, after) in sides]
    yield (
        f"NDArray kernel = p.head().reshape({layer.groups}, {ins}, {layer.out_channels // layer.groups}, -1).flip(3)"
        f".swapAxes(1, 2).reshape({listed([layer.out_channels, ins, *window.kernel])})"
    )
    yield _convolved(layer, _margins(f"spreadOut(x, {listed(window.stride)})", pads), "kernel", (1,) * len(pads))


def _pool(layer: layers.Pool, shape: Sizes) -> Lines:
    window, pads = layer.window, layer.window.pads(shape[1:]) or ()
    sizes = listed(map(java_shape, [window.kernel, window.stride, [0] * len(pads)]))

    def average(x: str) -> str:
        return f"Pool.avgPool{len(pads)}d({_margins(x, pads)}, {sizes}, false, true)"

    if layer.kind == "max":
        yield f"Pool.maxPool{len(pads)}d({_margins('x', pads, -math.inf)}, {sizes}, false)"
    elif layer.kind == "pnorm":
        power = java_float(layer.power)
        yield f"rootOf({average(f'x.abs().pow({power})')}.mul({math.prod(window.kernel)}f), {power})"
    else:
        yield average("x") + f".div({average('filled(x, 1f)')})" * (not layer.count_padding)


def _global_pool(layer: layers.GlobalPool, shape: Sizes) -> Lines:
    yield "NDArray y = x.reshape(x.size(0), x.size(1), -1)"
    yield f"NDArray mask = {f'{_MASK}.expandDims(1)' if layer.masked else 'filled(y, 1f)'}"
    power, total = java_float(layer.power), ".sum(new int[] {2})"
    pooled = {
        "max": "chosen(mask.gt(0f), y, filled(y, -Float.MAX_VALUE)).max(new int[] {2})",
        "average": f"y.mul(mask){total}.div(mask{total})",
        "sum": f"y.mul(mask){total}",
        "pnorm": f"rootOf(y.mul(mask).abs().pow({power}){total}, {power})",
    }
    yield pooled[layer.kind] + f".reshape(x.size(0), x.size(1){', 1' * (len(shape) - 1)})" * layer.keep_dims


def _space_to_depth(layer: layers.SpaceToDepth, shape: Sizes) -> Lines:
    yield f"long height = x.size(2) / {layer.block}, width = x.size(3) / {layer.block}"
    yield (
        f"x.reshape(x.size(0), x.size(1), height, {layer.block}, width, {layer.block})"
        f".transpose(0, {'3, 5, 1' if layer.cells_first else '1, 3, 5'}, 2, 4).reshape(x.size(0), -1, height, width)"
    )


def _frozen_norm(layer: layers.BatchNorm, shape: Sizes) -> Lines:
    """By the running statistics, in training too."""
    later_axes = ", 1" * (len(shape) - layer.axis % (len(shape) + 1))
    yield f"p.replaceAll(each -> each.reshape(-1{later_axes}))"
    yield f"x.sub(p.get(2)).div(p.get(3).add({java_float(layer.epsilon)}).sqrt()).mul(p.get(0)).add(p.get(1))"


def _response_norm(layer: layers.LocalResponseNorm, shape: Sizes) -> Lines:
    alpha = java_float(layer.alpha / layer.size if layer.averages else layer.alpha)
    sums = f"channelSums(x.square(), {layer.size})"
    yield f"x.div({sums}.mul({alpha}).add({java_float(layer.k)}).pow({java_float(layer.beta)}))"


def _l2_normalize(layer: layers.L2Normalize, shape: Sizes) -> Lines:
    axes = java_ints(sorted({axis % (len(shape) + 1) for axis in layer.axes}) or range(1, len(shape) + 1))
    yield f"x.div(rootOf(x.square().sum({axes}, true), 2f).maximum({java_float(layer.epsilon)}))"


def _prelu(layer: layers.PRelu, shape: Sizes) -> Lines:
    slopes = layer.shape or (layer.slopes, *[1] * (len(shape) - 1))
    yield f"chosen(x.gt(0f), x, x.mul(p.head().reshape({listed(slopes)})))"


def _slice(layer: layers.Slice, shape: Sizes) -> Lines:
    axis = layer.axis % (len(shape) + 1)

    def bound(index: int | None) -> str:
        return str(index) if index is not None and index >= 0 else f"x.size({axis}) - {-(index or 0)}"

    yield f"sliced(x, {axis}, {bound(layer.start)}, {bound(layer.stop)})"


def _channel_dropout(layer: layers.Dropout, shape: Sizes) -> Lines:
    yield f"NDArray ones = x.getManager().ones(new Shape(x.size(0), x.size(1){', 1' * (len(shape) - 1)}))"
    yield f"x.mul(Dropout.dropout(ones, {java_float(layer.rate)}, training).head())"


def _attention(layer: layers.SelfAttention, shape: Sizes) -> Lines:
    if not layer.projects:
        parts = "new NDList(x, x, x)"
    elif layer.packed:
        parts = f"{_dense(layer, 'x', 'in_proj_')}.split(3, 2)"
    else:
        parts = f"new NDList({listed(_dense(layer, 'x', prefix) for prefix in ('query.', 'key.', 'value.'))})"
    yield f"NDList parts = {parts}"
    yield f"parts.replaceAll(each -> byHead(each, {layer.heads}))"
    yield f"NDArray scores = parts.get(0).matMul(parts.get(1).swapAxes(2, 3)).mul({java_float(layer.head_size**-0.5)})"
    if layer.causal:
        yield "NDArray times = x.getManager().arange((float) x.size(1))"
        yield "scores = scores.add(asFloats(times.expandDims(0).gt(times.expandDims(1))).mul(-1e9f))"
    if layer.masked:
        yield f"scores = chosen({_MASK}.gt(0f).expandDims(1).expandDims(1), scores, filled(scores, -1e9f))"
    weights = "scores.softmax(3)"
    weights = f"Dropout.dropout({weights}, {java_float(layer.dropout)}, training).head()" if layer.dropout else weights
    yield f"NDArray y = {weights}.matMul(parts.get(2)).transpose(0, 2, 1, 3).reshape(x.size(0), x.size(1), -1)"
    yield _dense(layer, "y", "out_proj.") if layer.projects else "y"


def _last_step(layer: layers.LastStep, shape: Sizes) -> Lines:
    yield f"NDArray mask = {_MASK}"
    yield "NDArray isLast = mask.mul(asFloats(mask.flip(1).cumSum(1).flip(1).eq(1f)))"
    yield "x.mul(isLast.expandDims(2)).sum(new int[] {1})"


def _recurrent(layer: layers.Recurrent, shape: Sizes) -> Lines:
    for level in range(layer.depth):
        halves = []
        for suffix in layer.role_suffixes(level):
            inputs = f"dense(x, {_tensor(layer, 'weight_ih' + suffix)}, {_tensor(layer, 'bias_ih' + suffix)})"
            settings = [_MASK if layer.masked else "null", layer.hidden_size, str("reverse" in suffix).lower()]
            halves.append(
                f"unrolled({inputs}, {listed(settings)}, (now, state) -> {lambda_body(_cell(layer, suffix))})"
            )
        yield f"x = {halves[0]}" + "".join(f".concat({each}, 2)" for each in halves[1:])
    yield "x"


def _cell(layer: layers.Recurrent, suffix: str) -> Lines:
    gate, candidate = layer.gate_activation or Activation("sigmoid"), layer.candidate_activation
    weight, bias, size = _tensor(layer, "weight_hh" + suffix), _tensor(layer, "bias_hh" + suffix), layer.hidden_size
    yield "NDArray h = state.head()"
    yield f"NDList a = now.split({GATE_COUNTS[layer.cell]}, 1), b = dense(h, {weight}, {bias}).split(a.size(), 1)"

    def summed(name: str, number: int, function: Activation, more: str = "") -> Lines:
        yield f"NDArray {name} = a.get({number}).add(b.get({number})){more}"
        yield f"{name} = {activated(function, name)}"

    def peep(cell: str, row: int) -> str:
        return f".add({cell}.mul({_tensor(layer, 'weight_peephole' + suffix)}.get({row})))" * layer.peepholes

    if layer.cell == "rnn":
        yield from summed("n", 0, candidate)
        yield "new NDList(n)"
    elif layer.cell == "lstm":
        yield from summed("i", 0, gate, peep("state.get(1)", 0))
        yield from summed("f", 1, gate, peep("state.get(1)", 1))
        yield from summed("g", 2, candidate)
        yield "NDArray c = f.mul(state.get(1)).add(i.mul(g))"
        yield from summed("o", 3, gate, peep("c", 2))
        yield f"new NDList(o.mul({activated(candidate, 'c')}), c)"
    else:
        yield from summed("r", 0, gate)
        yield from summed("z", 1, gate)
        before = f"sliced(dense(r.mul(h), {weight}, {bias}), 1, {2 * size}, {3 * size})"
        yield f"NDArray n = a.get(2).add({'r.mul(b.get(2))' if layer.reset_after else before})"
        yield f"n = {activated(candidate, 'n')}"
        yield "new NDList(n.add(z.mul(h.sub(n))))"


def _one_line(code: Callable[[Any], str]) -> Callable[[Any, Sizes], Lines]:
    return lambda layer, shape: iter([code(layer)])


_BODIES: dict[type, Callable[[Any, Sizes], Lines]] = {
    layers.Activation: _one_line(lambda layer: activated(layer, "x")),
    layers.ApplyMask: _one_line(lambda layer: f"x.mul({_MASK}.expandDims(2))"),
    layers.BatchNorm: _frozen_norm,
    layers.Conv: _conv,
    layers.ConvTranspose: _conv_transpose,
    layers.Crop: _one_line(lambda layer: _margins("x", [(-before, -after) for before, after in layer.cropping])),
    layers.Dense: _one_line(lambda layer: _dense(layer, "x")),
    layers.Dropout: _channel_dropout,
    layers.Embedding: _embedding,
    layers.GlobalPool: _global_pool,
    layers.L2Normalize: _l2_normalize,
    layers.LastStep: _last_step,
    layers.LocalResponseNorm: _response_norm,
    layers.MaskOf: _one_line(lambda layer: f"asFloats(x.neq({java_float(layer.value)})).max(new int[] {{2}})"),
    layers.Pool: _pool,
    layers.PRelu: _prelu,
    layers.Recurrent: _recurrent,
    layers.ScaleShift: _one_line(lambda layer: f"x.mul({java_float(layer.scale)}).add({java_float(layer.shift)})"),
    layers.SelfAttention: _attention,
    layers.Slice: _slice,
    layers.SpaceToDepth: _space_to_depth,
    layers.StopGradient: _one_line(lambda layer: "Detached.of(x)"),
    layers.Upsample: _one_line(
        lambda layer: "x" + "".join(f".repeat({axis}, {times})" for axis, times in enumerate(layer.scale, 2))
    ),
    layers.ZeroPad: _one_line(lambda layer: _margins("x", layer.padding)),
}
