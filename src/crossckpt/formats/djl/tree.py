"""A network as a tree of Sequential and Parallel blocks, which is all the wiring that DJL has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from crossckpt.core.layers import Activation, Flatten
from crossckpt.core.network import Network, Node
from crossckpt.formats.djl.definite_shapes import definite_shapes
from crossckpt.formats.djl.java_blocks import (
    Inexpressible,
    JavaBlock,
    bare_block,
    java_block,
    merge_code,
    sequential_metadata,
)
from crossckpt.formats.djl.records import BARE, SEQUENTIAL, BlockRecord, Sizes


@dataclass(frozen=True)
class Tree:
    """A Sequential has no node. A Parallel has its merge as the node, and as the block's code."""

    block: JavaBlock
    row_shape: Sizes
    node: Node | None = None
    children: tuple["Tree", ...] = ()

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
    if len(network.inputs) != 1 or len(network.outputs) != 1:
        raise Inexpressible("the network: DJL's blocks are written here for one input and one output")
    shapes = definite_shapes(network, records[0].row_shape if records else None)
    if problems := list(_problems(network, shapes)):
        raise Inexpressible("\n  ".join(problems))
    chain = _Chains(network, shapes).between(network.inputs[0].name, network.outputs[0].node)
    if records is None:
        return _sequential(list(map(_plain, chain)), chain[0].row_shape)
    for merges_relu in (False, True):
        if tree := _Imitation(records, merges_relu).root(chain):
            return tree
    raise Inexpressible("the file has blocks that the network does not account for")


def _problems(network: Network, shapes: dict[str, Sizes]) -> Iterator[str]:
    owners: dict[str, str] = {}
    for node in network.nodes:
        place = f"layer {node.name!r} ({type(node.layer).__name__})"
        if shared := {owners[name] for name in node.tensors.values() if name in owners}:
            yield f"{place}: it shares tensors with {shared.pop()!r}"
        owners |= dict.fromkeys(node.tensors.values(), node.name)
        try:
            java_block(node.layer, shapes[node.inputs[0]])
        except Inexpressible as error:
            yield f"{place}: {error}"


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
                raise Inexpressible(f"layer {end!r}: it feeds branches that do not nest, as ParallelBlocks have to")
            self._placed.add(end)
            node, end = self._nodes[end], self._fork[end]
            branches = [self.between(end, each) for each in node.inputs] if len(node.inputs) > 1 else []
            steps.append(_Step(node, self._shapes[end], branches))
        return steps[::-1]


def _sequential(children: Sequence[Tree], shape: Sizes) -> Tree:
    return Tree(
        JavaBlock(SEQUENTIAL, "new SequentialBlock()", sequential_metadata(shape)), shape, None, tuple(children)
    )


def _identity(shape: Sizes) -> Tree:
    return Tree(java_block(Activation("identity"), shape), shape)


def _parallel(step: _Step, children: Sequence[Tree], *, then_relu: bool = False) -> Tree:
    block = bare_block(merge_code(step.node.layer, len(children), then_relu=then_relu), step.row_shape)
    return Tree(block, step.row_shape, step.node, tuple(children))


def _plain(step: _Step) -> Tree:
    shape = step.row_shape
    if not step.branches:
        return Tree(java_block(step.node.layer, shape), shape, step.node)
    branches = [list(map(_plain, branch)) or [_identity(shape)] for branch in step.branches]
    return _parallel(step, [_sequential(each, shape) if len(each) > 1 else each[0] for each in branches])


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
            elif step.branches:
                self._require(_identity(shape))
                branches = [self._branch(branch, step.row_shape) for branch in step.branches]
                children.append(_parallel(step, branches, then_relu=taken > 1))
            else:
                children.append(self._require(_plain(step)))
            chain = chain[taken:]
        return children
