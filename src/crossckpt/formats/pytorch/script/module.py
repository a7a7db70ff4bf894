"""The whole script."""

from collections.abc import Mapping
from pathlib import Path

from crossckpt.core.network import Network
from crossckpt.core.normalizer import Normalizer
from crossckpt.formats.pytorch.placement import Placement
from crossckpt.formats.pytorch.script import FIRST_LINE
from crossckpt.formats.pytorch.script.loss import loss_definitions, reads_logits
from crossckpt.formats.pytorch.script.masked import MASKED_DOCSTRING, masked_placement
from crossckpt.formats.pytorch.script.model import ModelClass
from crossckpt.formats.pytorch.script.optimizer import optimizer_definitions
from crossckpt.formats.pytorch.script.schedules import needs_math
from crossckpt.formats.pytorch.script.segments import segments_definition
from crossckpt.formats.pytorch.script.text import block, literal, wrapped
from crossckpt.formats.pytorch.stock import StockOptimizer

_IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"


def script_text(
    placement: Placement, optimizer: StockOptimizer | None, keys: Mapping[str, str], prefix: str, path: Path
) -> str:
    """`optimizer` is as at the start of a run. `keys` gives each name's key in the file at `path`."""
    checkpoint = placement.checkpoint
    network, objective = checkpoint.network, checkpoint.objective
    assert network is not None
    with_logits = [loss.output for loss in objective.losses if reads_logits(loss, network)] if objective else []
    models = ModelClass(placement, keys, prefix, with_logits).definitions()
    if masked := masked_placement(placement):
        models += ModelClass(masked, keys, prefix, with_logits).definitions("MaskedModel", MASKED_DOCSTRING)
    notes_rows = bool(optimizer and optimizer.needs_rows)
    definitions = [
        *dict.fromkeys(models),
        *([_normalize(checkpoint.normalizer, network)] if checkpoint.normalizer else []),
        *loss_definitions(objective, network, notes_rows=notes_rows, has_masked_model=bool(masked)),
        *(
            [segments_definition(objective, network, has_masked_model=bool(masked))]
            if objective and objective.segment_length
            else []
        ),
        *optimizer_definitions(optimizer),
    ]
    normalizes = network.inputs[0].name in checkpoint.normalizer and not network.inputs[1:]
    header = _header(path, optimizer, normalizes, bool(objective and objective.segment_length))
    imports = "import math\n\n" * bool(optimizer and needs_math(optimizer.schedules)) + _IMPORTS
    return "\n\n\n".join([f"{header}\n\n{imports}", *definitions]) + "\n"


def _header(path: Path, optimizer: StockOptimizer | None, normalizes: bool, in_segments: bool) -> str:
    usage = [
        f"checkpoint = torch.load({literal(path.name)}, weights_only=True)",
        "model = Model()",
        'model.load_state_dict(checkpoint["model"])',
    ]
    if optimizer:
        batch = f"model, {'normalize(x)' if normalizes else 'x'}, y"
        step = [
            "optimizer.zero_grad()",
            f"loss({'model, *piece' if in_segments else batch}).backward()",
            "optimizer.step()",
        ]
        usage += [
            "optimizer = make_optimizer(model)",
            'optimizer.load_state_dict(checkpoint["optimizer"])',
            *block(
                "for x, y in batches", [block(f"for piece in segments({batch})", step)] if in_segments else step
            ).split("\n"),
            *["next_epoch(optimizer)"] * ("epoch" in optimizer.hook_keys),
        ]
    return "\n".join([FIRST_LINE, "#", *(f"#     {line}" for line in usage)])


def _normalize(normalizer: Normalizer, network: Network) -> str:
    table = {}
    for name, scaling in normalizer.items():
        shift, divisor, factor, offset = scaling.terms()
        table[name] = {"shift": shift.tolist(), "divisor": divisor.tolist(), "factor": factor, "offset": offset}
    default = next((each.name for each in network.inputs if each.name in normalizer), next(iter(normalizer)))
    body = [
        '"""Scales raw data as the source did: for the named input, or the labels of the named output."""',
        "scaling = SCALINGS[name]",
        "along_axis_1 = (-1, *[1] * (rows.ndim - 2))",
        'shift = torch.tensor(scaling["shift"], dtype=torch.float64).view(along_axis_1)',
        'divisor = torch.tensor(scaling["divisor"], dtype=torch.float64).view(along_axis_1)',
        'scaled = (rows.cpu() - shift) / divisor * scaling["factor"] + scaling["offset"]',
        "return scaled.to(rows.device, rows.dtype if rows.is_floating_point() else torch.float32)",
    ]
    return f"SCALINGS = {wrapped(table, 12)}\n\n\n" + block(f"def normalize(rows, name={literal(default)})", body)
