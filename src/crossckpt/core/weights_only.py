"""What a target with no place for training state leaves behind."""

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding


def weights_only_findings(checkpoint: Checkpoint) -> list[Finding]:
    present = {
        "optimizer": checkpoint.optimizer,
        "loss": checkpoint.objective,
        "counters": checkpoint.iteration or checkpoint.epoch,
        "normalizer": checkpoint.normalizer,
    }
    detail = "a weights-only target has no place for it; a bundle keeps it"
    return [Finding("dropped", subject, detail) for subject, value in present.items() if value]
