"""The PyTorch runs behind fixtures/nntrainer/written. Nothing is random, so they are the same on every machine."""

import math

import torch
from torch import nn
from torch.nn import functional


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.Body = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 6), nn.Tanh())
        self.model = nn.Linear(6, 3)

    def forward(self, x):
        return self.model(self.Body(x))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(2, 3, (3, 2), padding=(1, 0), bias=False)
        self.norm = nn.BatchNorm2d(3)
        self.conv2 = nn.Conv2d(3, 4, 2, stride=(1, 2))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = functional.max_pool2d(torch.relu(self.norm(self.conv1(x))), 2)
        return functional.log_softmax(self.head(torch.flatten(torch.tanh(self.conv2(x)), 1)), dim=1)


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 3)
        self.gru = nn.GRU(3, 4, num_layers=2, batch_first=True)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.gru(self.embedding(x))[0][:, -1])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(2, 3, 3, padding=1)
        self.left = nn.Conv1d(3, 3, 3, padding=1, bias=False)
        self.right = nn.Conv1d(3, 3, 3, padding=1, bias=False)
        self.lstm = nn.LSTM(6, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        stem = torch.tanh(self.stem(x))
        both = torch.cat([self.left(stem) + stem, torch.sigmoid(self.right(stem))], dim=1)
        return self.head(self.lstm(both.transpose(1, 2))[0])


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.body = nn.Linear(3, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.body(x)))


BATCH, STEPS = 4, 5
# name: (module, a row's shape, --loss, the loss, what nntrainer's output is of the module's)
RUNS = {
    "mlp": (Mlp, (5,), "cross-entropy", functional.cross_entropy, lambda y: y.softmax(-1)),
    "cnn": (Cnn, (2, 6, 9), "nll", lambda y, labels: functional.nll_loss(y, labels.argmax(1)), torch.exp),
    "gru": (Gru, (5,), "binary-cross-entropy", functional.binary_cross_entropy_with_logits, torch.sigmoid),
    "branches": (Branches, (2, 5), "mse", functional.mse_loss, lambda y: y),
}


def scattered(shape, seed):
    """Values within [-1, 1]."""
    count = torch.arange(math.prod(shape), dtype=torch.float64)
    return torch.sin((count + 1 + seed) ** 2 * 0.37 + seed).reshape(shape).float()


def data_of(name, model, seed):
    x = scattered((BATCH * STEPS, *RUNS[name][1]), seed)
    x = ((x + 1) * 5.49).long() if name == "gru" else x
    with torch.no_grad():
        y = scattered(model.eval()(x).shape, seed + 1)
    return x, y if name == "branches" else functional.one_hot(y.argmax(1), y.shape[1]).float()


def train(name, model, optimizer, seed):
    x, y = data_of(name, model, seed)
    for rows, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimizer.zero_grad()
        RUNS[name][3](model.train()(rows), labels).backward()
        optimizer.step()


def started(name):
    """The model and its Adam after the first epoch. Epsilon is large, so that the two forms of Adam differ."""
    model = RUNS[name][0]()
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(0.6 * scattered(parameter.shape, seed))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0123456789, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.02)
    train(name, model, optimizer, seed=100)
    return model, optimizer
