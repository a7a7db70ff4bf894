"""Starting values for new tensors."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from crossckpt.core import layers
from crossckpt.core.errors import UsageError
from crossckpt.core.tensor import Array, DType, Tensor, numpy_dtype

# The variance is gain / (share * fan in + (1 - share) * fan out).
_SCALED = {"xavier": (1, 0.5), "he": (2, 1), "lecun": (1, 1)}
_ARGUMENTS = {
    **dict.fromkeys([*_SCALED, *(f"{name}-uniform" for name in _SCALED), "pytorch", "orthogonal", "zeros"], ()),
    "normal": ("MEAN", "STD"),
    "uniform": ("LOW", "HIGH"),
    "constant": ("VALUE",),
}
_SYNONYMS = {"glorot": "xavier", "kaiming": "he", "relu": "he", "zero": "zeros"}


@dataclass(frozen=True)
class Initializer:
    scheme: str = "xavier"
    arguments: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Initializer":
        name, _, rest = text.strip().lower().replace("_", "-").partition(":")
        stem, dash, tail = name.strip().removesuffix("-normal").partition("-")
        name = _SYNONYMS.get(stem, stem) + dash + tail
        try:
            arguments = tuple(map(float, rest.split(","))) if rest else ()
        except ValueError:
            arguments = (math.nan,)
        fits = name in _ARGUMENTS and len(arguments) == len(_ARGUMENTS[name]) and all(map(math.isfinite, arguments))
        if not fits or (name == "normal" and arguments[1] < 0) or (name == "uniform" and arguments[0] > arguments[1]):
            choices = ", ".join(f"{key}:{','.join(words)}".rstrip(":") for key, words in _ARGUMENTS.items())
            raise UsageError(f"Expected an initializer among {choices}; found {text!r}.")
        return cls(name, arguments)

    def tensor(self, layer: layers.Layer, role: str, name: str, dtype: DType, seed: int) -> Tensor:
        """Seeded by the tensor's name too, so that one layer's values do not depend on what else is edited."""
        shape = layer.tensor_specs()[role].shape
        if role == "num_batches_tracked":
            return Tensor.zeros(shape, "int64")

        def load() -> Array:
            fixed = _fixed_value(layer, role)
            random = np.random.default_rng([seed, xxhash.xxh64_intdigest(name.encode())])
            values = self._draw(random, shape, *_fans(layer, shape)) if fixed is None else np.full(shape, fixed)
            return values.astype(numpy_dtype(dtype))

        return Tensor(shape, dtype, load)

    def _draw(self, random: np.random.Generator, shape: tuple[int, ...], fan_in: int, fan_out: int) -> Array:
        match self.scheme:
            case "zeros" | "constant":
                return np.full(shape, sum(self.arguments))
            case "normal":
                return random.normal(self.arguments[0], self.arguments[1], shape)
            case "uniform":
                return random.uniform(self.arguments[0], self.arguments[1], shape)
            case "pytorch":
                return random.uniform(-1, 1, shape) / math.sqrt(fan_in)
            case "orthogonal":
                rows, columns = shape[0], math.prod(shape[1:])
                basis, triangle = np.linalg.qr(random.normal(size=(max(rows, columns), min(rows, columns))))
                basis *= np.sign(np.diag(triangle))
                return (basis if rows >= columns else basis.T).reshape(shape)
        gain, share = _SCALED[self.scheme.removesuffix("-uniform")]
        deviation = math.sqrt(gain / (share * fan_in + (1 - share) * fan_out))
        if self.scheme.endswith("-uniform"):
            return random.uniform(-1, 1, shape) * deviation * math.sqrt(3)
        return random.normal(0, deviation, shape)


def _fixed_value(layer: layers.Layer, role: str) -> float | None:
    if isinstance(layer, layers.BatchNorm | layers.LayerNorm):
        return float(role in ("weight", "running_var"))
    if isinstance(layer, layers.PRelu):
        return 0.25
    return 0.0 if "bias" in role or "peephole" in role else None


def _fans(layer: layers.Layer, shape: tuple[int, ...]) -> tuple[int, int]:
    outputs, inputs = (size * math.prod(shape[2:]) for size in shape[:2])
    return (outputs, inputs) if isinstance(layer, layers.ConvTranspose | layers.Embedding) else (inputs, outputs)
