"""Makes a part of an exported graph run in training as it does in inference."""

from collections import Counter
from collections.abc import Collection, Iterable

import onnx
from msgspec.structs import replace
from onnx import helper

from crossckpt.core.layers.exported import Exported
from crossckpt.graph.exported import stored

_STATISTICS = ("running_mean", "running_var")


class GraphParts:
    """A copy of a layer's training graph. Tensors go by their roles."""

    def __init__(self, layer: Exported, name: str) -> None:
        self._layer, self._graph = layer, stored.parse(layer.graph, name)
        self._roles = stored.roles(layer.tensors)
        self._makers = {value: node for node in self._graph.node for value in node.output}

    def tensors_through(self, roles: Collection[str]) -> set[str]:
        """These, all that lead to the first use of each, and the statistics that are gathered on the way."""
        nodes, moving = self._through(roles), self.moving
        values = {value for node in nodes for value in (*stored.reads(node), *node.output)}
        return {*roles} | {
            role
            for key, role in self._roles.items()
            if key in values or (role in moving and not values.isdisjoint(self._batch_means(key)))
        }

    def stop_dropout(self, through: Collection[str] | None) -> bool:
        """On the way to these tensors, or with None everywhere. Says whether there was any."""
        nodes = self._graph.node if through is None else self._through(through)
        dropouts = [node for node in nodes if node.op_type == "Dropout"]
        for node in dropouts:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:1]))
        return bool(dropouts)

    @property
    def moving(self) -> set[str]:
        """The buffers to which a step gives new values."""
        outputs = {each.name for each in self._graph.output}
        return {role for key, role in self._roles.items() if _new(key) in outputs}

    def keep_statistics(self, roles: Collection[str]) -> None:
        """Each batch norm with both its statistics among these normalizes by them, and leaves them as they are."""
        moving, kept = self.moving, set()
        keys = {key for key, role in self._roles.items() if role in roles and role in moving}
        for node in self._graph.node:
            if node.op_type == "BatchNormalization" and keys.issuperset(node.input[3:]):
                kept.update(node.input[3:])
                settings = [each for each in node.attribute if each.name != "training_mode"]
                changed = helper.make_node(node.op_type, node.input, node.output[:1])
                changed.attribute.extend(settings)
                node.CopyFrom(changed)
        means = {key: self._batch_means(key) for key, role in self._roles.items() if role in moving and key not in kept}
        # The exporter computes once what two batch norms on one input both need.
        users = Counter(value for own in means.values() for value in own)
        usable = {key for key in keys - kept if means[key] and all(users[value] == 1 for value in means[key])}
        usable_roles = {self._roles[key] for key in usable}
        for key in sorted(usable):
            stem, dot, last = self._roles[key].rpartition(".")
            if last in _STATISTICS and all(stem + dot + each in usable_roles for each in _STATISTICS):
                kept.add(key)
                for value in means[key]:
                    self._makers[value].CopyFrom(helper.make_node("Identity", [key], [value]))
        for index in reversed(range(len(self._graph.output))):
            if self._graph.output[index].name in map(_new, kept):
                del self._graph.output[index]

    def finished(self, resting: Collection[str]) -> Exported:
        """The changed layer, in which the counters among `resting` no longer count."""
        model = onnx.load_from_string(self._layer.graph)
        model.graph.CopyFrom(self._graph)
        stored.prune(model.graph)
        return replace(
            self._layer,
            graph=model.SerializeToString(),
            counters=tuple(role for role in self._layer.counters if role not in resting),
            drops=any(node.op_type == "Dropout" for node in stored.all_nodes(model.graph)),
        )

    def _through(self, roles: Collection[str]) -> list[onnx.NodeProto]:
        """A tensor is used where it meets the data. Only its first use counts: an embedding may be the head too."""
        from_data = {f"x{index}" for index in range(len(self._layer.inputs))}
        made_of, waiting, uses = {key: {role} for key, role in self._roles.items()}, set(roles), []
        for node in self._graph.node:
            values = stored.reads(node) if node.op_type != "Shape" else set()
            tensors = {role for value in values for role in made_of.get(value, ())}
            if from_data.isdisjoint(values):
                made_of |= dict.fromkeys(node.output, tensors)
                continue
            from_data.update(node.output)
            if any(not self._layer.tensors[role].is_buffer for role in tensors & waiting):
                uses.append(node.output[0])
                waiting -= tensors
        return self._leading_to(uses)

    def _leading_to(self, values: Iterable[str], ends: Collection[str] = ()) -> list[onnx.NodeProto]:
        """The nodes whose values these need, up to the operators in `ends`. A mere shape is no value."""
        found, waiting = {}, list(values)
        while waiting:
            node = self._makers.get(waiting.pop())
            if node is not None and node.output[0] not in found and node.op_type != "Shape":
                found[node.output[0]] = node
                waiting += () if node.op_type in ends else stored.reads(node)
        return list(found.values())

    def _batch_means(self, key: str) -> list[str]:
        """The means over the batch and all positions that move a buffer, one for each call of its layer."""
        nodes = self._leading_to([_new(key)], ends=["ReduceMean"])
        means = [node for node in nodes if node.op_type == "ReduceMean"]
        axes = (list(stored.attributes(node).get("axes", ())) for node in means)
        is_by_channel = all(each == [0, *range(2, len(each) + 1)] for each in axes)
        keeps_axes = any(stored.attributes(node).get("keepdims", 1) for node in means)
        return [node.output[0] for node in means] if is_by_channel and not keeps_axes else []


def _new(key: str) -> str:
    return key.replace("t", "new")
