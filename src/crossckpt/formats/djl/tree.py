"""A network as a tree of blocks: DJL's Sequential and Parallel where they suffice, and else a generated Graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from crossckpt.core.layers import Activation, BatchNorm, Concat, Elementwise, Flatten, Layer, PRelu
from crossckpt.core.network import Network, Node
from crossckpt.formats.djl.definite_shapes import definite_shapes
from crossckpt.formats.djl.graph_blocks import blocks_of
from crossckpt.formats.djl.java_blocks import (
    Inexpressible,
    JavaBlock,
    bare_block,
    java_block,
    merge_code,
    own_metadata,
    sequential_block,
    stock_block,
)
from crossckpt.formats.djl.records import BARE, CUSTOM, SEQUENTIAL, BlockRecord, Sizes


@dataclass(frozen=True)
class Tree:
    """A Sequential has no node. A Parallel has its merge as the node, and as the block's code.

    row_shapes: one for each input.
    wiring: for a Graph, the values that each child reads, and last those that it gives.
    """

    block: JavaBlock
    row_shapes: tuple[Sizes, ...]
    node: Node | None = None
    children: tuple["Tree", ...] = ()
    wiring: tuple[tuple[int, ...], ...] = ()

    def walk(self) -> Iterator["Tree"]:
        """In the order of the file's records."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class _Step:
    """A layer in a chain. A merge has a chain for each branch."""

    node: Node
    row_shape: Sizes
    branches: list[list["_Step"]] = field(default_factory=list)


def block_tree(network: Network, records: Sequence[BlockRecord] | None = None) -> Tree:
    """With `records`, a tree that leaves just those, and so loads their file. A refusal names every obstacle."""
    shapes = definite_shapes(network, records[0].row_shapes if records else ())
    blocks, chain = blocks_of(network, shapes), _chain(network, shapes)
    tree = _sequential(list(map(_plain, chain)), chain[0].row_shape) if chain else _graph(network, shapes, blocks)
    if records is None or [each.block.kind for each in tree.walk()] == [each.kind for each in records]:
        return tree
    for merges_relu in (False, True) if chain else ():
        if imitation := _Imitation(records, merges_relu).root(chain):
            return imitation
    raise Inexpressible("the file has blocks that the network does not account for")


def _chain(network: Network, shapes: dict[str, Sizes]) -> list[_Step]:
    """Empty unless the network has one input and one output, no shared tensor, and branches that nest."""
    tensors = [name for node in network.nodes for name in node.tensors.values()]
    merges = all(isinstance(node.layer, Concat | Elementwise) for node in network.nodes if len(node.inputs) > 1)
    if merges and len(network.inputs) == len(network.outputs) == 1 and len(set(tensors)) == len(tensors):
        with suppress(Inexpressible):
            return _Chains(network, shapes).between(network.inputs[0].name, network.outputs[0].node)
    return []


def _graph(network: Network, shapes: Mapping[str, Sizes], blocks: Mapping[str, JavaBlock]) -> Tree:
    numbers = {name: number for number, name in enumerate(shapes)}
    inputs = tuple(shapes[each.name] for each in network.inputs)
    children = (_leaf(blocks[node.name], tuple(shapes[name] for name in node.inputs), node) for node in network.nodes)
    reads = [*(node.inputs for node in network.nodes), [each.node for each in network.outputs]]
    wiring = tuple(tuple(numbers[name] for name in names) for names in reads)
    return Tree(JavaBlock(CUSTOM, "new Graph()", own_metadata(inputs)), inputs, None, tuple(children), wiring)


def _leaf(block: JavaBlock, shapes: tuple[Sizes, ...], node: Node) -> Tree:
    if not block.parts:
        return Tree(block, shapes, node)
    children = [Tree(part, (shape,), node if part.parameters else None) for part, shape in block.parts]
    return Tree(block, shapes, None, tuple(children))


class _Chains:
    def __init__(self, network: Network, shapes: dict[str, Sizes]) -> None:
        self._nodes, self._shapes = {node.name: node for node in network.nodes}, shapes
        self._placed: set[str] = set()
        # For each layer, the nearest one that every path to it passes through.
        self._fork: dict[str, str] = {}
        order = {name: number for number, name in enumerate(shapes)}
        for node in network.nodes:
            ends = set(node.inputs)
            while len(ends) > 1:
                latest = max(ends, key=order.__getitem__)
                ends = ends - {latest} | {self._fork[latest]}
            self._fork[node.name] = ends.pop()

    def between(self, start: str, end: str) -> list[_Step]:
        steps = []
        while end != start:
            if end in self._placed:
                raise Inexpressible
            self._placed.add(end)
            node, end = self._nodes[end], self._fork[end]
            branches = [self.between(end, each) for each in node.inputs] if len(node.inputs) > 1 else []
            steps.append(_Step(node, self._shapes[end], branches))
        return steps[::-1]


