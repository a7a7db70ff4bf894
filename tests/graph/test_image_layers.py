"""Transposed convolution, resampling, p-norms and LRN, against real PyTorch."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from crossckpt.core import layers as core
from tests.graph.autograd import check_after_conv, check_after_dense, padded, windows

SIZES = [(5,), (3, 4), (2, 3, 4)]


@given(windows(for_pooling=False), st.sampled_from([1, 2, 4]), st.booleans(), st.integers(0, 2), st.booleans())
def test_transposed_convolution(window_and_sizes, groups, bias, extra, free_sizes):
    window, sizes = window_and_sizes
    assume(window.padding != "same")
    rank = len(sizes)
    layer = core.ConvTranspose(4, 8, window, groups, bias, (extra,) * rank)

    def function(x, tensors):
        transposed = getattr(functional, f"conv_transpose{rank}d")
        full = transposed(x, tensors["l1.weight"], None, window.stride, 0, 0, groups, window.dilation)
        cut = functional.pad(
            full, [each for before, after in window.padding[::-1] for each in (-before, extra - after)]
        )
        return cut + tensors["l1.bias"].view(-1, *[1] * rank) if bias else cut

    check_after_conv(sizes, [layer], function, free_sizes)


def test_output_padding_is_pytorchs():
    layer = core.ConvTranspose(4, 3, core.Window((3, 2), (2, 3), (1, 1), ((1, 1), (0, 0))), output_padding=(1, 2))

    def function(x, tensors):
        return functional.conv_transpose2d(x, tensors["l1.weight"], tensors["l1.bias"], (2, 3), (1, 0), (1, 2))

    check_after_conv((3, 4), [layer], function)


@pytest.mark.parametrize("sizes", SIZES)
def test_upsampling(sizes):
    scale = (3, 1, 2)[-len(sizes) :] if len(sizes) != 2 else (7, 2)
    check_after_conv(sizes, [core.Upsample(scale)], lambda x, _: functional.interpolate(x, scale_factor=scale), True)


@pytest.mark.parametrize("cells_first", [False, True])
def test_space_to_depth(cells_first):
    def function(x, tensors):
        moved = functional.pixel_unshuffle(x, 3)
        return moved.unflatten(1, (4, 9)).transpose(1, 2).flatten(1, 2) if cells_first else moved

    check_after_conv((6, 9), [core.SpaceToDepth(3, cells_first)], function, free_sizes=True)


@given(windows(for_pooling=True), st.sampled_from([1, 2, 3]))
def test_p_norm_pooling(window_and_sizes, power):
    window, sizes = window_and_sizes

    def function(x, tensors):
        kernel = window.kernel[0] if len(sizes) == 1 else window.kernel
        return getattr(functional, f"lp_pool{len(sizes)}d")(padded(x.abs(), window), power, kernel, window.stride)

    check_after_conv(sizes, [core.Pool("pnorm", window, power=power)], function)


@pytest.mark.parametrize("power", [2, 3])
def test_a_p_norm_of_zeros_has_no_gradient(power):
    def function(x, tensors):
        return torch.linalg.vector_norm(functional.threshold(x, 1, 0), power, 2)

    check_after_conv((2,), [core.Activation("threshold", 1), core.GlobalPool("pnorm", power=power)], function)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_local_response_norm(size, sizes):
    layer = core.LocalResponseNorm(size, 0.7, 0.6, 1.5)
    check_after_conv(sizes, [layer], lambda x, _: functional.local_response_norm(x, size, 0.7, 0.6, 1.5))


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 4), (1, 1, 1)])
def test_a_slope_for_each_element(shape):
    check_after_dense((2, 3, 4), core.PRelu(shape=shape), lambda x, own, _: x.relu() - own["weight"] * (-x).relu())
