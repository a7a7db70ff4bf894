"""The children of a generated `Graph` block, which wires what Sequential and Parallel blocks cannot."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from crossckpt.core.layers import Embedding
from crossckpt.core.network import Network, Node
from crossckpt.formats.djl.java_blocks import (
    Inexpressible,
    JavaBlock,
    formula_block,
    java_block,
    parameter_code,
)
from crossckpt.formats.djl.records import Sizes


def blocks_of(network: Network, shapes: Mapping[str, Sizes]) -> dict[str, JavaBlock]:
    """A block for each layer. A refusal names every layer that has none."""
    users: dict[str, list[Node]] = defaultdict(list)
    for node in network.nodes:
        for name in node.tensors.values():
            users[name].append(node)
    numbers = {name: number for number, name in enumerate((name for name in users if len(users[name]) > 1), 1)}
    blocks, problems = {}, []
    for node in network.nodes:
        try:
            blocks[node.name] = _block(node, shapes, users, numbers)
        except Inexpressible as error:
            problems.append(f"layer {node.name!r} ({type(node.layer).__name__}): {error}")
    if problems:
        raise Inexpressible("\n  ".join(problems))
    return blocks


def _block(
    node: Node, all_shapes: Mapping[str, Sizes], users: Mapping[str, list[Node]], numbers: Mapping[str, int]
) -> JavaBlock:
    """`numbers` has the tensors that several layers use. A layer that is used twice is one block."""

    def alone(user: Node) -> JavaBlock:
        return java_block(user.layer, *(all_shapes[name] for name in user.inputs))

    tied = {role: name for role, name in node.tensors.items() if name in numbers}
    if not tied:
        return alone(node)
    if len(set(tied.values())) < len(tied):
        raise Inexpressible("it uses one tensor in two roles")
    # The code differs where the padding depends on the input's size.
    block, others = alone(node), [each for name in tied.values() for each in users[name] if each is not node]
    if all((each.layer, each.tensors, alone(each).code) == (node.layer, node.tensors, block.code) for each in others):
        variable = f"shared{numbers[next(iter(tied.values()))]}"
        return replace(block, code=variable, declarations={variable: f"Block {variable} = {block.code}"})
    specs, declarations, parameters = node.layer.tensor_specs(), {}, {}
    for role, name in tied.items():
        is_table = any(isinstance(each.layer, Embedding) and each.tensors["weight"] == name for each in users[name])
        is_one_role = all(each.tensors.get(role) == name for each in users[name])
        local = f"tied{numbers[name]}" if not is_one_role else "embedding" if is_table else role
        variable = f"tied{numbers[name]}"
        declarations[variable] = f"Parameter {variable} = {parameter_code(local, specs[role].shape)}"
        parameters[role] = local, variable
    try:
        block = formula_block(node.layer, tuple(all_shapes[name] for name in node.inputs), parameters)
    except Inexpressible:
        raise Inexpressible(f"it shares tensors with {others[0].name!r}, which is not the same layer") from None
    return replace(block, declarations=declarations)
