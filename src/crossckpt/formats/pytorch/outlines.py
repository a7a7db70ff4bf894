"""What --arch, or the "crossckpt" entry of a written file, says about a state dict's tensors."""

from collections.abc import Mapping

from crossckpt.core.exchange import Architecture
from crossckpt.core.network import Network
from crossckpt.formats.pytorch.embedded import Embedded
from crossckpt.formats.pytorch.weights import Outline


def outline_of_architecture(architecture: Architecture) -> Outline:
    specs = {name: spec for name, spec in architecture.tensors.items() if name not in architecture.aliases}
    buffers = frozenset(name for name, spec in specs.items() if spec.is_buffer)
    shapes, used = {name: spec.shape for name, spec in specs.items()}, _with_gradient(architecture.network)
    return Outline(shapes, architecture.aliases, buffers, architecture.frozen, used)


def outline_of_embedded(embedded: Embedded) -> Outline:
    description = embedded.description
    used = _with_gradient(description.network) if description.network else None
    buffers, frozen = frozenset(description.buffers), frozenset(description.training.frozen)
    return Outline(embedded.shapes, description.aliases, buffers, frozen, used)


def under_old_names(outline: Outline, names: Mapping[str, str]) -> Outline:
    """--arch goes by the names that --rename gives, and the file by its own."""

    def old(name: str) -> str:
        return names.get(name, name)

    return Outline(
        {old(name): shape for name, shape in outline.shapes.items()},
        {old(alias): old(name) for alias, name in outline.aliases.items()},
        frozenset(map(old, outline.buffers)),
        frozenset(map(old, outline.frozen)),
        None if outline.used is None else frozenset(map(old, outline.used)),
    )


def _with_gradient(network: Network) -> frozenset[str]:
    return frozenset(network.tensors_trained_by(output.name for output in network.outputs))
