"""DIAL's search for inputs near the real ones on which the model does worst."""

import numpy as np

from crossckpt.core.errors import UsageError
from crossckpt.core.network import Network
from crossckpt.core.recipe import Dial
from crossckpt.core.tensor import Array
from crossckpt.engine import Batch, Engine
from crossckpt.graph import keys
from crossckpt.graph.regularizers.places import logits_layer
from crossckpt.train import draws
from crossckpt.train.labels import Labels


def adversarial_inputs(
    record: Dial, engine: Engine, network: Network, labels: Labels, batch: Batch, draw: tuple[int, int]
) -> dict[str, Array]:
    """It climbs KL(p(x) || p(x')) + CE(x'), which is the cross entropy of x' against p(x) + y, plus a constant."""
    layer = logits_layer(network, labels.loss)
    logits, dense = engine.read(batch, (layer,))[keys.layer(layer)], labels.dense(batch)
    odds = np.exp(logits - logits.max(labels.axis, keepdims=True))
    targets = odds / odds.sum(labels.axis, keepdims=True) * dense.any(labels.axis, keepdims=True) + dense
    real = {each.name: batch[each.name].astype(np.float32) for each in network.inputs if each.dtype == "float32"}
    low, high = -np.inf if record.low is None else record.low, np.inf if record.high is None else record.high
    found = {}
    for name, x in real.items():
        if x.min() < low - record.radius or x.max() > high + record.radius:
            raise UsageError(
                f"Regularizer {record.title!r}: expected input {name!r} within [{low}, {high}] after any normalizer, "
                f"found {x.min():.3g} to {x.max():.3g}. Set its `low` and `high`, or set them to null."
            )
        found[name] = x + np.float32(record.noise) * draws.normal(x.shape, draw[0], f"{record.title}/{name}", draw[1])
    for _ in range(record.steps):
        for name, slope in engine.input_gradients(
            {**batch, **found, keys.TARGETS: targets}, labels.loss.output
        ).items():
            moved = found[name] + np.float32(record.step_size) * np.sign(slope)
            found[name] = moved.clip(real[name] - record.radius, real[name] + record.radius).clip(low, high)
    return found
