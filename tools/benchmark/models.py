"""The networks of the training benchmark, in PyTorch. Every other side gets them through crossckpt."""

import itertools

import torch
from torch import nn


def _mlp(*widths: int) -> nn.Module:
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def xor() -> nn.Module:
    return _mlp(2, 10, 10, 10, 1)


def mlp() -> nn.Module:
    return _mlp(784, 128, 64, 10)


def wide() -> nn.Module:
    return _mlp(1024, 2048, 2048, 10)


def huge() -> nn.Module:
    return _mlp(4096, 8192, 8192, 10)


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *_mlp(400, 120, 84, 10).children(),
    )


class _Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 128, 2, batch_first=True), nn.Linear(128, 10)
        # DL4J's LSTM has one bias.
        for name, parameter in self.lstm.named_parameters():
            if name.startswith("bias_hh"):
                parameter.requires_grad_(False).zero_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def lstm() -> nn.Module:
    return _Lstm()


def resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


class _DistilBert(nn.Module):
    def __init__(self) -> None:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        # Dropout would draw other masks on each side, and the losses could not be compared.
        config = DistilBertConfig(num_labels=10, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
        self.model = DistilBertForSequenceClassification(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).logits


def distilbert() -> nn.Module:
    return _DistilBert()
