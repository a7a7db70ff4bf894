"""What a plain training loop must know about a script."""

from collections.abc import Iterator

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.stock import StockOptimizer


def loop_findings(checkpoint: Checkpoint, stock: StockOptimizer | None, *, has_script: bool) -> Iterator[Finding]:
    if length := checkpoint.objective and checkpoint.objective.segment_length:
        detail = f"the source steps after every {length} time steps"
        if has_script:
            yield Finding("interface", "truncated BPTT", f"{detail}: step on each piece of segments(model, x, y)")
        else:
            yield Finding("dropped", "truncated BPTT", f"{detail}, and there is no script to cut the sequences")
    own = [group.source.rule.name for group in stock.groups if "rule" in group.settings] if stock else []
    if stock and own and has_script:
        detail = f"the hook in make_optimizer steps the source's {' and '.join(dict.fromkeys(own))}"
        yield Finding("interface", "optimizer", f"{detail}. Without it, torch.optim.{stock.class_name} would")
