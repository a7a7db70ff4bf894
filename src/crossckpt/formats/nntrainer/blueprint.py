"""What an .ini's layers amount to: a network, its losses, and the tensors of the .bin in their order."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from crossckpt.core.errors import UnreadableError
from crossckpt.core.layers import Flatten
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Output
from crossckpt.core.objective import Loss
from crossckpt.core.shapes import ShapeError
from crossckpt.formats.nntrainer import order
from crossckpt.formats.nntrainer.activations import ACTIVATIONS
from crossckpt.formats.nntrainer.assembly import Assembly, Site, Stored, Value
from crossckpt.formats.nntrainer.conventions import CONVENTIONS
from crossckpt.formats.nntrainer.decode_layers import CODECS
from crossckpt.formats.nntrainer.decode_operations import part_count, part_of_split
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.section import Section
from crossckpt.formats.nntrainer.stacking import with_levels_joined
from crossckpt.formats.nntrainer.support import require_supported

LOSSES = {
    "mse": CONVENTIONS.losses["mse"],
    "cross_softmax": replace(CONVENTIONS.losses["cross-entropy"], output_is="probabilities"),
    "cross_sigmoid": replace(CONVENTIONS.losses["binary-cross-entropy"], output_is="probabilities"),
}


@dataclass(frozen=True)
class Blueprint:
    network: Network
    stored: tuple[Stored, ...]
    losses: tuple[Loss, ...]

    @property
    def frozen(self) -> frozenset[str]:
        return frozenset(each.name for each in self.stored if not each.is_buffer and not each.is_trained)


def blueprint_of(ini: Ini) -> Blueprint:
    require_supported(ini)
    sections = {section.name: section for section in ini.layers}
    sources = order.sources_of(ini.layers)
    assembly, values = Assembly(ini.layers), dict[str, Value]()
    reads, parts = {each.name: order.outputs_read(each, sources) for each in ini.layers}, dict[tuple[str, int], Value]()
    for name in order.running_order(sources):
        section = sections[name]
        inputs = [parts.get(each, values[each[0]]) for each in reads[name]] or [assembly.input(section)]
        values[name] = _decode(Site(assembly, section, inputs))
        if section.type == "split":
            count = part_count(section, values[name].dims)
            read = {number for own in reads.values() for source, number in own if source == name}
            if len(read) != count or max(read) >= count:
                raise section.error("split_number", f"the number of its outputs that layers read, {sorted(read)}")
            parts |= {(name, each): part_of_split(assembly, section, values[name], each) for each in range(count)}
    if stuck := [section for section in ini.layers if section.name not in values]:
        raise UnreadableError(
            f"{stuck[0].place('input_layers')}: expected layers that lead back to an input, found a cycle. "
            "Correct `input_layers`."
        )

    readers = order.readers_of(sources)
    ends = [section for section in ini.layers if not readers[section.name]]
    labelled = ini.model.words("label_layers")
    ends.sort(key=lambda section: labelled.index(section.name) if section.name in labelled else len(labelled))
    output_names = UniqueNames(assembly.inputs)
    outputs, losses = [], []
    for section in ends:
        name = output_names.claim(section.note.output or ("output" if len(ends) == 1 else section.name))
        outputs.append(Output(name, assembly.output(section, values[section.name])))
        if loss := _loss(section, ini.model):
            losses.append(replace(loss, output=name))
    for section in ini.layers:
        if section.type in LOSSES and readers[section.name]:
            raise section.error("type", "a layer that is no loss, since other layers read it")

    network = Network(tuple(assembly.inputs.values()), tuple(assembly.nodes.values()), tuple(outputs))
    in_order = order.storage_order(order.with_multiouts(ini.layers, sources))
    stored = _each_once([each for name in in_order for each in assembly.stored.get(name, [])])
    frozen = {each.name for each in stored if not each.is_trained}
    return Blueprint(with_levels_joined(network, frozen), stored, tuple(losses))


def _each_once(uses: list[Stored]) -> tuple[Stored, ...]:
    """A shared tensor is stored, and updated, by the layer that sorts first."""
    once: dict[str, Stored] = {}
    for position, each in enumerate(uses):
        first = once.get(each.name, each)
        if (first.layout.shape, first.is_trained) != (each.layout.shape, each.is_trained):
            sharer = each.section if "shared_from" in each.section.values else first.section
            raise sharer.error("shared_from", "a layer with weights of the same shape, and as trainable as this one")
        once[each.name] = dataclasses.replace(first, is_shared=first is not each, late_position=position)
    return tuple(once.values())


def _decode(site: Site) -> Value:
    """The layer, then the activation and the flattening that its section implies."""
    section, assembly = site.section, site.assembly
    try:
        value = CODECS[section.type].decode(site)
    except ShapeError as error:
        raise UnreadableError(f"{section.place()}: this {section.type} {error}. Correct its sizes or inputs.") from None
    activation = section.choice("activation", [*ACTIVATIONS, "none"], "none")
    if section.type.startswith("cross_"):
        activation = section.type.removeprefix("cross_")
    if activation != "none" and section.type != "activation":
        value = dataclasses.replace(
            assembly.follow(section, activation, ACTIVATIONS[activation], value), dims=value.dims
        )
    if section.flag("flatten"):
        value = assembly.follow(section, "flatten", Flatten(), value)
    return value


def _loss(end: Section, model: Section) -> Loss | None:
    name = end.type if end.type in LOSSES else model.choice("loss", ("mse", "cross", "none"), "none")
    if name == "cross":
        name = f"cross_{end.word('activation', '')}"
        if name not in LOSSES or end.flag("flatten"):
            raise UnreadableError(
                f"{end.place()}: with `loss = cross` expected the network to end in a softmax or a sigmoid, found this "
                f"{end.type}. Add `activation = softmax`, or choose another loss."
            )
    return LOSSES.get(name)
