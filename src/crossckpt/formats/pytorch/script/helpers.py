"""The layers that a script defines for itself, because torch has none with exactly their formula.

NOTE: The tracer knows a helper by its code, so a change here stops scripts that were already written from tracing.
Each stands alone, so that its code is all that it does.
"""

from crossckpt.formats.pytorch.script.sequence_helpers import SEQUENCE_HELPERS

_SAME_CONV = '''
class SameConv{n}d(nn.Conv{n}d):
    """Pads to give ceil(size / stride) outputs, with the odd cell at the end. torch has this only for stride 1."""

    def forward(self, x):
        pads = []
        for size, kernel, stride, dilation in zip(x.shape[2:], self.kernel_size, self.stride, self.dilation):
            total = max((kernel - 1) * dilation - (size - 1) % stride, 0)
            pads = [total // 2, total - total // 2, *pads]
        return super().forward(F.pad(x, pads))
'''

_BIASED_BATCH_NORM = '''
class BiasedBatchNorm{n}d(nn.BatchNorm{n}d):
    """Tracks the batch's variance as it is, where torch multiplies it by n / (n - 1)."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        with torch.no_grad():
            variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
            self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
            self.running_var.lerp_(variance.to(self.running_var), self.momentum)
            self.num_batches_tracked += 1
        # Unlike F.batch_norm, this takes a batch of one row.
        return torch.batch_norm(x, self.weight, self.bias, None, None, True, 0.0, self.eps, False)
'''

_FUNCTIONS = '''
def padded_pool(x, kind, kernel, stride, padding, count_padding=False):
    """Pooling with (before, after) padding on each axis, or "same" for ceil(size / stride) outputs."""
    if padding == "same":
        totals = [max(k - 1 - (size - 1) % s, 0) for size, k, s in zip(x.shape[2:], kernel, stride)]
        padding = [(total // 2, total - total // 2) for total in totals]
    pads = [side for pair in reversed(padding) for side in pair]
    if kind == "max":
        max_pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(kernel) - 1]
        return max_pool(F.pad(x, pads, value=float("-inf")), kernel, stride)
    avg_pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
    average = avg_pool(F.pad(x, pads), kernel, stride)
    return average if count_padding else average / avg_pool(F.pad(torch.ones_like(x), pads), kernel, stride)


def maximum(*branches):
    """In a tie the earlier branch takes the whole gradient, where torch.maximum would split it."""
    return torch.stack(branches).max(dim=0).values


def gelu_sigmoid(x):
    return x * torch.sigmoid(1.702 * x)


def scaled_swish(x, steepness):
    return x * torch.sigmoid(steepness * x)


def mish_log2(x):
    """DJL's Mish, which takes the logarithm to base 2."""
    return x * torch.tanh(F.softplus(x) / 0.6931471805599453)


def hard_sigmoid(x, slope, offset):
    return F.hardtanh(slope * x + offset, 0.0, 1.0)


def closed_hard_sigmoid(x, slope, offset):
    """The gradient still passes at exactly 0 and 1."""
    y = slope * x + offset
    return torch.where((y >= 0) & (y <= 1), y, y.detach().clamp(0, 1))


def closed_clip(x, low, high):
    """The gradient still passes exactly on a bound."""
    return torch.where((x >= low) & (x <= high), x, x.detach().clamp(low, high))


def closed_leaky_relu(x, slope):
    """The gradient at exactly 0 is 1, where torch's is the slope."""
    return torch.where(x >= 0, x, slope * x)


def closed_elu(x, alpha):
    """The gradient at exactly 0 is 1, where torch's is alpha."""
    return torch.where(x >= 0, x, F.elu(x, alpha))
'''

_LATER_FUNCTIONS = '''
def cube(x):
    return x * x * x


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def gelu_tanh_cubed(x):
    """DL4J's GELU, which cubes the factor along with x."""
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + (0.044715 * x) ** 3)))


def rational_tanh(x):
    """Has no sign() in it, so that the slope at exactly 0 is right."""
    u = 2 * x / 3
    growth = 1 + u.abs() + 1.41645 * u.abs() ** 3
    return 1.7159 * u * growth / (1 + u.abs() * growth)


def rectified_tanh(x):
    return F.relu(torch.tanh(x))


def prelu_by_element(x, slopes):
    return torch.where(x > 0, x, slopes * x)


def embedding_with_bias(x, weight, bias, padding_idx=None):
    return F.embedding(x, weight, padding_idx) + bias


def cut_conv_transpose(x, weight, bias, cuts, stride=1, dilation=1, groups=1):
    """Cuts (before, after) cells from each axis of the full output. A negative amount adds cells."""
    transposed = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(cuts) - 1]
    x = transposed(x, weight, None, stride, 0, 0, groups, dilation)
    x = F.pad(x, [max(-side, 0) for pair in reversed(cuts) for side in pair])
    x = F.pad(x, [min(-side, 0) for pair in reversed(cuts) for side in pair])
    return x if bias is None else x + bias.view(-1, *[1] * len(cuts))


def pnorm_pool(x, power, kernel, stride, padding):
    """The p-norm of each window. Padding is (before, after) on each axis, or "same" for ceil(size / stride) outputs."""
    if padding == "same":
        totals = [max(k - 1 - (size - 1) % s, 0) for size, k, s in zip(x.shape[2:], kernel, stride)]
        padding = [(total // 2, total - total // 2) for total in totals]
    x = F.pad(x, [side for pair in reversed(padding) for side in pair])
    for axis, (size, step) in enumerate(zip(kernel, stride), 2):
        x = x.unfold(axis, size, step)
    return torch.linalg.vector_norm(x.flatten(-len(kernel)), power, dim=-1)


def global_pnorm(x, power, keepdim=False):
    return torch.linalg.vector_norm(x, power, dim=tuple(range(2, x.ndim)), keepdim=keepdim)


def space_to_depth_by_cell(x, block):
    """The new channels run by (row, column, channel), where pixel_unshuffle's run by (channel, row, column)."""
    return F.pixel_unshuffle(x, block).unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)
'''

_SOURCES = [
    *(template.format(n=n) for template in (_SAME_CONV, _BIASED_BATCH_NORM) for n in (1, 2, 3)),
    *(source for text in (_FUNCTIONS, _LATER_FUNCTIONS, SEQUENCE_HELPERS) for source in text.split("\n\n\n")),
]
LAYER_HELPERS = {source.split()[1].partition("(")[0]: source.strip() for source in _SOURCES}
