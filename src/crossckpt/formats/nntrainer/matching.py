"""A .bin read into a network from --arch that is not an .ini, such as the PyTorch module that it came from."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import Mismatch, MismatchError, UnsupportedError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Activation, BatchNorm, Dropout, Elementwise, Flatten, Layer, Reshape, Softmax
from crossckpt.core.network import Network, Output
from crossckpt.core.objective import Loss
from crossckpt.core.optimizer import Optimizer
from crossckpt.core.shapes import Shape, known
from crossckpt.core.tensor import Tensor
from crossckpt.formats.nntrainer.blueprint import blueprint_of
from crossckpt.formats.nntrainer.encode_network import encode_network
from crossckpt.formats.nntrainer.ini import MODEL, Ini
from crossckpt.formats.nntrainer.section import Section

FROM_ARCH = "the network of --arch"

_COUNTER = "num_batches_tracked"
_LOSS_ACTIVATIONS = {"cross_entropy": Softmax(), "binary_cross_entropy": Activation("sigmoid")}


def is_chain(network: Network) -> bool:
    return len(network.inputs) == len(network.outputs) == 1 and all(len(node.inputs) == 1 for node in network.nodes)


def ini_for(network: Network, rows: Sequence[Shape | None]) -> Ini:
    """`rows` has a shape for each input, if one is known. Its last sizes fill in those that the network leaves free."""
    inputs = tuple(
        replace(each, example=known(row[-len(each.shape) :])) if row and None in each.shape else each
        for each, row in zip(network.inputs, [*rows, *[None] * len(network.inputs)], strict=False)
    )
    encoded = encode_network(replace(network, inputs=inputs))
    if encoded.refusals:
        lines = ["--arch has layers that no nntrainer .bin can hold. Pass the .ini that it was saved with:"]
        raise UnsupportedError("\n  ".join([*lines, *encoded.refusals]))
    return Ini(FROM_ARCH, [Section(MODEL, {"continue_train": "true"}), *encoded.sections])


def name_tensors(ini: Ini, architecture: Architecture) -> None:
    """Gives the .ini's tensors the architecture's names, in place: by order, unless they have them already."""
    blueprint = blueprint_of(ini)
    ini.model.note = replace(ini.model.note, module_names=architecture.has_names)
    own, wanted = _shapes(blueprint.network), _shapes(architecture.network)
    if own == wanted:
        return
    if own.keys() != wanted.keys() and not (is_chain(blueprint.network) and is_chain(architecture.network)):
        raise UnsupportedError(
            f"{ini.title}: expected the tensor names of --arch, found others, and a network with branches cannot be "
            "matched by order. Name the sections as --arch names its layers, or leave --arch out."
        )
    names = {name: name for name in own} if own.keys() == wanted.keys() else dict(zip(own, wanted, strict=False))
    mismatches = [
        Mismatch("shape", new, wanted[new], own[old]) for old, new in names.items() if own[old] != wanted[new]
    ]
    mismatches += [Mismatch("unexpected_key", name, None, own[name]) for name in own if name not in names]
    mismatches += [Mismatch("missing_key", name, wanted[name], None) for name in list(wanted)[len(names) :]]
    if mismatches:
        raise MismatchError(f"{ini.title}: its tensors do not fit the network that --arch gives", mismatches)
    for each in blueprint.stored:
        note = each.section.note
        each.section.note = replace(note, tensors=note.tensors | {each.role: names[each.name]}, batches_ahead=None)


def with_network(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """The loss moves to the new outputs, which may be logits where nntrainer's are probabilities."""
    own, network, objective = checkpoint.require_network("--arch"), architecture.network, checkpoint.objective
    if len(own.outputs) != len(network.outputs):
        mismatch = Mismatch("size", "outputs", len(network.outputs), len(own.outputs))
        raise MismatchError("the .ini and the network that --arch gives have different numbers of outputs", [mismatch])
    outputs = dict(zip((each.name for each in own.outputs), network.outputs, strict=True))
    losses = (
        {loss.output: _moved(loss, network, outputs[loss.output]) for loss in objective.losses} if objective else {}
    )
    findings = list(checkpoint.findings)
    in_loss = set()
    for name, loss in losses.items():
        if loss.kind in _LOSS_ACTIVATIONS and loss.output_is != "probabilities":
            in_loss.add(own.node_of(name).name)
            detail = f"--arch gives {loss.output_is.replace('_', ' ')}, where nntrainer gives probabilities"
            findings.append(Finding("interface", loss.output, detail))
    as_written = blueprint_of(ini_for(_without_log_softmax(network), [each.shape for each in own.inputs])).network
    if _steps(own, in_loss) != _steps(as_written, set()):
        findings.append(Finding("approximated", "network", "--arch replaces the network that the .ini describes"))
    if unbiased := [node.name for node in network.nodes if isinstance(node.layer, BatchNorm) and node.layer.unbiased]:
        detail = "with --arch the running variance follows the unbiased batch variance, and in nntrainer the biased"
        findings.append(Finding("approximated", ", ".join(unbiased), detail))

    specs = network.tensor_specs()
    names = [*checkpoint.tensors, *specs]
    return dataclasses.replace(
        checkpoint,
        network=network,
        tensors={name: checkpoint.tensors.get(name) or Tensor.zeros((), "int64") for name in names if name in specs},
        optimizer=checkpoint.optimizer and _in_order_of(architecture, checkpoint.optimizer),
        buffers=frozenset(name for name, spec in specs.items() if spec.is_buffer),
        objective=objective and replace(objective, losses=tuple(losses.values())),
        findings=tuple(findings),
    )


