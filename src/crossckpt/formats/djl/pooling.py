"""DJL's pools. Its ceil mode is padding at the far end, by an amount that depends on the input's size."""

from collections.abc import Sequence
from typing import Literal

from crossckpt.core.layers import Pool, Window


def djl_pool(
    kind: Literal["max", "average"],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    spatial: Sequence[int],
    *,
    ceil_mode: bool,
    count_padding: bool = False,
) -> Pool | None:
    """None for an average whose divisor counts the padding but not the cells that ceil mode adds."""
    axes = zip(spatial, kernel, stride, padding, strict=True)
    extra = [_overhang(*axis) if ceil_mode else 0 for axis in axes]
    counts = kind == "average" and count_padding
    if counts and any(extra) and any(padding):
        return None
    pads = tuple((pad, pad + more) for pad, more in zip(padding, extra, strict=True))
    return Pool(kind, Window(tuple(kernel), tuple(stride), (1,) * len(pads), pads), counts and not any(extra))


def _overhang(size: int, kernel: int, stride: int, pad: int) -> int:
    last_start = -(-(size + 2 * pad - kernel) // stride) * stride
    return 0 if last_start >= size + pad else max(last_start + kernel - size - 2 * pad, 0)
