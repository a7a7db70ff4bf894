"""From a draft to a network. Every problem is collected, so that one run shows them all."""

import graphlib
from dataclasses import dataclass, field

from msgspec.structs import replace

from crossckpt.containers.network_yaml.kinds import KINDS
from crossckpt.containers.network_yaml.settings import build_layer
from crossckpt.core import layers
from crossckpt.core.errors import MismatchError
from crossckpt.core.findings import Finding
from crossckpt.core.layers.exported import Exported, FurtherOutput
from crossckpt.core.network import Network, Node, Output
from crossckpt.core.shapes import Shape
from crossckpt.editing.blocks import Block, DraftNode, Wording
from crossckpt.editing.draft import Draft
from crossckpt.editing.initializers import Initializer
from crossckpt.editing.widths import WIDTH_FIELDS, fitted_to, keeps_width


@dataclass
class Structure:
    """fresh: the nodes whose tensors start anew. blocks: the block of each node."""

    network: Network
    fresh: dict[str, Initializer]
    blocks: dict[str, Block]
    findings: list[Finding] = field(default_factory=list)


def build_structure(draft: Draft) -> Structure:
    return _Assembly(draft).finish()


class _Assembly:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._problems: list[str] = []
        self._nodes: dict[str, Node] = {}
        self._blocks: dict[str, Block] = {}
        self._fresh: dict[str, Initializer] = {}
        self._shapes: dict[str, Shape] = {name: each.shape for name, each in draft.inputs.items()}
        # The values whose width was set, or follows one that was, with how to initialize what they feed.
        self._widened: dict[str, Initializer] = {}

    def finish(self) -> Structure:
        draft = self._draft
        needed = draft.with_ancestors(draft.outputs.values())
        for block in self._in_running_order(needed):
            self._add(block)
        outputs = [Output(name, node) for name, end in draft.outputs.items() for node in self._ends(end)[:1]]
        self._check_ends(needed)
        self._check_tensors()
        if self._problems:
            lines = "".join(f"\n  {problem}" for problem in self._problems)
            raise MismatchError(f"the edited network does not fit together:{lines}")
        inputs = tuple(each for name, each in draft.inputs.items() if name in needed)
        unused = [name for name in [*draft.inputs, *draft.blocks] if name not in needed]
        findings = [Finding("dropped", ", ".join(unused), "no output depends on this any more")] if unused else []
        return Structure(
            Network(inputs, tuple(self._nodes.values()), tuple(outputs)), self._fresh, self._blocks, findings
        )

    def _in_running_order(self, needed: set[str]) -> list[Block]:
        """The draft's own order, but for a block that must wait for a later one."""
        draft, done = self._draft, dict[str, None]()
        reads = {name: block.inputs for name, block in draft.blocks.items()} | draft.gaps
        try:
            graphlib.TopologicalSorter(reads).prepare()
        except graphlib.CycleError as error:
            raise MismatchError(f"the edited network has a loop: {' -> '.join(error.args[1])}.") from None
        waiting = [name for name in reversed(draft.blocks) if name in needed]
        while waiting:
            missing = [name for name in reads.get(waiting[-1], []) if name not in done]
            if missing:
                waiting += reversed(missing)
            else:
                done[waiting.pop()] = None
        return [draft.blocks[name] for name in done if name in draft.blocks]

    def _ends(self, name: str) -> list[str]:
        """A removed block that nothing has replaced passes on what it read."""
        if name in self._draft.gaps:
            return [end for each in self._draft.gaps[name] for end in self._ends(each)]
        return [self._draft.blocks[name].nodes[-1].name if name in self._draft.blocks else name]

    def _add(self, block: Block) -> None:
        own = {node.name for node in block.nodes}
        widest = next((node for node in reversed(block.nodes) if node.kind in WIDTH_FIELDS), None)
        for node in block.nodes:
            inputs = tuple(end for name in node.inputs for end in ([name] if name in own else self._ends(name)))
            self._blocks[node.name] = block
            if not inputs:
                self._problems.append(f"layer {block.name!r} has no input left. Remove it, or keep the connections.")
            if unknown := [name for name in inputs if name not in self._shapes and name not in self._blocks]:
                self._problems.append(f"layer {block.name!r} reads {unknown[0]!r}, which is no layer or input.")
            elif inputs and all(name in self._shapes for name in inputs):
                self._add_node(block, node, inputs, block.width if node is widest else None)

    def _add_node(self, block: Block, draft: DraftNode, inputs: tuple[str, ...], width: int | None) -> None:
        shapes = tuple(self._shapes[name] for name in inputs)
        passed_on = next((self._widened[name] for name in inputs if name in self._widened), None)
        init, layer = block.init or passed_on, None
        try:
            if isinstance(draft.layer, Wording):
                layer = build_layer(KINDS[draft.layer.word], draft.layer.settings, shapes[0])
            else:
                layer = fitted_to(draft.layer, shapes[0]) if init else draft.layer
            if width:
                layer = replace(layer, **{WIDTH_FIELDS[type(layer)]: width})
            self._shapes[draft.name] = self._shape_of(layer, inputs, shapes)
        except ValueError as error:
            self._note(block, layer, f"{error}".replace("$.", ""), inputs)
            self._carry_on(draft, layer, shapes)
            return
        tensors = {role: draft.tensors.get(role, f"{draft.name}.{role}") for role in layer.tensor_specs()}
        self._nodes[draft.name] = Node(draft.name, layer, inputs, tensors)
        if tensors and init:
            self._fresh[draft.name] = init
        if width:
            self._widened[draft.name] = block.next_init or Initializer()
        elif passed_on and keeps_width(layer):
            self._widened[draft.name] = passed_on

    def _shape_of(self, layer: layers.Layer, inputs: tuple[str, ...], shapes: tuple[Shape, ...]) -> Shape:
        source = self._nodes.get(inputs[0])
        if isinstance(layer, FurtherOutput) and source and isinstance(source.layer, Exported):
            return source.layer.output_shapes(tuple(self._shapes[name] for name in source.inputs))[layer.index]
        return layer.output_shape(shapes)

    def _note(self, block: Block, layer: layers.Layer | None, reason: str, inputs: tuple[str, ...]) -> None:
        if layer is None:
            self._problems.append(f"layer {block.name!r} is not valid: {reason}.")
            return
        advice = "Put a reshape or flatten before it, or reinitialize it."
        if len(inputs) > 1:
            branches = dict.fromkeys(setter for name in inputs for setter in self._width_setters(name))
            advice = f"Give {' and '.join(branches)} one width."
        self._problems.append(f"layer {block.name!r} {reason}. {advice}")

    def _width_setters(self, name: str) -> list[str]:
        """The nearest layers that `set_width` takes, or inputs, from which this value has its width."""
        found, seen, waiting = [], set(), [name]
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            if (node := self._nodes.get(name)) and keeps_width(node.layer):
                waiting += reversed(node.inputs)
            else:
                found.append(self._blocks[name].name if name in self._blocks else name)
        return found

    def _carry_on(self, draft: DraftNode, layer: layers.Layer | None, shapes: tuple[Shape, ...]) -> None:
        """Gives a faulty layer the output that it would have once mended, so that later faults are found too."""
        try:
            if layer is not None:
                fitted = fitted_to(layer, shapes[0])
                self._shapes[draft.name] = fitted.output_shape(shapes[:1] * len(shapes))
                if keeps_width(fitted):
                    self._widened[draft.name] = Initializer()
        except ValueError:
            return

    def _check_ends(self, needed: set[str]) -> None:
        draft = self._draft
        if not draft.outputs:
            self._problems.append("the network has no output left. Set the outputs.")
        for name, end in draft.outputs.items():
            if len(ends := self._ends(end)) != 1 or ends[0] not in self._blocks:
                self._problems.append(f"output {name!r} has no layer. Add one, or set the outputs.")
        for name, block in draft.blocks.items():
            if block.is_new and name not in needed and draft.outputs:
                self._problems.append(f"no output depends on the added layer {name!r}. Set the outputs.")

    def _check_tensors(self) -> None:
        users: dict[str, tuple[Node, layers.TensorSpec]] = {}
        for node in self._nodes.values():
            for role, spec in node.layer.tensor_specs().items():
                other, its_spec = users.setdefault(node.tensors[role], (node, spec))
                is_accident = other is not node and any(self._blocks[each.name].is_new for each in (node, other))
                if its_spec != spec or is_accident or (node.name in self._fresh) != (other.name in self._fresh):
                    self._problems.append(
                        f"layers {other.name!r} and {node.name!r} share {node.tensors[role]!r}. Change both or neither."
                    )
