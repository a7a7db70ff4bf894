"""The folder that Hugging Face's `Trainer.train(resume_from_checkpoint=...)` resumes from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crossckpt.containers.safetensors import Placement
from crossckpt.core.atomic import FolderOutput
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UnsupportedError, UsageError
from crossckpt.core.exchange import WritePlan
from crossckpt.formats.pytorch import archive
from crossckpt.formats.pytorch.carried import unpacked
from crossckpt.formats.pytorch.dialect import Dialect, Home, unwrapped
from crossckpt.formats.pytorch.entries import listed
from crossckpt.formats.pytorch.layouts.hugging_face import CONFIGS, EMBEDDED, STATE, WEIGHTS
from crossckpt.formats.pytorch.own_optimizers import own_optimizers

_PICKLES = ("optimizer.pt", "scheduler.pt", "scaler.pt")


def plan_folder(
    checkpoint: Checkpoint, dialect: Dialect, keys: Mapping[str, str], embedded: object, path: Path
) -> WritePlan:
    home = dialect.home
    if home is None or home.kind != "trainer":
        raise UnsupportedError(
            f"{path}: a Trainer folder needs the config and the state of the folder that the run came from, and this "
            "run came from none. Write a .pt or a .safetensors instead."
        )
    files = {name: content for name, content in unpacked(home.entries).items() if name in (STATE, *CONFIGS)}
    if STATE in files:
        files[STATE] = _state(files[STATE], home, checkpoint)
    files[EMBEDDED] = embedded
    # safetensors loses the model's order, so the groups name their parameters.
    own = own_optimizers(checkpoint, replace(dialect, names_parameters=True), keys, "max_grad_norm")
    parts = [own.optimizers, list(own.schedulers.values()), list(unpacked(dialect.scalers).values())]
    pickles = {name: each[0] for name, each in zip(_PICKLES, parts, strict=True) if each}
    # Like the Trainer, this stores a tied tensor once, under the name that the source had.
    had = {unwrapped(key, dialect.prefix) for key in dialect.keys} or set(checkpoint.tensors)
    names = [name for name in keys if name in had]
    covered = {checkpoint.aliases.get(name, name) for name in names}
    names += [name for name in checkpoint.tensors if name not in covered]
    weights = {keys[name]: checkpoint.tensors[checkpoint.aliases.get(name, name)] for name in names}
    weights_file = WEIGHTS[2] if home.weights_file.startswith("adapter") else WEIGHTS[0]

    def fill(folder: Path) -> None:
        with (folder / weights_file).open("wb") as stream:
            Placement(weights, {"format": "pt"}).write(stream)
        for name, saved in pickles.items():
            with (folder / name).open("wb") as stream:
                archive.save(saved, stream)
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    return WritePlan(tuple(own.findings), FolderOutput(path, fill, _require_generated))


def _state(state: dict[str, Any], home: Home, checkpoint: Checkpoint) -> dict[str, Any]:
    """The Trainer finds its place in the data from `global_step`. The epoch is only for its logs."""
    if checkpoint.iteration == home.iteration:
        return state
    before = state.get("epoch")
    per_step = before / home.iteration if isinstance(before, int | float) and home.iteration else None
    epoch = round(per_step * checkpoint.iteration, 9) if per_step else float(checkpoint.epoch)
    return state | {"global_step": checkpoint.iteration, "epoch": epoch}


def _require_generated(path: Path) -> None:
    """Replacing deletes the whole folder, so it must hold nothing of the user's, nor of the Trainer's."""
    names = {each.name for each in path.iterdir()} if path.is_dir() else {path.name}
    own = {EMBEDDED, STATE, *CONFIGS, *WEIGHTS, *_PICKLES, ".DS_Store"} if EMBEDDED in names else set()
    if others := sorted(names - own):
        raise UsageError(
            f"{path}: expected a folder that crossckpt wrote, found other files ({listed(others)}). "
            "Choose another destination."
        )
