"""Every loss that torch.nn has, against itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import crossckpt
from tests.formats.pytorch.vocabulary.side_by_side import check_continuations

WEIGHTS = torch.tensor([1.0, 2.5, 0.5])


def logits():
    return nn.Linear(5, 3)


def log_probabilities():
    return nn.Sequential(nn.Linear(5, 3), nn.LogSoftmax(1))


def probabilities():
    return nn.Sequential(nn.Linear(5, 3), nn.Sigmoid())


def classes(*shape, ignored=None):
    def draw():
        labels = torch.randint(3, (6, *shape))
        return labels if ignored is None else labels.index_fill(0, torch.randperm(6)[:2], ignored)

    return draw


def shares():
    return torch.randn(6, 3).softmax(1)


# By the value of --loss: the model, the shape of an input row, the labels and torch's own loss.
CASES = {
    "mse": (logits, (5,), shares, F.mse_loss),
    "mae": (logits, (5,), shares, F.l1_loss),
    "cross-entropy": (logits, (5,), shares, F.cross_entropy),
    "cross-entropy,weights=1:2.5:0.5": (logits, (5,), classes(), nn.CrossEntropyLoss(WEIGHTS)),
    "cross-entropy,label_smoothing=0.2": (logits, (5,), classes(), nn.CrossEntropyLoss(label_smoothing=0.2)),
    "cross-entropy,ignore_index=-100": (logits, (5,), classes(ignored=-100), F.cross_entropy),
    "cross-entropy,ignore_index=1,label_smoothing=0.1,weights=1:2.5:0.5,class_axis=-1": (
        logits,
        (4, 5),
        classes(4),
        lambda output, y: F.cross_entropy(output.transpose(1, 2), y, WEIGHTS, ignore_index=1, label_smoothing=0.1),
    ),
    "nll,weights=1:2.5:0.5": (log_probabilities, (5,), classes(), nn.NLLLoss(WEIGHTS)),
    "bce": (probabilities, (5,), shares, F.binary_cross_entropy),
    "bce,weights=1:2.5:0.5": (logits, (5,), shares, nn.BCEWithLogitsLoss(WEIGHTS)),
    "kl-divergence": (log_probabilities, (5,), shares, nn.KLDivLoss(reduction="batchmean")),
    "cosine": (logits, (5,), shares, lambda output, y: F.cosine_embedding_loss(output, y, torch.ones(6))),
}


@pytest.mark.parametrize("loss", CASES)
def test_a_loss_gives_torchs_values_and_steps(tmp_path, loss):
    make, shape, labels, criterion = CASES[loss]
    model, data = make(), [(torch.randn(6, *shape), labels()) for _ in range(8)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
    options = {"arch": f"{__file__}:{make.__name__}", "input_shape": shape, "loss": loss}
    check_continuations(tmp_path, model, optimizer, data, lambda model, x, y: criterion(model(x), y), **options)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("mse,ignore_index=0", "among weights, class_axis, found"),
        ("cross-entropy,label_smoothing=2", "label_smoothing"),
        ("cross-entropy,ignore_index", "usable numbers"),
        ("cross-entropy,weights=1:2", "expected 3 weights"),
        ("cross-entropy,weights=1:2:nan", "finite"),
        ("cross-entropy,class_axis=2", "axis 2"),
    ],
)
def test_an_unusable_setting_is_refused(tmp_path, loss, message):
    torch.save(logits().state_dict(), tmp_path / "run.pt")
    with pytest.raises(crossckpt.UsageError, match=message):
        crossckpt.load(tmp_path / "run.pt", arch="mlp:5,3", loss=loss)
