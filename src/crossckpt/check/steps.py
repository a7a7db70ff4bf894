"""Trains each side for a few steps on the same batches, and compares the losses and the weights."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from crossckpt import overrides
from crossckpt.check.feeding import arrangements, paired
from crossckpt.check.heads import before_head
from crossckpt.check.ledger import Difference, Ledger, gap_between
from crossckpt.check.loss_scale import loss_ratio
from crossckpt.check.outputs import fed_to
from crossckpt.check.pairing import pair_units
from crossckpt.check.running import in_float32
from crossckpt.check.sides import Side
from crossckpt.check.units import COUNTER
from crossckpt.check.weights import judge_match, match_tensors
from crossckpt.core.checkpoint import Checkpoint, Run
from crossckpt.core.errors import DivergedError, UnsupportedError, UsageError
from crossckpt.core.layers import Activation, BatchNorm, Dropout
from crossckpt.core.layers.exported import Exported
from crossckpt.core.network import Network, Node
from crossckpt.core.recipe import Progress, Recipe
from crossckpt.core.tensor import Array
from crossckpt.train.data_files.fitting import fitted_table
from crossckpt.train.dataset import Dataset
from crossckpt.train.sources import NamedArrays
from crossckpt.train.trainer import DEFAULT_BATCH_SIZE, Trainer

_KEY_BIASES = (".key.bias", ".k_proj.bias", ".k_lin.bias")


@dataclass(frozen=True)
class Rehearsal:
    """The first rows of the data as A trains on them: normalized, and by the names of its inputs and outputs."""

    arrays: dict[str, Array]
    steps: int
    batch_size: int

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    def batches(self) -> Iterator[slice]:
        per_epoch = math.ceil(self.rows / self.batch_size)
        for start in (step % per_epoch * self.batch_size for step in range(self.steps)):
            yield slice(start, min(start + self.batch_size, self.rows))


def plan_rehearsal(sides: list[Side], data: NamedArrays, steps: int, batch_size: int | None) -> Rehearsal:
    for side in sides:
        side.checkpoint.require_network(f"{side.title}: --steps")
        if side.checkpoint.objective is None:
            raise UsageError(f"{side.title} does not say which loss it was trained with. Pass --loss.")
    first = sides[0].checkpoint
    assert first.network and first.objective
    size = batch_size or next(filter(None, (side.checkpoint.run.batch_size for side in sides)), DEFAULT_BATCH_SIZE)
    dataset = Dataset(
        fitted_table(data, first.network, first.objective, first.run), first.network, first.objective, first.normalizer
    )
    dtypes = {each.name: each.dtype for each in first.network.inputs}
    arrays = {
        name: np.asarray(array, dtypes.get(name, "int64" if array.dtype.kind in "iu" else "float32"))
        for name, array in dataset.batch(slice(0, min(dataset.rows, steps * size))).items()
    }
    return Rehearsal(arrays, steps, size)


def rehearse(a: Side, b: Side | None, ways: Mapping[str, str], rehearsal: Rehearsal, ledger: Ledger) -> None:
    """`ways` says how B takes A's inputs and gives its outputs."""
    losses_a, trained_a = _train(a, rehearsal, ledger)
    if trained_a is None or b is None:
        ledger.losses["A"] = tuple(losses_a)
        return
    losses_b, trained_b = _train(b, _for_b(a, b, ways, rehearsal), ledger)
    sizes = {each.name: rehearsal.arrays[each.name].shape[1:] for each in a.network.inputs}
    ratios = [loss_ratio(a.checkpoint, b.checkpoint, rows.stop - rows.start, sizes) for rows in rehearsal.batches()]
    if not math.isclose(ratios[0], 1):
        ledger.allow("loss", f"B's loss is A's divided by {ratios[0]:.6g}, and is shown on A's scale")
    losses_b = [loss * ratio for loss, ratio in zip(losses_b, ratios, strict=False)]
    ledger.losses |= {"A": tuple(losses_a), "B": tuple(losses_b)}
    if trained_b is None:
        return
    before = len(ledger.differences)
    ledger.judge("losses", "loss", gap_between(np.array(losses_a), np.array(losses_b)), None)
    _compare_weights(dataclasses.replace(a, checkpoint=trained_a), dataclasses.replace(b, checkpoint=trained_b), ledger)
    if len(ledger.differences) > before == 0:
        cause = "the two start alike and part in training"
        fix = "See the findings for what a format cannot hold. If the drift is acceptable, raise --tolerance."
        ledger.diagnose("training", cause, fix)


