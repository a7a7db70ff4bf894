"""The generated script on sequences: label masks, the next position's labels, and truncated backpropagation."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

import crossckpt
from crossckpt.core.layers import Activation, Dense, Permute, Recurrent
from crossckpt.core.objective import Loss, Objective, Penalty
from tests.builders import chain, checkpoint_of
from tests.formats.dl4j.cases import ALL, EXACT, Recorded
from tests.formats.pytorch.torch_runs import findings_of, resume, train
from tests.support import largest_error, relative_error


def written(folder, network, loss, **objective):
    run = dataclasses.replace(checkpoint_of(network, rate=0.1), objective=Objective((loss,), **objective))
    return crossckpt.save(run, folder / "m.pt"), *resume(folder / "m.pt")


@pytest.mark.parametrize("divide_by", ["elements", "labels", "rows"])
@pytest.mark.parametrize(("kind", "power"), [("hinge", 1), ("squared_hinge", 2)])
def test_a_mask_leaves_labels_out_of_the_sum_and_of_the_divisor(tmp_path, divide_by, kind, power):
    loss = Loss("output", kind, divide_by, class_axis=-1, margin=0.7)
    penalties = (Penalty(("l0.weight",), "sum_abs", 0.1, divided_by_rows=True),)
    _, script, model, _ = written(tmp_path, chain((None, 2), Dense(2, 3)), loss, penalties=penalties)
    x, y, mask = torch.randn(4, 5, 2), torch.randn(4, 5, 3).sign(), torch.rand(4, 5) < 0.6
    terms = (0.7 - y * model(x)).clamp(min=0)[mask] ** power
    expected = terms.sum() / {"elements": terms.numel(), "labels": len(terms), "rows": 4}[divide_by]
    expected += 0.1 * model.l0.weight.abs().sum() / 4
    assert relative_error(script.loss(model, x, y, mask).item(), expected.item()) < 1e-6


def test_a_language_model_is_scored_on_the_next_position(tmp_path):
    loss = Loss("output", "cross_entropy", "labels", class_axis=-1, ignore_index=-100, predicts_next=True)
    _, script, model, _ = written(tmp_path, chain((None, 2), Dense(2, 3)), loss)
    x, y = torch.randn(4, 5, 2), torch.randint(3, (4, 5))
    y[1, 3:] = -100
    expected = F.cross_entropy(model(x)[:, :-1].transpose(1, 2), y[:, 1:])
    assert relative_error(script.loss(model, x, y).item(), expected.item()) < 1e-6


@pytest.mark.parametrize("gates", [None, Activation("sigmoid")], ids=["stock", "unrolled"])
def test_segments_carry_the_state_without_its_gradient(tmp_path, gates):
    swap, recurrent = Permute((2, 1)), Recurrent("lstm", 2, 3, depth=2, gate_activation=gates)
    loss = Loss("output", "cross_entropy", "labels")
    result, script, model, optimizer = written(
        tmp_path, chain((2, None), swap, recurrent, swap), loss, segment_length=3
    )
    assert findings_of(result) == [("interface", "truncated BPTT")]
    lstm = torch.nn.LSTM(2, 3, 2, batch_first=True)
    lstm.load_state_dict(model.l1.state_dict())
    by_hand = torch.optim.SGD(lstm.parameters(), lr=0.1)
    for x, y in [(torch.randn(4, 2, 8), torch.randint(3, (4, 8))) for _ in range(2)]:
        expected, state = [], None
        for x_piece, y_piece in zip(x.split(3, 2), y.split(3, 1), strict=True):
            output, state = lstm(x_piece.transpose(1, 2), state and tuple(each.detach() for each in state))
            by_hand.zero_grad()
            (value := F.cross_entropy(output.transpose(1, 2), y_piece)).backward()
            by_hand.step()
            expected.append(value.item())
        assert relative_error(train(model, optimizer, script.segments(model, x, y), script.loss), expected) < 1e-6
    assert largest_error(model.l1.state_dict(), lstm.state_dict()) < 1e-6
    assert torch.allclose(model(x), lstm(x.transpose(1, 2))[0].transpose(1, 2), atol=1e-6)


# masked_labels has no sequence: it masks whole rows.
PADDED = [case for case in ALL if case.startswith("masked_") and case != "masked_labels"]


@pytest.mark.parametrize(("case", "segment_length"), [*((case, None) for case in PADDED), ("masked_each_step", 3)])
def test_the_masked_model_takes_dl4js_steps_on_padded_sequences(tmp_path, case, segment_length):
    recorded = Recorded(case)
    run, size = crossckpt.load(recorded.zip), recorded.batch_size
    run = dataclasses.replace(run, objective=replace(run.objective, segment_length=segment_length))
    crossckpt.save(run, tmp_path / "m.pt")
    script, saved = resume(tmp_path / "m.pt")[0], torch.load(tmp_path / "m.pt", weights_only=True)
    heeds_mask = hasattr(script, "MaskedModel")
    (model := script.MaskedModel() if heeds_mask else script.Model()).load_state_dict(saved["model"])
    (optimizer := script.make_optimizer(model)).load_state_dict(saved["optimizer"])
    data = {name: torch.tensor(array) for name, array in recorded.data.items()}
    data["x"] = data["x"].to(getattr(torch, run.network.inputs[0].dtype))
    losses = []
    for start in range(0, len(data["x"]), size):
        rows = {name: array[start : start + size] for name, array in data.items()}
        batch = (
            (rows["x"], rows["x_mask"]) if heeds_mask else rows["x"],
            *(rows[name] for name in ("y", "y_mask") if name in rows),
        )
        for piece in script.segments(model, *batch) if segment_length else [batch]:
            optimizer.zero_grad()
            (loss := script.loss(model, *piece)).backward()
            optimizer.step()
            losses.append(loss.item())
    trainer = crossckpt.Trainer(run)
    assert relative_error(losses, trainer.train(recorded.data, batch_size=size, shuffle=False)) < 1e-5
    expected = {name: tensor.numpy() for name, tensor in trainer.checkpoint.tensors.items()}
    assert largest_error(model.state_dict(), expected) < 1e-4
    if case in EXACT and not segment_length:
        assert relative_error(losses, recorded.expected["losses"]) < 1e-5
