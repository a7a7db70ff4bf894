"""Which tensors nntrainer 0.6 stores in half precision. Moments are always float32."""

from typing import Literal

from crossckpt.formats.nntrainer.assembly import Stored
from crossckpt.formats.nntrainer.ini import Ini
from crossckpt.formats.nntrainer.section import Section

TENSOR_TYPES = ("fp32-fp32", "fp16-fp32", "fp16-fp16", "fp32-fp16")
# These create float32 weights whatever they are asked for, and then mix the types.
ONLY_FLOAT32 = ("conv1d", "gru", "rnn")


def types_of(ini: Ini, layer: Section) -> tuple[str, str]:
    """Those of the layer's weights and of its activations."""
    weights, _, activations = ini.model.word("model_tensor_type", TENSOR_TYPES[0]).partition("-")
    return layer.word("weight_dtype", weights) if layer.flag("packed", True) else activations, activations


def dtype_of(ini: Ini, stored: Stored) -> Literal["float16", "float32"]:
    weights, activations = types_of(ini, stored.section)
    own = activations if stored.is_bias and stored.section.type == "fully_connected" else weights
    return "float16" if own == "fp16" else "float32"


def uses_half(ini: Ini) -> bool:
    return any("fp16" in types_of(ini, layer) for layer in ini.layers)
