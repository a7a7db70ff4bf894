"""DJL records one definite shape for each input, also for a network that leaves an axis open."""

from collections.abc import Mapping, Sequence

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import Conv, Pool
from crossckpt.core.network import Input, Network
from crossckpt.core.shapes import Shape, known
from crossckpt.formats.djl.java_blocks import Inexpressible
from crossckpt.formats.djl.records import Sizes

_STAND_IN_SIZES = (8, 32, *range(1, 1025))


def definite_shapes(network: Network, recorded: Sequence[Sizes] = ()) -> dict[str, Sizes]:
    """The shape of one row of every layer: for the recorded inputs if they fit, and else for some that do."""
    given = [dict(zip((each.name for each in network.inputs), recorded, strict=False))]
    given.append({each.name: each.example for each in network.inputs if each.example})
    for inputs in given:
        shapes = _shapes_for(network, inputs)
        if shapes and all(known(shapes[each.name]) is not None for each in network.inputs):
            return {name: known(shape) or () for name, shape in shapes.items()}
    shapes = _shapes_for(network, {each.name: _stand_in(network, each) for each in network.inputs})
    if shapes is None or _padding_depends_on_size(network) or any(known(shape) is None for shape in shapes.values()):
        names = ", ".join(repr(each.name) for each in network.inputs if None in each.shape)
        raise Inexpressible(f"input {names}: DJL needs the size of every axis, so pass --input-shape")
    return {name: known(shape) or () for name, shape in shapes.items()}


def _stand_in(network: Network, start: Input) -> Shape:
    def fits(axis: int, size: int) -> bool:
        return bool(_shapes_for(network, {start.name: (*start.shape[:axis], size, *start.shape[axis + 1 :])}))

    return tuple(
        fixed or next((size for size in _STAND_IN_SIZES if fits(axis, size)), None)
        for axis, fixed in enumerate(start.shape)
    )


def _shapes_for(network: Network, inputs: Mapping[str, Shape]) -> dict[str, Shape] | None:
    try:
        return network.shapes(inputs)
    except MismatchError:
        return None


def _padding_depends_on_size(network: Network) -> bool:
    """Then a block that is right for a stand-in size would be wrong for the real one."""
    shapes = network.shapes()
    for node in network.nodes:
        if isinstance(node.layer, Conv | Pool) and known(spatial := shapes[node.inputs[0]][1:]) is None:
            pads = node.layer.window.pads(spatial)
            if pads is None or (isinstance(node.layer, Pool) and any(before != after for before, after in pads)):
                return True
    return False
