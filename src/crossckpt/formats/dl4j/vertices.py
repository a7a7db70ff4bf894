"""Preprocessors, and the vertices that are not layers."""

import dataclasses
import math

from crossckpt.core import layers as core
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.parts import Decoded, Flow, Part, Site, permute, swap_time
from crossckpt.formats.dl4j.topology import GRAPH_PACKAGE

_PREPROCESSOR_PACKAGES = (
    "org.deeplearning4j.nn.conf.preprocessor",
    "org.deeplearning4j.preprocessors",
    "org.deeplearning4j.nn.modelimport.keras.preprocessors",
)
_ELEMENTWISE = {
    "Add": core.Elementwise("add"),
    "Subtract": core.Elementwise("subtract"),
    "Product": core.Elementwise("multiply"),
    "Average": core.Elementwise("average"),
    "Max": core.Elementwise("max"),
}


def decode_preprocessor(site: Site, width: int | None) -> Decoded:
    """`width` is the number of features that the layer behind it takes, if that is known."""
    conf, flow, kind = site.conf, site.flow, site.conf.class_in(*_PREPROCESSOR_PACKAGES)
    swap = swap_time(not site.channels_last)
    match kind.removesuffix("PreProcessor").removesuffix("Preprocessor"):
        case "CnnToFeedForward" | "Cnn3DToFeedForward" | "RnnToFeedForward" if flow.rank == 1:
            return Decoded(())
        case "CnnToFeedForward" | "Cnn3DToFeedForward":
            shape = _image(site, least=0)
            return Decoded(
                [Part(core.Flatten(shape if all(shape) else None), "_flatten", rank=len(shape))], flow=Flow(1)
            )
        case "FeedForwardToCnn" | "FeedForwardToCnn3D":
            shape = _image(site)
            if flow.rank == len(shape):
                return Decoded(())
            flow.require(1, kind)
            return _reshaped(shape, rank=1)
        case "RnnToFeedForward":
            flow.require(2, kind)
            return Decoded(swap, flow=Flow(1, folded=True))
        case "FeedForwardToRnn" if flow.folded:
            return Decoded(swap, flow=Flow(2))
        case "FeedForwardToRnn" if width:
            flow.require(1, kind)
            return _one_step(site, width, rank=1)
        case "CnnToRnn":
            flow.require(3, kind)
            return _one_step(site, math.prod(_image(site)), rank=3)
        case "Permute" if not flow.folded:
            axes = conf.get("permutationIndices", list[int])
            axes = axes[1:] if axes[:1] == [0] else axes
            if not axes or sorted(axes) != list(range(1, len(axes) + 1)):
                raise NotHandledError(f"{kind} with the order {axes}")
            flow.require(len(axes), kind)
            return Decoded([permute(*axes)], flow=Flow(len(axes)))
        case "Reshape" if not flow.folded:
            has_batch = conf.get("hasMiniBatchDimension", bool, False)
            decoded = _reshaped(_row_shape(conf, "targetShape", has_batch), rank=flow.rank)
            before = tuple(conf.get("inputShape", list[int], [])[has_batch:])
            if flow.rank or len(before) < 2 or not all(1 <= size < 2**31 for size in before):
                return decoded
            # Nothing else tells the shape of the network's input.
            return dataclasses.replace(decoded, parts=[Part(core.Flatten(before), "_flatten"), *decoded.parts])
    raise NotHandledError(f"the preprocessor {kind}")


def decode_vertex(site: Site, input_count: int) -> Decoded:
    conf, flow, kind = site.conf, site.flow, site.conf.class_in(GRAPH_PACKAGE)
    if input_count > 1 and kind not in ("MergeVertex", "ElementWiseVertex"):
        raise NotHandledError(f"the vertex {kind} with {input_count} inputs")
    match kind:
        case "MergeVertex":
            axis = conf.get("mergeAxis", int, 1)
            if axis == 0 or abs(axis) > 4 or (flow.folded and axis not in (1, -1)):
                raise NotHandledError(f"MergeVertex on axis {axis}")
            return _only(core.Concat(2 if flow.folded else axis))
        case "ElementWiseVertex" if (name := conf.get("op", str)) in _ELEMENTWISE and (
            name != "Subtract" or input_count <= 2
        ):
            return _only(_ELEMENTWISE[name])
        case "SubsetVertex":
            first = conf.count("from", least=0)
            return _only(core.Slice(flow.feature_axis, first, conf.count("to", least=first) + 1))
        case "ScaleVertex":
            return _only(core.ScaleShift(scale=conf.number("scaleFactor")))
        case "ShiftVertex":
            return _only(core.ScaleShift(shift=conf.number("shiftFactor")))
        case "L2NormalizeVertex":
            axes = conf.get("dimension", list[int], [])
            if axes and sorted(axes) != list(range(1, (flow.rank or 1) + 1)):
                raise NotHandledError(f"L2NormalizeVertex over only the axes {axes}")
            return _only(core.L2Normalize((2,) if flow.folded else (), conf.number("eps", 1e-8, low=0)))
        case "ReshapeVertex" if not flow.folded:
            if conf.get("reshapeOrder", str, "c") != "c" or conf.get("newShape", list[int])[:1] != [-1]:
                raise NotHandledError("a ReshapeVertex that is column-major or fixes the batch size")
            return _reshaped(_row_shape(conf, "newShape", has_batch=True), rank=flow.rank)
        case "LastTimeStepVertex":
            flow.require(2, kind)
            return Decoded([*swap_time(), Part(core.Select(1, -1), rank=2)], flow=Flow(1))
    raise NotHandledError(f"the vertex {kind}")


def _only(layer: core.Layer) -> Decoded:
    return Decoded([Part(layer)])


def _image(site: Site, least: int = 1) -> tuple[int, ...]:
    keys = ["inputDepth"] * ("3D" in site.kind) + ["inputHeight", "inputWidth"]
    sizes, channels = [site.conf.count(key, least=least) for key in keys], site.conf.count("numChannels", least=least)
    is_first = site.conf.get("ncdhw", bool, site.conf.get("isNCDHW", bool, True))
    return (channels, *sizes) if is_first and site.conf.get("format", str, "") != "NHWC" else (*sizes, channels)


def _row_shape(conf: Conf, key: str, has_batch: bool) -> tuple[int, ...]:
    shape = tuple(conf.get(key, list[int])[has_batch:])
    if not shape or not all(1 <= size < 2**31 for size in shape):
        raise NotHandledError(f"a reshape to rows of {list(shape)}")
    return shape


def _reshaped(shape: tuple[int, ...], rank: int | None) -> Decoded:
    return Decoded([Part(core.Reshape(shape), "_reshape", rank=rank)], flow=Flow(len(shape)))


def _one_step(site: Site, width: int, rank: int) -> Decoded:
    """Rows that were never time steps become sequences of length 1."""
    decoded = _reshaped((1, width), rank)
    return dataclasses.replace(decoded, parts=[*decoded.parts, *swap_time(not site.channels_last)])
