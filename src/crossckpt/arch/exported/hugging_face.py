"""`--arch hf:FOLDER`: a model of the transformers package, built from the folder's config.json and nothing else."""

import contextlib
import dataclasses
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from crossckpt.arch.exported import exporting
from crossckpt.arch.exported.conversion import exported_architecture
from crossckpt.arch.exported.hugging_face_losses import own_objective
from crossckpt.arch.exported.subject import Argument, Subject
from crossckpt.containers.text import read_text
from crossckpt.core.errors import MachineError, UnreadableError, UnsupportedError, UsageError
from crossckpt.core.exchange import Architecture
from crossckpt.graph.exported.stored import first_line

_LENGTH, _TARGET_LENGTH = 7, 5
# With these, transformers would fetch a model, or load code or kernels that the file names.
_REFUSED = ("backbone", "quantization_config", "use_pretrained_backbone")
_IGNORED = (
    "auto_map", "custom_pipelines", "dtype", "torch_dtype", "gradient_checkpointing", "torchscript", "return_dict",
)  # fmt: skip
_RESULTS = ("logits", "start_logits", "end_logits")


def load_architecture(spec: str, input_shape: tuple[int, ...] | None) -> Architecture:
    with exporting(spec), contextlib.redirect_stdout(sys.stderr):
        model = built_model(spec).train()
        arguments = _arguments(model, input_shape, spec)

        def call(inputs: Sequence[Tensor], **more: Tensor) -> dict[str, Tensor]:
            result = model(**{each.name: x for each, x in zip(arguments, inputs, strict=True)}, **more)
            wanted = [key for key in (*_RESULTS, "loss") if key in result] or ["last_hidden_state", "pooler_output"]
            return {key: result[key] for key in wanted if key in result}

        subject = Subject(model, call)
        architecture = exported_architecture(subject, arguments, f"  {type(model).__name__}: a model of transformers")
        objective, weighting, findings = own_objective(model, call, arguments)
    return dataclasses.replace(
        architecture, objective=objective, weighting=weighting, findings=(*architecture.findings, *findings)
    )


def built_model(spec: str) -> Any:
    folder = Path(spec.partition(":")[2])
    path = folder if folder.is_file() else folder / "config.json"
    return _build(_read_config(path, spec), path, spec)


def _read_config(path: Path, spec: str) -> dict[str, Any]:
    if not path.is_file():
        raise UnreadableError(
            f"--arch {spec}: expected a folder with a config.json, found none at {path}. Nothing is downloaded: give "
            "the folder that save_pretrained or the Trainer wrote."
        )

    def without_code(entries: dict[str, Any]) -> dict[str, Any]:
        if refused := [key for key in _REFUSED if entries.get(key)]:
            raise UnsupportedError(
                f"{path}: a model with {refused[0]!r} is not supported. Use --arch file.py:callable."
            )
        return {key: each for key, each in entries.items() if key not in _IGNORED and "_implementation" not in key}

    try:
        settings = json.loads(read_text(path) or "", object_hook=without_code)
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{path}: expected JSON, found something else ({error}). Copy it again.") from error
    classes = settings.get("architectures") if isinstance(settings, dict) else None
    if not (isinstance(classes, list) and classes and isinstance(classes[0], str)):
        raise UnreadableError(f'{path}: expected the model\'s class in "architectures", found none. Add it there.')
    return dict(settings)


def _build(settings: dict[str, Any], path: Path, spec: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise MachineError(f"--arch {spec} needs the package transformers. Install crossckpt[transformers].") from error
    name = settings["architectures"][0]
    model_class: Any = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise UnsupportedError(
            f"{path}: expected a model class of transformers {transformers.__version__}, found {name!r}. Code that "
            "comes with a model is never run; if you trust it, build the model in --arch file.py:callable."
        )
    try:
        config = model_class.config_class.from_dict(settings, attn_implementation="eager")  # type: ignore[union-attr]
        config.use_cache = False
        return model_class(config)
    except Exception as error:
        raise UnreadableError(f"{path}: {name} cannot be built from it ({first_line(error)}). Check it.") from error


def _arguments(model: Any, input_shape: tuple[int, ...] | None, spec: str) -> list[Argument]:
    config, taken, main = model.config, inspect.signature(model.forward).parameters, model.main_input_name
    if main != "input_ids":
        size = getattr(config, "image_size", 224) if main == "pixel_values" else None
        sizes = size if isinstance(size, list | tuple) else (size, size)
        if not (input_shape or size):
            raise UsageError(
                f"--arch {spec}: the shape of {main} is needed. Pass --input-shape, without the batch axis."
            )
        arguments = [Argument(main, input_shape or (getattr(config, "num_channels", 3), *sizes))]
    else:
        if input_shape and len(input_shape) != 1:
            raise UsageError(
                f"--input-shape: expected one number, the length of a row of tokens, found {list(input_shape)}."
            )
        # The length stays free, so a short one serves, and the check is quick.
        shape = (min(_LENGTH, getattr(config, "max_position_embeddings", None) or _LENGTH),)
        arguments = [Argument(main, shape, "index")]
        if "attention_mask" in taken:
            arguments.append(Argument("attention_mask", shape, "index", limit=2, default=1))
        if "token_type_ids" in taken and getattr(config, "type_vocab_size", 0) > 1:
            arguments.append(Argument("token_type_ids", shape, "index", default=0))
    if getattr(config, "is_encoder_decoder", False) and not type(model).__name__.endswith(
        ("Classification", "Answering")
    ):
        arguments.append(Argument("decoder_input_ids", (_TARGET_LENGTH,), "index"))
    return arguments
