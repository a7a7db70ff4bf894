"""From a module and its arguments to a checked architecture."""

import dataclasses
from collections.abc import Sequence

import torch

from crossckpt.arch.exported.checks import check
from crossckpt.arch.exported.exporting import export
from crossckpt.arch.exported.modes import WithoutDropout
from crossckpt.arch.exported.signature import OTHER_ROWS, ROWS, Signature, counters_of, signature_of
from crossckpt.arch.exported.subject import Argument, ExportError, Subject, examples
from crossckpt.core.errors import MismatchError, UnsupportedError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding, dropout_findings
from crossckpt.core.layers.exported import Exported, GraphTensor
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Input, Network
from crossckpt.engine import probing
from crossckpt.graph.exported.describing import described, network_of, with_gradients
from crossckpt.graph.exported.inlining import for_inference
from crossckpt.graph.exported.stored import problem_of


def exported_architecture(subject: Subject, arguments: Sequence[Argument], reason: str) -> Architecture:
    """Raises ExportError. Where the graph is wrong at another length, the length becomes fixed."""
    counters = counters_of(subject, arguments)
    signature = signature_of(subject, arguments, frees_axes=True)
    try:
        network, findings = _checked_network(subject, signature, counters, reason)
    except ExportError:
        if all(None not in port.row for port in signature.inputs):
            raise
        signature = signature_of(subject, arguments, frees_axes=False)
        network, findings = _checked_network(subject, signature, counters, reason)
        detail = "the module takes other sizes too, but its graph only these; --input-shape sets them"
        findings.append(
            Finding("interface", ", ".join(f"{each.name} {list(each.shape)}" for each in arguments), detail)
        )
    with torch.no_grad(), WithoutDropout() as watcher:
        subject.run(arguments, examples(arguments, ROWS), training=True)
    if watcher.unpacks:
        detail = "it pads to the data's length here, and in PyTorch to the batch's longest sequence; pass total_length"
        findings.append(Finding("approximated", "pad_packed_sequence", detail))
    if signature.left_out:
        detail = "the network has only the results that are floats with the batch on axis 0"
        findings.append(Finding("interface", ", ".join(signature.left_out), detail))
    if not probing.can_train():
        findings.append(Finding("assumed", "gradients", "only outputs were checked, for want of onnxruntime-training"))
    inventory, findings = subject.inventory, [*findings, *dropout_findings(network.nodes)]
    return Architecture(network, inventory.specs, inventory.aliases, inventory.frozen, tuple(findings))


def _checked_network(
    subject: Subject, signature: Signature, counters: tuple[str, ...], reason: str
) -> tuple[Network, list[Finding]]:
    arguments, specs = signature.arguments, subject.inventory.specs
    inputs = examples(arguments, ROWS)
    training, inference = (export(subject, signature, inputs, mode, counters) for mode in (True, False))
    detail = "the module drops or draws noise in eval mode too. Training follows it, and model.onnx takes the mean"
    findings = [Finding("dropped", "chance in eval mode", detail)] if for_inference(inference) else []
    layer = described(
        Exported(
            graph=training.SerializeToString(),
            inputs=signature.inputs,
            outputs=tuple(signature.outputs.values()),
            tensors={name: GraphTensor(spec.shape, spec.is_buffer) for name, spec in specs.items()},
            inference_graph=None if inference == training else inference.SerializeToString(),
            counters=counters,
            reason=reason,
        )
    )
    try:
        layer = with_gradients(layer, ROWS, [each.shape for each in arguments])
    except (UnsupportedError, MismatchError) as error:
        raise ExportError(problem_of(error)) from error
    ports = list(zip(arguments, layer.inputs, strict=True))
    starts = [
        Input(
            each.name,
            port.row,
            "float32" if each.kind == "float" else "int64",
            each.shape if None in port.row else None,
        )
        for each, port in ports
    ]
    names = UniqueNames(each.name for each in arguments)
    declared = getattr(subject.module, "output_names", None)
    ends = declared if isinstance(declared, list | tuple) and len(declared) == len(layer.outputs) else signature.outputs
    network = network_of(layer, starts, [names.claim(str(name)) for name in ends])
    arguments = tuple(dataclasses.replace(each, limit=port.limit) for each, port in ports)
    for rows, shapes in [(ROWS, None), (OTHER_ROWS, signature.other_shapes)]:
        check(subject, signature, network, examples(arguments, rows, shapes), probing.can_train())
    return network, findings
