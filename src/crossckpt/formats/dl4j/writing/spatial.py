"""Convolutions, pooling and the layers that resize. DL4J pads alike on both sides, or as "Same" does."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from crossckpt.core import layers as core
from crossckpt.core.layers import Window
from crossckpt.core.network import Node
from crossckpt.core.shapes import ShapeError, known
from crossckpt.formats.dl4j.conf import NotHandledError
from crossckpt.formats.dl4j.writing import java
from crossckpt.formats.dl4j.writing.draft import Binding, Draft, Value, bind
from crossckpt.formats.dl4j.writing.java import Json

Amounts = Sequence[tuple[int, int]]

_POOLING_TYPES = {"max": "MAX", "average": "AVG", "sum": "SUM", "pnorm": "PNORM"}
_FORMATS: dict[int, Json] = {1: {}, 2: {"dataFormat": "NCHW"}, 3: {"dataFormat": "NCDHW"}}


def window_settings(window: Window) -> Json:
    """A 1-D layer stores two numbers for each setting, and uses the first."""
    rank = len(window.kernel)
    padding = [0] * rank if window.padding == "same" else [before for before, _ in window.padding]
    per_axis = {"kernelSize": window.kernel, "stride": window.stride, "dilation": window.dilation, "padding": padding}
    settings = {key: [*values, *[int(key != "padding")] * (rank == 1)] for key, values in per_axis.items()}
    formats = {"dataFormat": "NCDHW"} if rank == 3 else {"cnn2dDataFormat": "NCHW"}
    return settings | formats | {"convolutionMode": "Same" if window.padding == "same" else "Truncate"}


def convolution(draft: Draft, node: Node, layer: core.Conv) -> Value:
    source, window = _padded(draft, node, layer.window, with_zeros=True)
    rank, groups = len(window.kernel), layer.groups
    settings = window_settings(window) | {"hasBias": layer.bias} | ({"rnnDataFormat": "NCW"} if rank == 1 else {})
    if rank == 2 and groups == layer.in_channels > 1:
        sizes = {"nin": groups, "nout": layer.out_channels, "depthMultiplier": layer.out_channels // groups}
        conf = java.base_layer("DepthwiseConvolution2D", **sizes, **settings)
        return draft.made(node, draft.layer(node.name, source, conf, bind(node)))
    if rank == 1:
        # As M2.1 stores it, which tells its order of weights from that of older releases.
        settings["kernelSize"] = [*window.kernel] * 2
    kind = ["Convolution1DLayer", "ConvolutionLayer", "Convolution3D"][rank - 1]
    return draft.made(node, _grouped(draft, node, layer, source, java.base_layer(kind, **settings)))


def transposed_convolution(draft: Draft, node: Node, layer: core.ConvTranspose) -> Value:
    """DL4J has none in one dimension, so that one goes through an image of width 1."""
    cuts, window, source = list(layer.cuts), layer.window, draft.held(node.inputs[0])
    gains = [(0, max(-after, 0)) for _, after in cuts]
    if layer.bias and any(after for _, after in gains):
        raise NotHandledError("a transposed convolution with a bias and more output_padding than padding")
    if is_line := len(cuts) == 1:
        source = draft.as_image(f"{node.name}_image", source, draft.shapes[node.inputs[0]])
        cuts, gains = [*cuts, (0, 0)], [*gains, (0, 0)]
        window = Window((*window.kernel, 1), (*window.stride, 1), (*window.dilation, 1), ((0, 0), (0, 0)))
    both = [max(min(cut), 0) for cut in cuts]
    settings = window_settings(replace(window, padding=tuple((each, each) for each in both)))
    conf = java.base_layer(f"Deconvolution{len(cuts)}D", hasBias=layer.bias, **settings)
    result = _grouped(draft, node, layer, source, conf)
    rest = [(before - each, max(after, 0) - each) for (before, after), each in zip(cuts, both, strict=True)]
    result = _zero_pad(draft, f"{node.name}_pad", _crop(draft, f"{node.name}_crop", result, rest), gains)
    if is_line:
        result = draft.reshape(f"{node.name}_line", result, (None,) * 3, draft.shapes[node.name])
    return draft.made(node, result)


def _grouped(draft: Draft, node: Node, layer: core.Conv | core.ConvTranspose, source: str, conf: Json) -> str:
    """DL4J has no groups, so each becomes a layer of its own."""
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    conf = conf | {"nin": inputs, "nout": outputs}
    if layer.groups == 1:
        return draft.layer(node.name, source, conf, bind(node))
    if len(layer.window.kernel) == 3:
        raise NotHandledError("a grouped convolution in three dimensions")
    parts = []
    for group in range(layer.groups):
        bindings = {}
        for role, whole in bind(node).items():
            count = inputs if role == "weight" and isinstance(layer, core.ConvTranspose) else outputs
            bindings[role] = Binding(whole.sources, whole.treatment, slice(group * count, (group + 1) * count))
        bounds = {"from": group * inputs, "to": (group + 1) * inputs - 1}
        share = draft.other(f"{node.name}_share{group}", [source], "SubsetVertex", **bounds)
        parts.append(draft.layer(f"{node.name}_group{group}", share, dict(conf), bindings))
    return draft.other(node.name, parts, "MergeVertex", mergeAxis=1)


def pool(draft: Draft, node: Node, layer: core.Pool) -> Value:
    rank, before = len(layer.window.kernel), draft.nodes.get(node.inputs[0])
    after_relu = before is not None and before.layer == core.Activation("relu")
    zeros_are_neutral = {"max": after_relu, "average": layer.count_padding, "pnorm": True}[layer.kind]
    source, window = _padded(draft, node, layer.window, with_zeros=zeros_are_neutral)
    if rank == 3 and layer.kind == "average" and layer.count_padding:
        # DL4J's 3-D average never counts its own padding.
        pads = window.pads(draft.free_shapes[node.inputs[0]][1:])
        if pads is None:
            raise NotHandledError("a 3-D average that counts same padding, on an input of free size")
        source, window = _zero_pad(draft, f"{node.name}_pad", source, pads), replace(window, padding=((0, 0),) * 3)
    settings = window_settings(window) | {"poolingType": _POOLING_TYPES[layer.kind]}
    if rank < 3:
        settings |= {"avgPoolIncludePadInDivisor": layer.count_padding, "pnorm": _power(layer), "eps": 1e-8}
    elif layer.kind == "pnorm":
        raise NotHandledError("3-D pooling by p-norm")
    kind = ["Subsampling1DLayer", "SubsamplingLayer", "Subsampling3DLayer"][rank - 1]
    return draft.made(node, draft.layer(node.name, source, java.layer(kind, **settings)))


def global_pool(draft: Draft, node: Node, layer: core.GlobalPool) -> Value:
    if layer.masked or len(draft.shapes[node.inputs[0]]) > 4:
        raise NotHandledError("global pooling with a mask, or over more than three axes")
    conf = java.layer(
        "GlobalPoolingLayer", poolingType=_POOLING_TYPES[layer.kind], pnorm=_power(layer), collapseDimensions=True,
        poolingDimensions=list(draft.all_axes(node.inputs[0])[1:]),
    )  # fmt: skip
    return Value(draft.layer(node.name, draft.held(node.inputs[0]), conf), (1,))


def zero_pad(draft: Draft, node: Node, layer: core.ZeroPad) -> Value:
    return draft.made(node, _zero_pad(draft, node.name, draft.held(node.inputs[0]), layer.padding))


def crop(draft: Draft, node: Node, layer: core.Crop) -> Value:
    return draft.made(node, _crop(draft, node.name, draft.held(node.inputs[0]), layer.cropping))


def upsample(draft: Draft, node: Node, layer: core.Upsample) -> Value:
    rank = _checked_rank(layer.scale)
    settings = {"format": "NCHW"} if rank == 2 else _FORMATS[rank]
    conf = java.layer(f"Upsampling{rank}D", size=list(layer.scale) * (2 if rank == 1 else 1), **settings)
    return draft.made(node, draft.layer(node.name, draft.held(node.inputs[0]), conf))


def space_to_depth(draft: Draft, node: Node, layer: core.SpaceToDepth) -> Value:
    conf = java.layer("SpaceToDepthLayer", blockSize=layer.block, dataFormat="NCHW")
    result = draft.layer(node.name, draft.held(node.inputs[0]), conf)
    if not layer.cells_first and draft.shapes[node.inputs[0]][0] != 1:
        shape = known(draft.shapes[node.name])
        if shape is None:
            raise NotHandledError("PyTorch's order of space to depth, on images of free size (--input-shape fixes it)")
        split = (layer.block**2, shape[0] // layer.block**2, shape[1] * shape[2])
        result = draft.swap(f"{node.name}_swap", draft.reshape(f"{node.name}_split", result, shape, split), 3, 1, 2)
        result = draft.reshape(f"{node.name}_join", result, (split[1], split[0], split[2]), shape)
    return draft.made(node, result)


def _padded(draft: Draft, node: Node, window: Window, *, with_zeros: bool) -> tuple[str, Window]:
    """The input, and a window that DL4J can state. `with_zeros` allows a padding layer to do what that cannot."""
    name = node.inputs[0]
    source, spatial = draft.held(name), draft.free_shapes[name][1:]
    # With a stride well above the kernel, DL4J's "Same" pads by a negative amount.
    same_is_sound = all(stride <= extent + 1 for stride, extent in zip(window.stride, window.extent, strict=True))
    if window.padding == "same" and same_is_sound:
        return source, window
    pads = window.pads(spatial)
    if pads is None:
        raise NotHandledError("same padding with a stride above the kernel, on an input of free size")
    even = replace(window, padding=tuple((before, before) for before, _ in pads))
    if even.padding == pads or (known(spatial) and _gives_as_much(even, draft, node)):
        return source, even
    if same_is_sound and replace(window, padding="same").pads(spatial) == pads:
        return source, replace(window, padding="same")
    if not with_zeros:
        raise NotHandledError("pooling with uneven padding")
    return _zero_pad(draft, f"{node.name}_pad", source, pads), replace(window, padding=((0, 0),) * len(pads))


def _gives_as_much(even: Window, draft: Draft, node: Node) -> bool:
    """Whether the padding at the end differs only where no window reaches."""
    try:
        return even.output_sizes(draft.free_shapes[node.inputs[0]][1:]) == draft.free_shapes[node.name][1:]
    except ShapeError:
        return False


def _power(layer: core.Pool | core.GlobalPool) -> int:
    if layer.kind == "pnorm" and layer.power != int(layer.power):
        raise NotHandledError("a p-norm whose power is not a whole number")
    return int(layer.power)


def _checked_rank(per_axis: Sequence[object]) -> int:
    if len(per_axis) not in _FORMATS:
        raise NotHandledError(f"resizing along {len(per_axis)} axes")
    return len(per_axis)


def _zero_pad(draft: Draft, name: str, source: str, amounts: Amounts) -> str:
    rank, flat = _checked_rank(amounts), list(itertools.chain(*amounts))
    kind = "ZeroPaddingLayer" if rank == 2 else f"ZeroPadding{rank}DLayer"
    conf = java.layer(kind, padding=flat, **(_FORMATS[2] if rank == 2 else {}))
    return draft.layer(name, source, conf) if any(flat) else source


def _crop(draft: Draft, name: str, source: str, amounts: Amounts) -> str:
    rank, flat = _checked_rank(amounts), list(itertools.chain(*amounts))
    conf = java.layer(f"convolutional.Cropping{rank}D", cropping=flat, **(_FORMATS[2] if rank == 2 else {}))
    return draft.layer(name, source, conf) if any(flat) else source