def _sequential(children: Sequence[Tree], shape: Sizes) -> Tree:
    return Tree(sequential_block(shape), (shape,), None, tuple(children))


def _identity(shape: Sizes) -> Tree:
    return Tree(java_block(Activation("identity"), shape), (shape,))


def _parallel(step: _Step, children: Sequence[Tree], *, then_relu: bool = False) -> Tree:
    block = bare_block(merge_code(step.node.layer, len(children), then_relu=then_relu), step.row_shape)
    return Tree(block, (step.row_shape,), step.node, tuple(children))


def _plain(step: _Step) -> Tree:
    shape = step.row_shape
    if not step.branches:
        return _leaf(java_block(step.node.layer, shape), (shape,), step.node)
    branches = [list(map(_plain, branch)) or [_identity(shape)] for branch in step.branches]
    return _parallel(step, [_sequential(each, shape) if len(each) > 1 else each[0] for each in branches])


def _may_be_stock(layer: Layer) -> bool:
    """A new file may give it a Formula, where a file from DJL has DJL's own block."""
    return layer == PRelu() or isinstance(layer, BatchNorm)


def _does_nothing(step: _Step) -> bool:
    layer = step.node.layer
    return layer == Activation("identity") or (isinstance(layer, Flatten) and len(step.row_shape) == 1)


class _Imitation:
    """Nests and pads a chain to match a file. Extra Sequentials and identities change no output."""

    def __init__(self, records: Sequence[BlockRecord], merges_relu: bool) -> None:
        self._kinds = [record.kind for record in reversed(records)]
        self._merges_relu = merges_relu

    def root(self, chain: list[_Step]) -> Tree | None:
        shape = chain[0].row_shape
        try:
            # Before DJL 0.19 a SequentialBlock leaves a bare record.
            if not (self._take(SEQUENTIAL) or (not chain[0].branches and self._take(BARE))):
                tree = self._branch(chain, shape)
            else:
                children = self._children(chain, shape)
                while self._take(BARE):
                    children.append(_identity(shape))
                tree = _sequential(children, shape)
        except Inexpressible:
            return None
        return None if self._kinds else tree

    def _take(self, kind: str) -> bool:
        return self._kinds[-1:] == [kind] and bool(self._kinds.pop())

    def _require(self, tree: Tree) -> Tree:
        if not self._take(tree.block.kind):
            raise Inexpressible
        return tree

    def _branch(self, chain: list[_Step], shape: Sizes) -> Tree:
        if self._take(SEQUENTIAL):
            return _sequential(self._children(chain, shape), shape)
        if len(chain) > 1 + self._starts_with_merged_relu(chain) and self._take(BARE):
            return _sequential(self._children(chain, shape), shape)
        if len(children := self._children(chain, shape)) != 1:
            raise Inexpressible
        return children[0]

    def _starts_with_merged_relu(self, chain: list[_Step]) -> bool:
        return (
            self._merges_relu
            and len(chain) > 1
            and bool(chain[0].branches)
            and chain[1].node.layer == Activation("relu")
        )

    def _children(self, chain: list[_Step], shape: Sizes) -> list[Tree]:
        children = [] if chain else [self._require(_identity(shape))]
        while chain:
            step, taken = chain[0], 1 + self._starts_with_merged_relu(chain)
            if not _does_nothing(step) and self._take(SEQUENTIAL):
                children.append(_sequential(self._children(chain[:taken], step.row_shape), step.row_shape))
            elif step.node.tensors and self._take(BARE):
                children.append(_identity(step.row_shape))
                continue
            elif _does_nothing(step) and self._kinds[-1:] != [BARE]:
                pass
            elif _may_be_stock(step.node.layer) and self._kinds[-1:] != [CUSTOM]:
                block = stock_block(step.node.layer, step.row_shape)
                children.append(self._require(Tree(block, (step.row_shape,), step.node)))
            elif step.branches:
                self._require(_identity(shape))
                branches = [self._branch(branch, step.row_shape) for branch in step.branches]
                children.append(_parallel(step, branches, then_relu=taken > 1))
            else:
                children.append(self._require(_plain(step)))
            chain = chain[taken:]
        return children
