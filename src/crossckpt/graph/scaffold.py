"""A network's forward pass for one batch shape, on which losses and regularizers are built."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from crossckpt.core import layers
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.masking import with_sequence_mask
from crossckpt.core.network import Network, Node
from crossckpt.core.objective import Loss
from crossckpt.core.shapes import known
from crossckpt.graph import keys
from crossckpt.graph.builder import GraphBuilder
from crossckpt.graph.layers import lower_nodes
from crossckpt.graph.layers.site import TrainingPass
from crossckpt.graph.losses import LossSite, Terms, lower_loss

Shapes = Mapping[str, tuple[int, ...]]
# "steady" has gradients like "training", and the running statistics like "inference".
Mode = Literal["training", "steady", "inference"]


def ancestors(network: Network, names: Iterable[str]) -> tuple[Node, ...]:
    """The named layers and those on which they depend, in running order."""
    needed = set(names)
    for node in reversed(network.nodes):
        if node.name in needed:
            needed.update(node.inputs)
    return tuple(node for node in network.nodes if node.name in needed)


class Scaffold:
    """`shapes` has the full shape of all that may be fed. `values` has the losses' layers and `further` ones."""

    def __init__(self, checkpoint: Checkpoint, shapes: Shapes, mode: Mode, further: Iterable[str] = ()) -> None:
        assert checkpoint.network and checkpoint.objective
        self.graph = GraphBuilder()
        self._is_dl4j = checkpoint.origin.format == "dl4j"
        self.network, self.objective = _as_fed(checkpoint.network, shapes, mode, self._is_dl4j), checkpoint.objective
        self.rows = shapes[self.network.inputs[0].name][0]
        self.training = TrainingPass(self.rows, carries=[] if self.objective.segment_length else None)
        self.feeds: dict[str, tuple[str, Literal["float32", "int64"]]] = {}
        self.tensors: dict[str, str] = {}
        self._stored, self._fed_shapes, self._shapes = checkpoint.tensors, shapes, self.network.shapes()
        # The losses' layers come first, so that reading a further layer does not renumber their dropout masks.
        self._main = self.network.leading_to(loss.output for loss in self.objective.losses)
        nodes = {node.name: node for node in (*self._main, *ancestors(self.network, further))}
        self._inputs = {each.name: self.fed(each.name, each.dtype) for each in self.network.inputs}
        self.values = self._lower(nodes.values(), self._inputs, None if mode == "inference" else self.training)

    def is_fed(self, key: str) -> bool:
        return key in self._fed_shapes

    def fed(self, key: str, dtype: Literal["float32", "int64"] = "float32") -> str:
        if key not in self.feeds:
            self.feeds[key] = self.graph.input(self.graph.name(f"fed:{key}"), self._fed_shapes[key], dtype), dtype
        return self.feeds[key][0]

    def tensor(self, name: str) -> str:
        if name not in self.tensors:
            stored, value = self._stored[name], self.graph.name(f"tensor:{name}")
            self.tensors[name] = self.graph.input(value, stored.shape, "float32" if stored.is_float else stored.dtype)
        return self.tensors[name]

    def shape_of(self, layer: str | None) -> tuple[int, ...]:
        sizes = known(self._shapes[layer or ""])
        assert sizes is not None
        return (self.rows, *sizes)

    def loss(self, loss: Loss, values: Mapping[str, str]) -> Terms:
        self.graph.scope = "loss"
        node, mask = self.network.node_of(loss.output), keys.mask(loss.output)
        shape = self.shape_of(node.name)
        if self._is_dl4j and self.is_fed(mask) and loss.divide_by == "elements":
            # DL4J counts masked rows in its mean.
            loss = replace(loss, divide_by="rows", scale=loss.scale / shape[loss.class_axis])
        indexed = len(self._fed_shapes[loss.output]) < len(shape)
        site = LossSite(
            self.graph,
            values[node.name],
            self.fed(loss.output, "int64" if indexed else "float32"),
            shape,
            node.layer,
            values[node.inputs[0]],
            indexed,
            self.fed(mask) if self.is_fed(mask) else None,
        )
        return lower_loss(loss, site)

    def second_pass(self, inputs: Mapping[str, str]) -> dict[str, str]:
        """The losses' layers on other inputs. It draws masks of its own, and leaves the running statistics alone."""
        return self._lower(self._main, inputs, TrainingPass(self.rows, masks=self.training.masks))

    def reference(self, names: Iterable[str], rename: Callable[[str], str]) -> dict[str, str]:
        """These layers in inference mode, with other tensors."""
        return self._lower(ancestors(self.network, names), self._inputs, None, rename)

    def _lower(
        self,
        nodes: Iterable[Node],
        inputs: Mapping[str, str],
        training: TrainingPass | None,
        rename: Callable[[str], str] = str,
    ) -> dict[str, str]:
        nodes, operands = list(nodes), self.network.graph_operands()
        names = (name for node in nodes for name in node.tensors.values())
        tensors = {name: self.tensor(rename(name)) for name in names if self._stored[name].is_float or name in operands}
        return lower_nodes(self.graph, nodes, self._shapes, inputs, tensors, training)


def _as_fed(network: Network, shapes: Shapes, mode: Mode, is_dl4j: bool) -> Network:
    for each in network.inputs:
        if keys.mask(each.name) in shapes:
            network = with_sequence_mask(network, each.name, keys.mask(each.name), as_dl4j=is_dl4j)
    inputs = tuple(replace(each, shape=shapes[each.name][1:]) for each in network.inputs)
    nodes = tuple(
        replace(node, layer=replace(node.layer, frozen_statistics=True))
        if mode == "steady" and isinstance(node.layer, layers.BatchNorm)
        else node
        for node in network.nodes
    )
    return replace(network, inputs=inputs, nodes=nodes)
