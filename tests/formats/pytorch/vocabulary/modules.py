"""A small module for each layer that torch.nn has, with the shape of one input row."""

import torch
import torch.nn.functional as F
from torch import nn


class Lambda(nn.Module):
    """A first layer whose gradient passes through the function, which may call the other layers."""

    def __init__(self, first, function, *others):
        super().__init__()
        self.first, self.function, self.others = first, function, nn.ModuleList(others)

    def forward(self, x):
        return self.function(self.first(x), *self.others)


class Causal(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, bias=False, batch_first=True)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x):
        return self.attention(x, x, x, attn_mask=self.mask)[0]


def on_image(*layers):
    return IMAGE, lambda: nn.Sequential(nn.Conv2d(2, 4, 1), *(make() for make in layers))


def on_steps(function, *others):
    return STEPS, lambda: Lambda(nn.Linear(4, 6), function, *(make() for make in others))


def time_major(x, attention):
    x = x.transpose(0, 1)
    return attention(x, x, x, need_weights=False)[0].transpose(0, 1)


def parts(x):
    first, second = x.split([1, 5], dim=2)
    return torch.cat([second[:, 1:-1], first[:, :3], x.narrow(1, 2, 3)[..., 4:9], x.chunk(4, -1)[1][:, -3:]], 2)


IMAGE, STEPS, LINE, VOLUME, TOKENS = (2, 6, 8), (5, 4), (3, 9), (2, 4, 3, 5), (6,)
CASES = {
    "conv_1d": (LINE, lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(3, 2, 3, dilation=2))),
    "conv_3d": (VOLUME, lambda: nn.Conv3d(2, 4, (2, 1, 3), (2, 1, 1), (0, 0, 1), groups=2)),
    "separable": on_image(lambda: nn.Conv2d(4, 8, (3, 2), 2, 1, groups=4), lambda: nn.Conv2d(8, 3, 1)),
    "transposed_1d": (LINE, lambda: nn.ConvTranspose1d(3, 2, 3, 2, bias=False)),
    "transposed_2d": on_image(lambda: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, dilation=(1, 2))),
    "transposed_dilated": (LINE, lambda: nn.ConvTranspose1d(3, 2, 2, output_padding=2, dilation=3)),
    "transposed_3d": (VOLUME, lambda: nn.ConvTranspose3d(2, 3, (2, 1, 3), (1, 2, 2), (0, 0, 1))),
    "upsample": on_image(lambda: nn.Upsample(scale_factor=(2, 3)), lambda: nn.UpsamplingNearest2d((24, 24))),
    "upsample_1d": on_steps(lambda x: F.interpolate(x, size=2 * x.size(2))),
    "crop": on_image(lambda: nn.ZeroPad2d((-1, 2, -2, -1))),
    "space_to_depth": on_image(lambda: nn.PixelUnshuffle(2)),
    "response_norm": on_image(lambda: nn.LocalResponseNorm(2, 0.5, 0.6, 2.0), lambda: nn.LocalResponseNorm(3, 0.3)),
    "max_and_average": on_image(lambda: nn.MaxPool2d((3, 2), 1, 1), lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "pnorm": on_image(lambda: nn.LPPool2d(2, (2, 3), (2, 1))),
    "odd_pnorm": on_image(nn.ReLU, lambda: nn.LPPool2d(3, 2)),
    "pnorm_1d": on_steps(lambda x: F.lp_pool1d(x, 4, 3, 2)),
    "global_pools": on_steps(lambda x: torch.cat([x.mean(1), x.sum(1), x.max(1).values], 1)),
    "norms": (
        IMAGE,
        lambda: nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.PReLU(3), nn.LayerNorm([6, 8])),
    ),
    "l2_normalize": on_steps(lambda x: F.normalize(x) + F.normalize(x, dim=-1, eps=1.2) + F.normalize(x, dim=(1, 2))),
    "constants": on_steps(lambda x: (1 - x / 3) * 0.7 + (x - 0.2) ** 2 - (-x).pow(3) / x.size(2) ** 0.5 + 2),
    "slices": on_steps(parts),
    "more_activations": on_steps(
        lambda x, cut: cut(x) + F.hardswish(4 * x) + F.threshold(x, 0.3, 1), lambda: nn.Threshold(0.1, -0.4)
    ),
    "padding_index": (TOKENS, lambda: nn.Embedding(7, 3, padding_idx=-2)),
    "attention": on_steps(lambda x, layer: layer(x, x, x)[0], lambda: nn.MultiheadAttention(6, 3, batch_first=True)),
    "time_major_attention": on_steps(time_major, lambda: nn.MultiheadAttention(6, 2, bias=False)),
    "causal_attention": (STEPS, lambda: Causal(torch.ones(5, 5).triu(1).bool())),
    "additive_causal_attention": (STEPS, lambda: Causal(nn.Transformer.generate_square_subsequent_mask(5))),
    "lstm": on_steps(lambda x, layer: layer(x)[0], lambda: nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True)),
    "gru": on_steps(lambda x, layer: layer(x)[1][-1], lambda: nn.GRU(6, 3, 2, batch_first=True)),
    "rnn": on_steps(lambda x, layer: layer(x)[0][:, -1], lambda: nn.RNN(6, 3, 2, batch_first=True, bidirectional=True)),
    "shared": on_steps(lambda x, layer: layer(layer(x).tanh()) * x, lambda: nn.Linear(6, 6)),
}
globals().update({f"make_{name}": make for name, (_, make) in CASES.items()})
