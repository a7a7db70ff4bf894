"""Typed access to configuration.json, with errors that name the place."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import msgspec

from crossckpt.core.errors import UnreadableError
from crossckpt.core.limits import LARGEST_FLOAT32
from crossckpt.formats.dl4j.archive import CURE

T = TypeVar("T")


class NotHandledError(Exception):
    """Names a sound part of a configuration that the reader cannot express. All of them are reported together."""


@dataclass(frozen=True)
class Conf:
    """One JSON object. As in DL4J, a null is the same as a missing key."""

    raw: dict[str, Any]
    place: str

    @property
    def java_class(self) -> str:
        return self.get("@class", str)

    def class_in(self, *packages: str) -> str:
        """The short name of one of DL4J's own classes. A user's class keeps its package, whatever it is called."""
        owner, _, name = self.java_class.rpartition(".")
        is_own = any(owner == package or owner.startswith(f"{package}.") for package in packages)
        return name if is_own else self.java_class

    def has(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        if not self.has(key):
            if default is None:
                raise self.invalid(f"expected the key {key!r}, found none")
            return default
        try:
            # Not strict, because Java writes NaN as a string.
            return msgspec.convert(self.raw[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.invalid(f"{key!r}: {error}") from None

    def number(
        self, key: str, default: float | None = None, low: float = -LARGEST_FLOAT32, high: float = LARGEST_FLOAT32
    ) -> float:
        value = self.get(key, float, default)
        if not (math.isfinite(value) and low <= value <= high):
            raise self.invalid(f"expected {key!r} to be a finite number in [{low:g}, {high:g}], found {value}")
        return value

    def ceiling(self, key: str) -> float:
        """An upper bound, for which Double.MAX_VALUE may mean none."""
        return min(self.number(key, high=math.inf), LARGEST_FLOAT32)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, int, default)
        if not least <= value < 2**63:
            raise self.invalid(f"expected {key!r} to be a whole number from {least}, found {value}")
        return value

    def counts(self, key: str, length: int, default: int | None = None, least: int = 1) -> tuple[int, ...]:
        values = self.get(key, list[int], None if default is None else [default] * length)
        if len(values) != length or not all(least <= value < 2**31 for value in values):
            raise self.invalid(f"expected {key!r} to be {length} whole numbers from {least}, found {values}")
        return tuple(values)

    def child(self, key: str) -> "Conf":
        return Conf(self._object(self.get(key, object), key), f"{self.place}.{key}")

    def optional_child(self, key: str) -> "Conf | None":
        return self.child(key) if self.has(key) else None

    def children(self, key: str) -> list["Conf"]:
        items = enumerate(self.get(key, list[Any], []))
        return [Conf(self._object(item, key), f"{self.place}.{key}[{index}]") for index, item in items]

    def invalid(self, problem: str) -> UnreadableError:
        return UnreadableError(f"{self.place}: {problem}. {CURE}")

    def _object(self, value: object, key: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self.invalid(f"expected an object in {key!r}, found {type(value).__name__}")
        return cast(dict[str, Any], value)
