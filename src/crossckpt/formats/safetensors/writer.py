"""Checkpoint to a flat file of tensors."""

from pathlib import Path

from crossckpt.containers.safetensors import Placement
from crossckpt.core.atomic import FileOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.exchange import WritePlan
from crossckpt.core.findings import Finding
from crossckpt.core.weights_only import weights_only_findings


def plan(checkpoint: Checkpoint, path: Path, release: str | None) -> WritePlan:
    findings = weights_only_findings(checkpoint)
    if checkpoint.network:
        findings.append(Finding("dropped", "network", "the target holds tensors only; a bundle keeps the network"))
    # The format has no ties, so each name gets a copy, which is what load_state_dict expects.
    copies = {alias: checkpoint.tensors[name] for alias, name in checkpoint.aliases.items()}
    return WritePlan(tuple(findings), FileOutput(path, Placement({**checkpoint.tensors, **copies}).write))
