"""The settings that may follow the name in --loss, as in `cross-entropy,ignore_index=0,weights=1:2.5`."""

import math
from collections.abc import Sequence

import msgspec
from msgspec.structs import asdict

from crossckpt.core.errors import UsageError
from crossckpt.core.objective import Loss
from crossckpt.core.shapes import Shape, ShapeError, position, show

_FOR_ANY = ("weights", "class_axis")
_BY_KIND = {
    "cross_entropy": (*_FOR_ANY, "ignore_index", "label_smoothing", "divide_by"),
    "hinge": (*_FOR_ANY, "margin"),
    "squared_hinge": (*_FOR_ANY, "margin"),
    "cosine": ("class_axis",),
}


def with_settings(loss: Loss, settings: Sequence[str], shape: Shape) -> Loss:
    """`shape` is one row of the output."""
    allowed, fields = _BY_KIND.get(loss.kind, _FOR_ANY), asdict(loss)
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        if (key := key.replace("-", "_")) not in allowed:
            raise UsageError(f"--loss: expected a setting among {', '.join(allowed)}, found {setting!r}.")
        fields[key] = text.split(":") if key == "weights" else text
    try:
        loss = msgspec.convert(fields, Loss, strict=False)
        classes = shape[position(shape, loss.class_axis)] if settings else None
    except (msgspec.ValidationError, ShapeError) as error:
        raise UsageError(f"--loss: expected usable numbers, found {','.join(settings)!r}: {error}.") from None
    if not all(map(math.isfinite, (loss.margin, *(loss.weights or ())))):
        raise UsageError(f"--loss: expected finite numbers, found {','.join(settings)!r}.")
    if loss.weights is None:
        return loss
    if classes not in (None, len(loss.weights)):
        raise UsageError(f"--loss: expected {classes} weights for outputs of {show(shape)}, found {len(loss.weights)}.")
    return loss
