"""A folder from Hugging Face's Trainer, `save_pretrained` or Accelerate, with its weights in one file or in shards."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from crossckpt.containers import safetensors
from crossckpt.core.checkpoint import Run, Weighting
from crossckpt.core.files import first_bytes, map_file, named_by
from crossckpt.core.findings import Finding
from crossckpt.core.limits import json_within_limits
from crossckpt.formats.pytorch import container
from crossckpt.formats.pytorch.carried import packed_entries
from crossckpt.formats.pytorch.dialect import Home
from crossckpt.formats.pytorch.entries import EMBEDDED_KEY, listed
from crossckpt.formats.pytorch.layouts.source import Source
from crossckpt.formats.pytorch.named_schedules import NamedSchedule
from crossckpt.formats.pytorch.stored import StoredTensor, count, number
from crossckpt.formats.pytorch.unpickler import DamageError, Placeholder

STATE, EMBEDDED = "trainer_state.json", "crossckpt.json"
CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS_OR_INDEX = [name + suffix for name in WEIGHTS for suffix in ("", ".index.json")]
_ARGUMENTS = "training_args.bin"
_PARTS = ("optimizer", "scheduler", "scaler")
_GENERATIVE = re.compile(r"CausalLM|LMHeadModel|ConditionalGeneration")
_FIRST_TO_COUNT_LABELS = (4, 46)
_UNFOLLOWED = {
    "label_smoothing_factor": "the loss has no label smoothing",
    "neftune_noise_alpha": "the embeddings get no noise",
    "fp16": "steps run in float32",
    "bf16": "steps run in float32",
    "dataloader_drop_last": "a short last batch is trained on",
}


def recognizes(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_WEIGHTS_OR_INDEX, STATE))


def is_index(path: Path) -> bool:
    return path.name.endswith(".index.json") and first_bytes(path).lstrip().startswith(b"{")


def is_safetensors(path: Path) -> bool:
    return first_bytes(path, 9)[8:] == b"{"


def read_weights(path: Path) -> Any:
    return _read_weights(path)[0]


def open_folder(folder: Path) -> Source:
    name = next((name for name in _WEIGHTS_OR_INDEX if (folder / name).is_file()), None)
    if name is None:
        raise DamageError(f"expected {WEIGHTS[0]}, {WEIGHTS[1]} or an index of shards in the folder, found none")
    weights, shards = _read_weights(folder / name)
    saved: dict[str, Any] = {"model": weights}
    used = {name, *shards, STATE, EMBEDDED, _ARGUMENTS, *CONFIGS}
    for part in _PARTS:
        if file := next((each for each in (f"{part}.pt", f"{part}.bin") if (folder / each).is_file()), None):
            saved[part] = container.load(folder / file)
            used.add(file)
    files = {each: _json(folder / each) for each in (STATE, *CONFIGS) if (folder / each).is_file()}
    state = files.get(STATE, {})
    epoch = number(state.get("epoch"))
    saved |= {"global_step": state.get("global_step"), "epoch": None if epoch is None else math.floor(epoch + 1e-9)}
    if (folder / EMBEDDED).is_file():
        saved[EMBEDDED_KEY] = _json(folder / EMBEDDED)
    others = sorted(each.name for each in folder.iterdir() if each.name not in used and each.name[0] != ".")
    kept, lost = packed_entries(files)
    detail = "not weights, optimizer state or counters, so not carried over"
    findings = [Finding("dropped", listed([*others, *lost]), detail)] if others or lost else []
    weights_file = name.removesuffix(".index.json")
    home = Home("trainer", kept, count(saved["global_step"]) or 0, count(saved["epoch"]) or 0, weights_file)
    source = Source(saved, is_sorted=name not in WEIGHTS[1::2], home=home, findings=tuple(findings))
    if STATE not in files or "optimizer" not in saved:
        return source
    ranks = max(sum(re.fullmatch(r"rng_state_\d+\.pth", each) is not None for each in others), 1)
    return _with_arguments(source, _arguments(folder / _ARGUMENTS), state, ranks)


def _read_weights(path: Path) -> tuple[Any, list[str]]:
    """The state dict, and the names of its shards."""
    if not path.name.endswith(".index.json"):
        return _read_shard(path), []
    files = _json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise DamageError(f"expected a weight_map of file names in {path.name}, found none")
    shards: dict[str, Any] = {}
    for name in dict.fromkeys(files.values()):
        if not os.path.isfile(named_by(path, name)):  # noqa: PTH113
            raise DamageError(f"expected the shard {listed([name])} beside {path.name}, found no such file")
        shards[name] = _read_shard(path.parent / name)
    for key, name in files.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise DamageError(f"expected {listed([key])} in the shard {listed([name])}, found no such tensor")
    return {key: shards[name][key] for key, name in files.items()}, list(shards)


def _read_shard(path: Path) -> object:
    if path.suffix != ".safetensors" and not is_safetensors(path):
        return container.load(path)
    return {name: StoredTensor.of(tensor) for name, tensor in safetensors.read(path)[0].items()}


def _json(path: Path) -> dict[str, Any]:
    try:
        # Unlike msgspec, this reads the NaN that a diverged run logs.
        content = json.loads(json_within_limits(path, map_file(path)))
    except ValueError as error:
        raise DamageError(f"expected JSON in {path.name}, found something else ({error})") from error
    if not isinstance(content, dict):
        raise DamageError(f"expected a JSON object in {path.name}, found a {type(content).__name__}")
    return content


def _arguments(path: Path) -> dict[str, Any]:
    """The attributes of a pickled TrainingArguments, with each enum as its value."""
    saved = container.load(path) if path.is_file() else None
    attributes = saved.state if isinstance(saved, Placeholder) and isinstance(saved.state, dict) else {}

    def value_of(each: object) -> object:
        if not isinstance(each, Placeholder) or not each.arguments or not isinstance(each.arguments[-1], str):
            return each
        # Python 3.11.0 to 3.11.4 pickle a member by its name, as getattr(class, "LINEAR").
        return each.arguments[-1].lower()

    return {key: value_of(each) for key, each in attributes.items()}


def with_weighting(source: Source, probed: Weighting | None) -> Source:
    """How the Trainer scales a step's loss depends on its release and the model. --arch hf: has tried the model."""
    if source.home is None or not source.splits_by_decay:
        return source
    config = source.home.entries.get(CONFIGS[0], {})
    release = str(config.get("transformers_version"))
    numbers = tuple(map(int, re.findall(r"\d{1,4}", release)[:2]))
    if numbers and numbers < _FIRST_TO_COUNT_LABELS:
        return source
    is_generative = _GENERATIVE.search(str(config.get("architectures"))) is not None
    # Before release 5, few models but the generative ones took the count of labels at all.
    weighting = (None if probed == "sum" and numbers < (5,) else probed) or ("pooled" if is_generative else "mean")
    findings = list(source.findings)
    from importlib import metadata  # Slow to import.

    is_sure = probed is not None and release == metadata.version("transformers")
    if not is_sure and (is_generative or source.run.accumulate > 1):
        detail = f"the Trainer scales a step's loss by model and release ({listed([release])}); taken as {weighting}"
        findings.append(Finding("assumed", "accumulation", f"{detail}. --weighting sets it"))
    if weighting == "sum" and source.run.ranks > 1:
        detail = "for this model the Trainer can add up the losses of its ranks too; here they are averaged"
        findings.append(Finding("approximated", "accumulation", detail))
    return dataclasses.replace(source, run=replace(source.run, weighting=weighting), findings=tuple(findings))