def _train(side: Side, rehearsal: Rehearsal, ledger: Ledger) -> tuple[list[float], Checkpoint | None]:
    start = _prepared(side.checkpoint, rehearsal.batch_size)
    assert start.network and start.objective
    if start.network != side.checkpoint.network:
        ledger.skipped.append("dropout was switched off for the steps, since no two frameworks draw the same masks")
    inputs, outputs = [each.name for each in start.network.inputs], [each.output for each in start.objective.losses]
    is_plain = rehearsal.arrays.keys() == {*inputs, *outputs} and not start.objective.segment_length
    losses: list[float] = []
    trained, runtime = None, "onnxruntime"
    if (side.format == "pytorch" or side.module) and is_plain:
        from crossckpt.check import in_pytorch

        def batches() -> Iterator[in_pytorch.Batch | None]:
            for rows in rehearsal.batches():
                x, y = ({name: rehearsal.arrays[name][rows] for name in names} for names in (inputs, outputs))
                yield from [(x, y), None] if rows.stop == rehearsal.rows else [(x, y)]

        try:
            # A loss may need the values before a final softmax, which only generated code can give.
            if side.module and not any(before_head(side, output.name) for output in side.network.outputs):
                (losses, trained), runtime = (
                    in_pytorch.train_module(side.module, start, batches()),
                    f"PyTorch, as {side.module}",
                )
            else:
                (losses, trained), runtime = in_pytorch.train_generated(start, batches()), "PyTorch"
        except UnsupportedError:
            runtime = "onnxruntime, since no PyTorch code can be generated for it"
    if trained is None:
        trainer = Trainer(start)
        try:
            trainer.train(
                rehearsal.arrays,
                steps=rehearsal.steps,
                batch_size=rehearsal.batch_size,
                shuffle=False,
                on_step=lambda step: losses.append(step.loss),
            )
            trained = trainer.checkpoint
        except DivergedError:
            losses.append(math.nan)
    size = min(rehearsal.batch_size, rehearsal.rows)
    ledger.checked.append(f"{side.label} took {len(losses)} steps of {size} rows in {runtime}")
    if (broken := next((step for step, loss in enumerate(losses) if not math.isfinite(loss)), None)) is not None:
        ledger.add(Difference("value", "loss", "finite values", "nan", None, f"{side.label}, in step {broken + 1}"))
        ledger.diagnose("loss", f"{side.label} diverges on this data", "Check the data for NaN, or lower --lr.")
        return losses[:broken], None
    return losses, trained


def _without_masks(layer: Exported) -> Exported:
    import onnx  # Slow to import.

    model = onnx.ModelProto.FromString(layer.graph)
    for node in (node for node in model.graph.node if node.op_type == "Dropout"):
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output[:1], node.name))
    return replace(layer, graph=model.SerializeToString(), drops=False)


def _prepared(checkpoint: Checkpoint, batch_size: int) -> Checkpoint:
    """The run without what is random, what is only printed, and what the batches have been through already."""

    def calm(node: Node) -> Node:
        if isinstance(node.layer, Exported) and node.layer.drops:
            return replace(node, layer=_without_masks(node.layer))
        if isinstance(node.layer, Dropout) and node.layer.rate:
            return replace(node, layer=Activation("identity"))
        return replace(node, layer=replace(node.layer, dropout=0.0)) if getattr(node.layer, "dropout", 0) else node

    start = in_float32(checkpoint if checkpoint.optimizer else overrides.with_default_optimizer(checkpoint))
    assert start.network and start.objective
    return dataclasses.replace(
        start,
        network=replace(start.network, nodes=tuple(map(calm, start.network.nodes))),
        objective=replace(start.objective, penalties=()),
        normalizer={},
        run=Run(0, batch_size),
        recipe=Recipe(),
        progress=Progress(),
        kept={},
    )


def _for_b(a: Side, b: Side, ways: Mapping[str, str], rehearsal: Rehearsal) -> Rehearsal:
    arrays = fed_to(a, b, rehearsal.arrays, ways)
    shapes = b.network.shapes({name: array.shape[1:] for name, array in arrays.items()})
    for left, right in paired(a.network.outputs, b.network.outputs):
        if (labels := rehearsal.arrays.get(left.name)) is not None:
            shape = (len(labels), *(size or 0 for size in shapes[right.node]))
            choices = arrangements(labels, shape, even_if_equal=True)
            arrays[right.name] = next((moved for moved, way in choices if way == ways.get(left.name)), labels)
    ends = {each.name for each in a.network.inputs} | {each.name for each in a.network.outputs}
    others = {name: array for name, array in rehearsal.arrays.items() if name not in ends}
    return dataclasses.replace(
        rehearsal, arrays={name: np.ascontiguousarray(each) for name, each in (others | arrays).items()}
    )


def _compare_weights(a: Side, b: Side, ledger: Ledger) -> None:
    noisy = _biases_before_norms(a.network) | {name for name in a.checkpoint.trainable if name.endswith(_KEY_BIASES)}
    matches = [each for each in match_tensors(a, b, pair_units(a, b), Ledger()) if each.role != COUNTER]
    for match in matches:
        if match.a.stored not in noisy and match.a.tensor.shape == match.b.tensor.shape:
            judge_match("trained weights", match, f"{match.a.name} after training", ledger)
    if noisy:
        detail = "a bias before a batch norm, or of attention's keys, has no true gradient and moves by noise alone"
        ledger.skipped.append(f"{', '.join(sorted(noisy))} after training: {detail}")


def _biases_before_norms(network: Network) -> set[str]:
    """With the running means that follow them."""
    nodes, names = {node.name: node for node in network.nodes}, set()
    for node in network.nodes:
        before = nodes.get(node.inputs[0])
        if (
            isinstance(node.layer, BatchNorm)
            and not node.layer.frozen_statistics
            and before
            and "bias" in before.tensors
        ):
            names |= {before.tensors["bias"], node.tensors["running_mean"]}
    return names
