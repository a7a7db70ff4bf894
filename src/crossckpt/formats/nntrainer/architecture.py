"""An .ini as the network for another format's tensors."""

import math
from pathlib import Path

from msgspec.structs import replace

from crossckpt.core.errors import MismatchError, UsageError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.blueprint import blueprint_of
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.section import as_dims, joined


def load_architecture(path: Path, input_shape: tuple[int, ...] | None) -> Architecture:
    """The tensors are in the order of the sections, as a person would list them, and not in that of a .bin."""
    ini = ini_files.load(path)
    findings = set_input_shape(ini, input_shape)
    blueprint = blueprint_of(ini)
    network = blueprint.network
    if input_shape:
        # Fewer axes than three suit a network that begins by dropping them.
        shorter = replace(network, inputs=(replace(network.inputs[0], shape=input_shape),))
        try:
            unchanged = all(shorter.shapes()[each.node] == network.shapes()[each.node] for each in network.outputs)
        except MismatchError:
            unchanged = False
        network = shorter if unchanged else network
    return Architecture(network, network.tensor_specs(), frozen=blueprint.frozen, findings=findings)


def set_input_shape(ini: Ini, shape: tuple[int, ...] | None) -> tuple[Finding, ...]:
    """Lets --input-shape win over the file, in place."""
    if not shape:
        return ()
    inputs = [each for each in ini.layers if "input_shape" in each.values and "input_layers" not in each.values]
    if len(inputs) > 1 or math.prod(shape[:-3]) != 1:
        raise UsageError(
            f"--input-shape: expected at most 3 sizes for the one input of {ini.title}, found {list(shape)} for "
            f"{len(inputs)}. Correct it, or leave it out."
        )
    if not ini.layers or (inputs and inputs[0].dims("input_shape") == as_dims(shape)):
        return ()
    section = (inputs or ini.layers)[0]
    before = section.values.get("input_shape")
    section.values["input_shape"] = joined(as_dims(shape), ":")
    detail = f"--input-shape wins over the .ini, which has {before}"
    return (Finding("interface", section.name, detail),) if before else ()