def _with_arguments(source: Source, arguments: dict[str, Any], state: dict[str, Any], ranks: int) -> Source:
    accumulate = count(arguments.get("gradient_accumulation_steps")) or 1
    run = Run(
        seed=count(arguments.get("seed")),
        batch_size=count(state.get("train_batch_size")) or None,
        accumulate=accumulate,
        ranks=ranks,
    )
    return dataclasses.replace(
        source,
        rule="adamw" if str(arguments.get("optim")).startswith("adamw") else None,
        splits_by_decay=True,
        schedule=_schedule(arguments, count(state.get("max_steps"))),
        clip_norm=number(arguments.get("max_grad_norm")) or None,
        run=run,
        findings=(*source.findings, *_findings(arguments, state)),
    )


def _schedule(arguments: dict[str, Any], total: int | None) -> NamedSchedule:
    kind, warmup = arguments.get("lr_scheduler_type"), number(arguments.get("warmup_steps")) or 0
    if not isinstance(kind, str) or total is None:
        return NamedSchedule(per="step")
    # Before transformers 5 the fraction had an argument of its own.
    warmup = warmup if warmup >= 1 else math.ceil(total * (warmup or number(arguments.get("warmup_ratio")) or 0))
    extra = arguments.get("lr_scheduler_kwargs")
    settings = {str(key): number(each) for key, each in extra.items()} if isinstance(extra, dict) else {}
    given = {key: each for key, each in settings.items() if each is not None}
    given |= {"warmup": 0 if kind == "constant" else warmup, "steps": total}
    return NamedSchedule(kind, "step", given | {"learning_rate": number(arguments.get("learning_rate")) or 1.0})


def _findings(arguments: dict[str, Any], state: dict[str, Any]) -> Iterator[Finding]:
    if not arguments:
        detail = f"without {_ARGUMENTS} the folder does not say, so there is none; --clip-norm sets it"
        yield Finding("assumed", "clipping", f"{detail} (the Trainer's default is 1)")
    for key, consequence in _UNFOLLOWED.items():
        if arguments.get(key):
            yield Finding("approximated", key, f"the Trainer had it set; here {consequence}")
    if 1e-9 < (number(state.get("epoch")) or 0) % 1 < 1 - 1e-9:
        yield Finding("approximated", "data order", "the run stopped inside an epoch; here that epoch starts again")