def _in_order_of(architecture: Architecture, optimizer: Optimizer) -> Optimizer:
    """A PyTorch optimizer loads its state by position, so the groups must list parameters as the module does."""
    position = {name: index for index, name in enumerate(architecture.tensors)}
    groups = (
        replace(each, parameters=tuple(sorted(each.parameters, key=position.__getitem__))) for each in optimizer.groups
    )
    return replace(optimizer, groups=tuple(groups))


def _shapes(network: Network) -> dict[str, list[int]]:
    return {name: list(spec.shape) for name, spec in network.tensor_specs().items() if not name.endswith(_COUNTER)}


def _moved(loss: Loss, network: Network, output: Output) -> Loss:
    loss, last = replace(loss, output=output.name), network.node_of(output.name).layer
    if loss.kind == "cross_entropy" and isinstance(last, Softmax):
        return replace(loss, output_is="log_probabilities" if last.log else "probabilities")
    if loss.kind not in _LOSS_ACTIVATIONS or last == _LOSS_ACTIVATIONS[loss.kind]:
        return loss
    return replace(loss, output_is="logits")


def _without_log_softmax(network: Network) -> Network:
    ends = {output.node for output in network.outputs}
    nodes = (
        replace(node, layer=Activation("identity"))
        if node.name in ends and isinstance(node.layer, Softmax) and node.layer.log
        else node
        for node in network.nodes
    )
    return replace(network, nodes=tuple(nodes))


def _steps(network: Network, skipped: set[str]) -> list[tuple[Layer, list[int], list[int | None]]]:
    """What the network computes, whatever its names and however it drops and restores axes of size 1."""
    numbers = {each.name: -1 - number for number, each in enumerate(network.inputs)}
    steps: list[tuple[Layer, list[int], list[int | None]]] = []
    shapes = network.shapes()
    for node in network.nodes:
        layer = replace(node.layer, counts_batches=False) if isinstance(node.layer, BatchNorm) else node.layer
        if isinstance(layer, Flatten | Reshape) or node.name in skipped:
            numbers[node.name] = numbers[node.inputs[0]]
        else:
            numbers[node.name] = len(steps)
            # The same layer computes something else on rows of another shape, unless it takes each value alone.
            rows = () if isinstance(layer, Activation | Dropout | Elementwise) else shapes[node.inputs[0]]
            steps.append((layer, [numbers[name] for name in node.inputs], [size for size in rows if size != 1]))
    return steps
