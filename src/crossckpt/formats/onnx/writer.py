"""Checkpoint to a self-contained ONNX model."""

from pathlib import Path
from typing import BinaryIO

import msgspec
import onnx

from crossckpt.core.atomic import FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.exchange import WritePlan
from crossckpt.core.weights_only import weights_only_findings
from crossckpt.graph.inference import NETWORK_KEY, inference_model, precision_findings

# Protobuf's limit is 2 GiB, of which the graph needs a little.
_LARGEST_WEIGHTS = 2**31 - 2**24


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    network = checkpoint.require_network(f"Writing {path}")
    size = sum(checkpoint.tensors[name].nbytes for name in network.tensor_specs())
    if size > _LARGEST_WEIGHTS:
        raise UnsupportedError(
            f"{path}: one ONNX file holds under 2 GiB, and the weights take {size:,} bytes. Write a bundle and use the "
            "model.onnx inside it."
        )

    def embed(name: str, initializer: onnx.TensorProto) -> None:
        initializer.raw_data = checkpoint.tensors[name].numpy().tobytes()

    def fill(stream: BinaryIO) -> None:
        model = inference_model(checkpoint, network, embed)
        if network.exported:  # Its training graph is here, where a bundle has a file for it.
            model.metadata_props.add(
                key=NETWORK_KEY, value=msgspec.json.encode(network, order="deterministic").decode()
            )
        stream.write(model.SerializeToString())

    findings = [*weights_only_findings(checkpoint), *precision_findings(checkpoint, "the ONNX model")]
    return WritePlan(tuple(findings), FileOutput(path, fill))
