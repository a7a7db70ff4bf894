"""DJL records one definite input shape, also for a network that leaves an axis open."""

from crossckpt.core.errors import MismatchError
from crossckpt.core.layers import Conv, Pool
from crossckpt.core.network import Network
from crossckpt.core.shapes import Shape, known
from crossckpt.formats.djl.java_blocks import Inexpressible
from crossckpt.formats.djl.records import Sizes

_STAND_IN_SIZES = (8, 32, *range(1, 1025))


def definite_shapes(network: Network, recorded: Sizes | None) -> dict[str, Sizes]:
    """The shape of one row of every layer: for the recorded input if that fits, and else for one that does."""
    start = network.inputs[0]
    shapes = _shapes_for(network, recorded) if recorded else None
    if shapes is None and not _padding_depends_on_size(network):
        shapes = _shapes_for(network, tuple(size or _stand_in(network, axis) for axis, size in enumerate(start.shape)))
    if shapes is None or known(shapes[start.name]) is None:
        raise Inexpressible(f"input {start.name!r}: DJL needs the size of every axis, so pass --input-shape")
    return {name: known(shape) or () for name, shape in shapes.items()}


def _stand_in(network: Network, axis: int) -> int | None:
    shape = network.inputs[0].shape
    return next(
        (size for size in _STAND_IN_SIZES if _shapes_for(network, (*shape[:axis], size, *shape[axis + 1 :]))), None
    )


def _shapes_for(network: Network, input_shape: Shape) -> dict[str, Shape] | None:
    try:
        return network.shapes({network.inputs[0].name: input_shape})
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
