"""Which keys an .ini may have, and which of nntrainer's features crossckpt refuses."""

from collections.abc import Iterator

from crossckpt.core.errors import UnreadableError, UnsupportedError
from crossckpt.formats.nntrainer.decode_layers import CODECS
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.precision import ONLY_FLOAT32, TENSOR_TYPES, types_of
from crossckpt.formats.nntrainer.section import Section, suggestion

# The keys that move memory or name a data type. Releases disagree on them.
MODEL_RELEASE_KEYS = [
    "memory_swap", "memory_swap_path", "memory_swap_lookahead", "fsu", "fsu_path", "fsu_lookahead", "model_tensor_type",
    "tensor_format", "loss_scale",
]  # fmt: skip
LAYER_RELEASE_KEYS = ["packed", "weight_dtype", "loss_scale", "engine", "print", "start_dimension", "end_dimension"]
OLD_STYLE_KEYS = ["optimizer", "learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon"]

_MODEL_KEYS = {
    "type", "batch_size", "epochs", "continue_train", "loss", "save_path", "save_best_path", "clip_grad_by_norm",
    "input_layers", "label_layers", "memory_optimization", *OLD_STYLE_KEYS, *MODEL_RELEASE_KEYS,
}  # fmt: skip
_LAYER_KEYS = {
    "type", "name", "input_layers", "input_shape", "activation", "flatten", "trainable", "distribute", "shared_from",
    "clip_grad_by_norm", *LAYER_RELEASE_KEYS,
}  # fmt: skip
# The one value of each key that is supported. With "", the key must be absent.
_ONLY = {
    "distribute": "false",
    "end_dimension": "3",
    "lora_rank": "",
    "normalization": "false",
    "return_attention_weight": "none",
    "standardization": "false",
    "start_dimension": "1",
    "tensor_format": "nchw",
}


def require_supported(ini: Ini) -> None:
    """Raises for a mistake in the keys, and else names everything that is not supported at once."""
    ini.model.require_known(_MODEL_KEYS)
    if not ini.layers:
        raise UnreadableError(f"{ini.title}: expected a section for each layer, found none. Is this the whole file?")
    for layer in ini.layers:
        if not layer.type:
            raise layer.error("type", "such as fully_connected")
        if layer.type in CODECS:
            layer.require_known({*_LAYER_KEYS, *CODECS[layer.type].keys.split()})
    if found := [f"  {each}" for section in [ini.model, *ini.layers] for each in _unsupported(section, ini)]:
        cure = "docs/nntrainer.md lists what can be read."
        raise UnsupportedError("\n".join([f"{ini.title} uses what crossckpt does not support. {cure}", *found]))


def _unsupported(section: Section, ini: Ini) -> Iterator[str]:
    if section is not ini.model and section.type not in CODECS:
        hint = suggestion(section.type, CODECS)
        yield f"{section.place('type')}: the layer type {section.type[:60]!r}. {hint}".strip()
        return
    for key, only in _ONLY.items():
        if section.word(key, only) != only:
            yield f"{section.place(key)}: {key} = {section.values[key][:60]}" + (f" (only {only} is)" if only else "")
    for key, known in [("model_tensor_type", TENSOR_TYPES), ("weight_dtype", ("fp32", "fp16"))]:
        if section.word(key, known[0]) not in known:
            yield f"{section.place(key)}: {key} = {section.values[key][:60]} (only FP32 and FP16 are)"
    if section.type in ONLY_FLOAT32 and "fp16" in types_of(ini, section):
        yield f"{section.place('type')}: a {section.type} in half precision"
    if section.type not in ("dropout", "multi_head_attention") and section.real("dropout_rate", 0.0):
        yield f"{section.place('dropout_rate')}: dropout inside a recurrent layer"
