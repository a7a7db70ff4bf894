"""Modules as people write them, each with the shape of one input row."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

TRACEABLE = {}
TOKENS = {"Tied": 7, "Words": 7}


def traceable(*shape):
    def register(factory):
        TRACEABLE[factory.__name__] = shape
        return factory

    return register


@traceable(5)
def sequential():
    return nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(7, 3), nn.LogSoftmax(1)))


@traceable(5)
def single_layer():
    return nn.Linear(5, 3)


@traceable(5)
def single_norm():
    return nn.BatchNorm1d(5)


@traceable(5)
def activations():
    kinds = [nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.Tanh(), nn.Softplus(), nn.Softsign(), nn.SiLU(), nn.Mish()]
    kinds += [nn.GELU(), nn.GELU("tanh"), nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.Hardsigmoid(), nn.Hardswish()]
    kinds += [nn.PReLU(4), nn.Sigmoid(), nn.Softmax(-1), nn.Identity(), nn.LayerNorm(4), nn.LayerNorm(4, bias=False)]

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.kinds = nn.Linear(5, 4), nn.ModuleList(kinds)

        def forward(self, x):
            x = self.stem(x) + self.stem(x)
            functional = [F.leaky_relu(x, 0.3), F.elu(x), x.clamp(min=0.1), x.sigmoid(), torch.tanh(x), F.hardtanh(x)]
            return torch.cat([kind(x) for kind in self.kinds] + functional, dim=-1)

    return Branches()


@traceable(2, 12, 10)
class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(2, 4, (3, 2), padding=(1, 0), bias=False)
        self.norm = nn.BatchNorm2d(4, momentum=0.3, eps=1e-3)
        self.conv2 = nn.Conv2d(4, 6, 2, padding="same", groups=2, dilation=(1, 3))
        self.output = nn.Linear(6 * 4 * 3, 3)

    def forward(self, x, verbose=False):
        x = F.max_pool2d(F.relu(self.norm(self.conv1(x))), 2)
        x = F.avg_pool2d(self.conv2(x), (3, 2), stride=2, padding=1, count_include_pad=False)
        x = F.pad(x, (0, 0, 1, 0))
        return self.output(x.view(x.size(0), -1))


@traceable(3, 6, 8)
class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d((1, 0, 0, 2)), nn.Conv2d(3, 4, 2), nn.Tanh())
        self.body = nn.Conv2d(4, 4, 3, padding=1)
        self.frozen = nn.BatchNorm2d(4).eval()
        self.dropout = nn.Dropout(0.5).eval()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(16, 2)
        self.stem[1].bias.requires_grad_(False)

    def forward(self, x):
        x = self.stem(x)
        out = self.frozen(self.body(x))
        out += x
        out = self.body((out + x) / 2) * x - x
        b, c, _, _ = out.shape
        pooled = [self.pool(out).view(b, c), out.mean((2, 3)), out.sum(dim=[-1, -2]).detach()]
        return self.head(self.dropout(torch.cat([*pooled, F.adaptive_max_pool2d(out, 1).squeeze(3).squeeze(-1)], 1)))


@traceable(5)
class InPlaceWithOtherReaders(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(5, 4), nn.Linear(5, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        a = self.first(x)
        activated = self.act(a)
        b = self.second(x)
        same_as_b = b
        b += a
        F.leaky_relu(b, 0.5, inplace=True)
        return torch.cat([a, activated, same_as_b], 1)


@traceable(6, 3)
class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, 2, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        zeros = torch.zeros(2, x.size(0), 4).to(x.device)
        out, (h_n, _) = self.lstm(x, (zeros, zeros))
        return self.head(torch.cat([out[:, -1, :], h_n[-1]], dim=1))


@traceable(6, 3)
class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn = nn.GRU(3, 4, bidirectional=True), nn.RNN(8, 5, nonlinearity="relu", bias=False)

    def forward(self, x):
        out, h_n = self.gru(x.transpose(0, 1))
        top, last = self.rnn(out)
        return torch.cat(
            [h_n[-2], h_n[-1], top[-1], last.squeeze(0), last.view(-1, 5), top.permute(1, 0, 2).mean(1)], 1
        )


@traceable(4)
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(7, 3), nn.Conv1d(3, 3, 2), nn.Linear(3, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("unused", torch.arange(3))

    def forward(self, tokens):
        x = self.mix(self.embed(tokens).permute(0, 2, 1)).max(dim=2).values
        return self.head(x) + F.linear(x, self.embed.weight)


@traceable(1, 4, 6, 5)
def volume():
    layers = [nn.Conv3d(1, 2, (2, 3, 2), stride=(1, 2, 1)), nn.AdaptiveAvgPool3d((3, 1, 2)), nn.Flatten()]
    return nn.Sequential(*layers, nn.Unflatten(1, (3, 4)), nn.MaxPool1d(2, 1, 1), nn.Flatten(), nn.Linear(15, 2))


@traceable(6, 3)
class AllFinalStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, batch_first=True), nn.GRU(3, 5, batch_first=True, bidirectional=True)
        self.head, self.score = nn.Linear(4, 2), nn.Linear(10, 1, bias=False)

    def forward(self, x):
        h_0 = Variable(torch.zeros(1, len(x), 4))
        _, (h_n, _) = self.lstm(x, (h_0.clone(), torch.zeros_like(h_0)))
        out, both = self.gru(x, next(self.parameters()).new_zeros(2, x.size(0), 5))
        attended = (self.score(out).softmax(1) * out).sum(1)
        ends = [both.transpose(0, 1).reshape(len(x), -1), both.mean(0), out[:, -1, :5], out[:, 0, 5:]]
        return torch.cat([self.head(h_n).squeeze(0), h_n.squeeze(), attended, *ends, out[:, -1:, :].flatten(1)], 1)


@traceable(2, 7, 6)
class SqueezeAndExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate = nn.Conv2d(2, 4, 2), nn.Linear(4, 4)

    def forward(self, x):
        x = self.conv(x)
        x = x * nn.Sigmoid()(self.gate(x.mean(3).mean(2))).view(-1, 4, 1, 1)
        x = F.max_pool2d(x - x.mean(1, keepdim=True), (3, 2), 2, (0, 1), ceil_mode=True)
        first, second = x.chunk(2, dim=1)
        return torch.stack([first, second.tanh()], dim=2).sum((1, 4))


@traceable(2, 3)
class AsksAboutShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        assert x.shape[1:] == (2, 3)
        count = 1
        for size in x.size()[1:]:
            count *= size
        if x.dim() > 2 and len(x.shape) == x.ndim:
            x = x.view(-1, count).tanh()
        return self.head(x).flatten()


@traceable(4)
class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(7, 3, mode=mode) for mode in ("mean", "sum", "max"))
        self.fixed, self.gru = nn.Embedding.from_pretrained(torch.randn(7, 3), padding_idx=0), nn.GRU(3, 2)

    def forward(self, tokens):
        return torch.cat([*(bag(tokens) for bag in self.bags), self.gru(self.fixed(tokens.t()))[0][-1]], 1)


@traceable(6, 3)
class BackboneWithoutGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.gru = nn.Linear(3, 4), nn.BatchNorm1d(6), nn.GRU(4, 5, batch_first=True)
        self.shared, self.head = nn.Linear(5, 5), nn.Linear(5, 2)

    def forward(self, x):
        with torch.no_grad():
            features = self.shared(self.gru(self.norm(self.first(x)).relu_())[1][-1])
        return self.head(self.shared(features).tanh())


class Probability(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        return torch.sigmoid(self.head(x)).squeeze()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.value = nn.Linear(5, 3), nn.Conv1d(2, 3, 2), nn.Linear(3, 1)

    def forward(self, board, history):
        x = self.left(board) + self.right(history).mean(2)
        return {"policy": x, "value": self.value(x).squeeze(1)}


class WithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.channels = nn.Conv2d(2, 3, 1), nn.Dropout2d(0.25)

    def forward(self, x):
        return F.dropout(self.channels(self.conv(x)), 0.4, training=self.training)
