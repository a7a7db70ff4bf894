"""`edit`."""

from collections.abc import Mapping, Sequence

from typing_extensions import Unpack

from crossckpt.api.conversion import ConvertResult, save_converted
from crossckpt.editing.editor import Editor
from crossckpt.loading import PathLike, SourceOptions, load_with_format
from crossckpt.overrides import with_batch_size


def edit(
    source: PathLike,
    destination: PathLike,
    *,
    plan: PathLike | None = None,
    freeze_through: str | Sequence[str] = (),
    freeze: str | Sequence[str] = (),
    unfreeze: str | Sequence[str] = (),
    set_width: Mapping[str, int] | None = None,
    init: str = "xavier",
    l2: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    target_format: str | None = None,
    strict: bool = False,
    force: bool = False,
    **options: Unpack[SourceOptions],
) -> ConvertResult:
    """The common edits, after those of a `plan`. `optimizer`, `lr` and `loss` are for the edited model.

    `Editor` does the rest.
    """
    checkpoint, source_format = load_with_format(source, {**options, "loss": None, "lr": None, "optimizer": None})
    editor = Editor(with_batch_size(checkpoint, batch_size))
    if plan:
        editor.apply_plan(plan)
    editor.freeze_through(*_names(freeze_through)).freeze(*_names(freeze))
    if names := _names(unfreeze):
        editor.unfreeze(*([] if names == ["*"] else names))
    for layer, width in (set_width or {}).items():
        editor.set_width(layer, width, init)
    if loss := options.get("loss"):
        editor.set_loss(loss)
    optimizer, rate = options.get("optimizer"), options.get("lr")
    editor.fine_tune(optimizer=optimizer, lr=rate, l2=l2, weight_decay=weight_decay, dropout=dropout, seed=seed)
    return save_converted(editor.build(), source, source_format, destination, target_format, strict=strict, force=force)


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
