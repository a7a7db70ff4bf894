"""Modules outside the layer vocabulary. Each names its inputs' shapes."""

import random

import torch
from torch import nn
from torch.nn import functional as F


class Wrapped(nn.Module):
    """`function` gets the module and its input."""

    def __init__(self, shape, function, **parts):
        super().__init__()
        self.input_shapes, self.function = {"input": shape}, function
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def after_linear(function, shape=(5, 6), **parts):
    return lambda: Wrapped(shape, lambda m, x: function(m.fc(x)), fc=nn.Linear(shape[-1], shape[-1]), **parts)


def after_conv(*layers, shape=(3, 7, 10)):
    conv = [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(shape) - 2]
    return lambda: Wrapped(shape, lambda m, x: m.net(x), net=nn.Sequential(conv(shape[0], 4, 1), *layers))


def recurrent(kind, **settings):
    def forward(m, x):
        sequence, final = m.rnn(x)
        return torch.sin(sequence) + (final[1] if kind is nn.LSTM else final)[-1].sum(1)[:, None, None]

    return lambda: Wrapped((6, 3), forward, rnn=kind(3, 4, batch_first=True, **settings))


class Language(nn.Module):
    """Tied weights, a padding row, a boolean buffer, integer inputs and attention with both kinds of mask."""

    input_shapes = {"tokens": (6,), "padding_mask": (6,)}  # noqa: RUF012
    input_dtypes = {"padding_mask": torch.bool}  # noqa: RUF012

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.place = nn.Embedding(11, 8, padding_idx=2), nn.Parameter(torch.randn(12, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 12, dropout, "gelu", batch_first=True)
        self.head, self.unused = nn.Linear(8, 11), nn.Linear(2, 3)
        self.head.weight = self.embed.weight
        self.register_buffer("hidden", torch.ones(12, 12, dtype=torch.bool).triu(3))

    def forward(self, tokens, padding_mask):
        length = tokens.size(1)
        x = self.embed(tokens) + self.place[:length]
        return self.head(self.block(x, self.hidden[:length, :length], padding_mask))


class Images(nn.Module):
    """Batch norms that train, that are frozen and that run twice, and a permutation that only the file knows."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, padding="same", bias=False), nn.BatchNorm2d(4, momentum=0.3)
        self.up = nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1)
        self.frozen, self.groups = nn.BatchNorm2d(3).eval(), nn.GroupNorm(1, 3)
        self.fc = nn.Linear(18, 5)
        self.register_buffer("order", torch.randperm(18))

    def forward(self, x):
        x = self.norm(F.silu(self.norm(self.conv(x))))
        x = F.adaptive_avg_pool2d(self.groups(self.frozen(self.up(x))), (2, 3))
        return self.fc(x.view(len(x), -1)[:, self.order])


class TwoHeads(nn.Module):
    input_shapes = {"a": (4,), "b": (3,)}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.mix, self.teacher, self.left, self.right = nn.Bilinear(4, 3, 5), *(nn.Linear(5, n) for n in (5, 2, 3))

    def forward(self, a, b):
        x = torch.cos(self.mix(a, b))
        with torch.no_grad():
            gate = self.teacher(x)
        return {"left": self.left(x * gate), "right": self.right(x + x.detach()).sigmoid()}


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient.neg() * context.factor, None


def _assigned(x):
    x = x.clone()
    x[:, 1:3] = x[:, 2:4] * 2
    return x


def _looped(m, x):
    state = x.new_zeros(x.size(0), 4)
    for time in range(x.size(1)):
        state = m.cell(x[:, time], state)
    return state


def _averaged(m, x):
    y = m.fc(x)
    if m.training:
        m.center = 0.9 * m.center + 0.1 * y.detach().mean(0)
    return y - m.center


def _packed(m, x):
    lengths = (x[:, :, 0] > 0).sum(1).clamp(min=1)
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    sequence, final = m.rnn(packed)
    last = final[1] if isinstance(final, tuple) else final
    return nn.utils.rnn.pad_packed_sequence(sequence, True, 0.5)[0] + last.sum((0, 2))[:, None, None]


def _activations(x):
    functions = [
        F.elu, F.selu, F.celu, F.softplus, F.softsign, F.hardsigmoid, F.hardswish, F.mish, F.relu6, F.leaky_relu,
        F.logsigmoid, F.tanhshrink, F.glu, torch.tan, torch.abs, torch.sigmoid, lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x.clamp(min=0.1), lambda x: torch.maximum(x, x.flip(1)), lambda x: x.exp().reciprocal(),
        lambda x: x.exp() ** 1.5 + 2**x + x**3, lambda x: x.round() + x.sign(), lambda x: x.exp().rsqrt(),
        torch.atan, lambda x: x.tanh().asin() * x.tanh().acos(), torch.expm1, lambda x: x % 0.3 + x.fmod(0.4),
    ]  # fmt: skip
    return torch.cat([each(x * 0.7) for each in functions], -1)


def _reductions(x):
    values = [x.amax(1), x.min(1).values, x.logsumexp(1), x.norm(dim=1), x.norm(1, 1), x.var(1), x.prod(1), x.sum(1)]
    return torch.cat([*values, x.cumsum(1)[:, 2], x.log_softmax(1)[:, 0], F.normalize(x, dim=1)[:, 1], x @ x[0, 0]], 1)


def _selections(x):
    values = [x.topk(2, 2).values, x.gather(2, x.argmax(2, keepdim=True)), x.tril(1), x[:, :, ::2], x.roll(2, 1)]
    return torch.cat(
        [*values, x.chunk(3, 2)[1], x.repeat(1, 1, 2), _assigned(x), x.sort(2).values, x.unbind(2)[1][..., None]], 2
    )


def _resized(x):
    settings = [
        {"mode": "nearest"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bicubic"},
    ]
    x = x[:, None]
    return (
        torch.cat([F.interpolate(x, (8, 5), **each) for each in settings], 1) + F.interpolate(x, scale_factor=2).mean()
    )


EXPORTABLE = {
    "language": lambda: Language(0.2),
    "two heads": TwoHeads,
    "lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True, dropout=0.3),
    "gru": recurrent(nn.GRU, bias=False),
    "rnn": recurrent(nn.RNN, nonlinearity="relu", num_layers=2),
    "reversed gradient": after_linear(lambda x: _Reversed.apply(x, 0.3) * x.sin()),
    "loop": lambda: Wrapped((5, 3), _looped, cell=nn.GRUCell(3, 4)),
    "own buffer": lambda: Wrapped((3,), _averaged, fc=nn.Linear(3, 4), center=torch.randn(4)),
    "bag": lambda: Wrapped((4,), lambda m, x: m.bag(x), bag=nn.EmbeddingBag(9, 3)),
    "packed lstm": lambda: Wrapped((6, 3), _packed, rnn=nn.LSTM(3, 4, 2, bidirectional=True)),
    "packed gru": lambda: Wrapped((6, 3), _packed, rnn=nn.GRU(3, 4, bias=False)),
    "noise": after_linear(lambda x: torch.distributions.Normal(x, x.exp()).rsample() + torch.rand(x.size(0), 1, 1)),
    "activations": after_linear(_activations),
    "reductions": after_linear(_reductions),
    "selections": after_linear(_selections),
    "resizing": after_linear(_resized),
    "causal attention": after_linear(
        lambda x: F.scaled_dot_product_attention(x, x.sin(), x, dropout_p=0.1, is_causal=True)
    ),
    "pools": after_conv(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.ZeroPad2d(1),
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveMaxPool2d(1),
    ),
    "norms and pads": after_conv(
        nn.ReflectionPad2d((1, 2, 0, 1)),
        nn.InstanceNorm2d(4, affine=True),
        nn.PReLU(4),
        nn.Dropout2d(0.5),
        nn.PixelShuffle(2),
        nn.ReplicationPad2d(1),
        nn.RMSNorm(28),
        nn.LayerNorm(28, bias=False),
    ),
    "one dimension": after_conv(
        nn.Conv1d(4, 6, 2, groups=2, padding="same"), nn.MaxPool1d(2), nn.BatchNorm1d(6), shape=(3, 9)
    ),
    "weight norms": lambda: Wrapped(
        (4,),
        lambda m, x: m.b(m.a(x)),
        a=nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
        b=nn.utils.spectral_norm(nn.Linear(3, 2)),
    ),
}


class _Flipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(1)


def _counting(m, x):
    m.calls += 1
    return m.fc(x) * m.calls


REFUSED = {
    "Python reads a value": after_linear(lambda x: x if x.sum() > 0 else -x),
    "at line .* of batchnorm.py": after_conv(nn.BatchNorm2d(4, momentum=None)),
    "Python's random state": after_linear(lambda x: x * (random.random() < 2)),
    "changes calls": lambda: Wrapped((3,), _counting, fc=nn.Linear(3, 2), calls=0),
    "draws random|exporter fails": after_linear(lambda x: x * torch.bernoulli(x.sigmoid())),
    "gradient of fc": after_linear(lambda x: _Flipped.apply(x)),
    "ScatterElements has no gradient": after_linear(lambda x: x.scatter_add(1, torch.zeros_like(x).long(), x)),
    "batch on axis 0": after_linear(torch.sum),
    "exporter fails": after_linear(lambda x: torch.fft.rfft(x).abs()),
    "max_norm|changes table.weight": lambda: Wrapped(
        (3,), lambda m, x: m.table(x), table=nn.Embedding(5, 4, max_norm=0.1)
    ),
}
