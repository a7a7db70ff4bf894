"""From a layer's settings as typed, and the shape that it is fed, to its record."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from crossckpt.containers.network_yaml.kinds import KINDS, WINDOW_KEYS, Kind
from crossckpt.core import layers
from crossckpt.core.layers import Layer
from crossckpt.core.record import Size
from crossckpt.core.shapes import Shape, known, position

_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_LISTS = ("shape", "axes", "expects")


def build_layer(kind: Kind, typed: Mapping[str, Any], shape: Shape) -> Layer:
    """Raises ValueError, or msgspec's subclass of it, saying what is wrong."""
    settings = {key: scalars(value) for key, value in typed.items()}
    if missing := [key for key in kind.required if key not in settings]:
        raise ValueError(f"it needs {' and '.join(missing)}")
    for key in _LISTS:
        if isinstance(settings.get(key), str):
            settings[key] = [settings[key]]
    if "window" in kind.record.__struct_fields__:
        given = {key: settings.pop(key) for key in WINDOW_KEYS if key in settings}
        settings["window"] = _window(given, len(shape) - 1, is_pool=kind.record is layers.Pool)
    for record, key, spread in _PER_AXIS:
        if kind.record is record and key in settings:
            settings[key] = spread(settings[key], len(shape) - 1)
    if kind.record is layers.Recurrent:
        for key in settings.keys() & {"activation", "gate_activation"}:
            if key == "gate_activation" or settings[key] not in ("tanh", "relu"):
                settings[key] = _activation(key, settings[key])
    inferred = {key: size for key, size in inferred_sizes(kind.record, settings, shape).items() if size is not None}
    layer: Layer = msgspec.convert({**kind.defaults, **inferred, **settings, **kind.fixed}, kind.record, strict=False)
    if not all(math.isfinite(value) for value in msgspec.structs.astuple(layer) if isinstance(value, float)):
        raise ValueError("its settings must be finite numbers")
    return layer


def inferred_sizes(record: type[Layer], settings: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """The settings that follow from the layer's input. None where that does not fix the size."""
    if not shape:
        return {}
    if record is layers.BatchNorm:
        return {"channels": shape[position(shape, msgspec.convert(settings.get("axis", 1), int, strict=False))]}
    if record is layers.SelfAttention:
        features, heads = shape[-1], msgspec.convert(settings.get("heads", 1), Size, strict=False)
        head_size = features // heads if features and features % heads == 0 else None
        return {"in_features": features, "head_size": head_size, "out_features": features}
    by_record: dict[type, dict[str, Any]] = {
        layers.Dense: {"in_features": shape[-1]},
        layers.Conv: {"in_channels": shape[0]},
        layers.ConvTranspose: {"in_channels": shape[0]},
        layers.Recurrent: {"input_size": shape[-1]},
        layers.LayerNorm: {"shape": known(shape)},
    }
    return by_record.get(record, {})


def _activation(key: str, typed: Any) -> Any:
    """An activation inside another layer is typed as it is in the list: `sigmoid`, or `{leaky_relu: 0.1}`."""
    entry = typed if isinstance(typed, dict) else {str(typed): {}}
    word, value = next(iter(entry.items()), ("", {}))
    kind = KINDS.get(word)
    if len(entry) != 1 or kind is None or kind.record is not layers.Activation:
        raise ValueError(f"expected its {key} to be one such as `sigmoid` or `{{leaky_relu: 0.1}}`")
    settings: dict[Any, Any] = value if isinstance(value, dict) else {kind.main: value} if value else {}
    if settings.keys() - set(kind.keys):
        raise ValueError(f"expected the settings of {word} to be among {', '.join(kind.keys)}")
    return msgspec.to_builtins(build_layer(kind, settings, ()))


def scalars(value: Any) -> Any:
    if isinstance(value, list):
        return [scalars(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.lower().removeprefix("+")
    # JSON's rules for numbers apply from here on, and they have no bare point.
    text = f"0{text}" if text[:1] == "." and text[1:2].isdigit() else text
    return _BOOLEANS.get(text, text)


def _window(given: Mapping[str, Any], axes: int, *, is_pool: bool) -> dict[str, Any]:
    if "kernel" not in given:
        raise ValueError("it needs a kernel")
    if not 1 <= axes <= 3:
        raise ValueError(f"it works on channels and 1 to 3 more axes, and its input has {axes + 1} in all")
    stride, padding = given.get("stride", given["kernel"] if is_pool else 1), given.get("padding", 0)
    return {
        "kernel": _per_axis(given["kernel"], axes),
        "stride": _per_axis(stride, axes),
        "dilation": _per_axis(given.get("dilation", 1), axes),
        "padding": padding if padding == "same" else _pads(0 if padding == "valid" else padding, axes),
    }


def _per_axis(value: Any, axes: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * axes


def _pads(value: Any, axes: int) -> list[list[Any]]:
    return [_per_axis(each, 2) for each in _per_axis(value, axes)]


_PER_AXIS = (
    (layers.ZeroPad, "padding", _pads),
    (layers.Crop, "cropping", _pads),
    (layers.Upsample, "scale", _per_axis),
    (layers.ConvTranspose, "output_padding", _per_axis),
)
