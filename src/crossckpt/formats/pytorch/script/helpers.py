"""The layers that a script defines for itself, because torch has none with exactly their formula.

NOTE: The tracer knows a helper by its code, so a change here stops scripts that were already written from tracing.
Each stands alone, so that its code is all that it does.
"""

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

_SOURCES = [
    *(template.format(n=n) for template in (_SAME_CONV, _BIASED_BATCH_NORM) for n in (1, 2, 3)),
    *_FUNCTIONS.split("\n\n\n"),
]
LAYER_HELPERS = {source.split()[1].partition("(")[0]: source.strip() for source in _SOURCES}
