"""Attention, and the weightless sections that are more than one core layer or are newer than 0.5."""

import math
from dataclasses import replace
from typing import Literal

from crossckpt.core import layers as core
from crossckpt.core.layout import Layout
from crossckpt.core.shapes import ShapeError, show
from crossckpt.formats.nntrainer.assembly import Assembly, Site, Value, from_axis
from crossckpt.formats.nntrainer.section import Dims, Section, as_dims


def _attending_to_itself(site: Site, counts: tuple[int, ...]) -> Site:
    if len(site.values) not in counts or len({value.node for value in site.values}) != 1:
        raise site.refusal("attention with a mask, or between different sequences,")
    if site.values[0].dims[0] != 1:
        raise ShapeError(f"expects one channel, found rows of {show(site.values[0].dims)}")
    return replace(site, values=site.values[:1])


def multi_head_attention(site: Site) -> Value:
    site = _attending_to_itself(site, (3,))
    section, (_, steps, features), heads = site.section, site.x.dims, site.section.integer("num_heads")
    size = section.integer("projected_key_dim", "" if features % heads else str(features // heads))
    if section.integer("projected_value_dim", str(size)) != size:
        raise site.refusal("a projected_value_dim other than the projected_key_dim")
    rate = section.fraction("dropout_rate", 0.0)
    outputs = section.integer("output_shape", str(features))
    # nntrainer takes a rate this small for none.
    layer = core.SelfAttention(features, heads, size, outputs, site.has_bias, dropout=rate if rate > 1e-3 else 0.0)
    layouts = {
        role: Layout.stored(*spec.shape[::-1]).transpose(*range(len(spec.shape))[::-1])
        for role, spec in layer.tensor_specs().items()
    }
    return site.add(layer, (steps, features), layouts)


def attention(site: Site) -> Value:
    site = _attending_to_itself(site, (2, 3))
    section, assembly, (_, steps, size) = site.section, site.assembly, site.x.dims
    layer = core.SelfAttention(size, 1, size, size, False, projects=False, causal=section.flag("causal_mask"))
    if section.flag("scaled_dot_product"):
        return site.add(layer, (steps, size))
    # The core always divides the scores by the root of the size, which this makes up for.
    site = replace(site, values=[assembly.follow(section, "scaled", core.ScaleShift(size**0.25), site.x)])
    return assembly.follow(section, "unscaled", core.ScaleShift(size**-0.25), site.add(layer, (steps, size)))


def _sliced(dims: Dims, axis: int, start: int, stop: int) -> tuple[core.Slice, tuple[int, ...]]:
    shape = from_axis(dims, axis)
    return core.Slice(axis - 3 + len(shape), start, stop), shape


def part_count(section: Section, dims: Dims) -> int:
    size = dims[int(section.choice("axis", ("1", "2", "3"))) - 1]
    count = section.integer("split_number", str(size))
    if size % count:
        raise section.error("split_number", f"a divisor of {size}")
    return count


def part_of_split(assembly: Assembly, section: Section, whole: Value, number: int) -> Value:
    axis = int(section.values["axis"])
    size = whole.dims[axis - 1] // part_count(section, whole.dims)
    layer, shape = _sliced(whole.dims, axis, number * size, (number + 1) * size)
    return assembly.follow(section, str(number), layer, assembly.view(section, whole, shape))


def split(site: Site) -> Value:
    """The whole value. Each reader takes its own part."""
    if site.section.word("activation", "none") != "none" or site.section.flag("flatten"):
        raise site.refusal("an activation or flatten on a split")
    return site.x


def slice_(site: Site) -> Value:
    """Its indices count from 1."""
    start, stop = (site.section.integer(key) - 1 for key in ("start_index", "end_index"))
    return site.add(*_sliced(site.x.dims, int(site.section.choice("axis", ("1", "2", "3"))), start, stop))


def upsample2d(site: Site) -> Value:
    if site.section.choice("upsample", ("nearest", "bilinear")) != "nearest":
        raise site.refusal("bilinear upsampling")
    return site.add(core.Upsample(site.section.integers("kernel_size", [2])), site.x.dims)


def negative(site: Site) -> Value:
    return replace(site.add(core.ScaleShift(-1.0), site.x.shape), dims=site.x.dims)


def reduction(site: Site) -> Value:
    section, dims = site.section, site.x.dims
    if "axis" not in section.values:
        raise site.refusal(f"a {section.type} without an axis")
    at = site.axis(3) - 1
    kind: Literal["average", "sum"] = "average" if section.type == "reduce_mean" else "sum"
    before, after = math.prod(dims[:at]), math.prod(dims[at + 1 :])
    x = site.assembly.view(section, site.x, (before, dims[at], after))
    x = site.assembly.follow(section, "moved", core.Permute((1, 3, 2)), x)
    reduced = replace(site, values=[x]).add(core.GlobalPool(kind), (before * after, dims[at]))
    kept = as_dims(1 if index == at else size for index, size in enumerate(dims))
    return replace(site.assembly.view(section, reduced, from_axis(kept, 3)), dims=kept)
