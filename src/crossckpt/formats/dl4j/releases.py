"""Tells which release wrote a zip, since nothing in it names one."""

import enum
import re
from collections.abc import Iterator
from typing import Any

from crossckpt.core.errors import UsageError


class Release(enum.IntEnum):
    """Each stands for the releases up to the next, and is the first with what its comment says."""

    V0_5 = enum.auto()
    V0_6 = enum.auto()  # Loss classes, and saved batch norm statistics.
    V0_8 = enum.auto()  # From 0.7.2: activation classes, and the iteration count.
    V0_9 = enum.auto()  # Updater classes, and their state in blocks.
    ALPHA = enum.auto()  # Schedule and dropout classes.
    BETA = enum.auto()  # Types tagged by "@class".
    BETA2 = enum.auto()  # No state for a FrozenLayer, and no epsilon in the running variance.
    BETA3 = enum.auto()  # The gradient averaged before the updater, and today's depthwise layout.
    BETA4 = enum.auto()  # l1 and l2 before the updater.
    M1 = enum.auto()  # Today's 1-D convolution layout.


NAMES = {
    **dict.fromkeys(["0.4", "0.4.0", "0.5", "0.5.0"], Release.V0_5),
    **dict.fromkeys(["0.6", "0.6.0", "0.7", "0.7.0", "0.7.1"], Release.V0_6),
    **dict.fromkeys(["0.7.2", "0.8", "0.8.0"], Release.V0_8),
    **dict.fromkeys(["0.9", "0.9.0", "0.9.1"], Release.V0_9),
    "alpha": Release.ALPHA,
    "beta": Release.BETA,
    "beta2": Release.BETA2,
    "beta3": Release.BETA3,
    **dict.fromkeys(["beta4", "beta5", "beta6", "beta7"], Release.BETA4),
    **dict.fromkeys(["M1", "M1.1", "M2", "M2.1"], Release.M1),
}
_CONV1D = re.compile(r"org\.deeplearning4j\.nn\.conf\.layers\.Convolution1D(Layer)?")


def name_of(release: Release) -> str:
    """The newest of its names."""
    return [name for name, each in NAMES.items() if each == release][-1]


def release_of(configuration: dict[str, Any], source: str, named: str | None = None) -> Release:
    """The release that is `named`, or else the newest that can have written this configuration."""
    possible = possible_releases(configuration)
    if named is None:
        return possible[-1]
    release = {name.lower(): each for name, each in NAMES.items()}.get(named.lower().removeprefix("1.0.0-"))
    if release not in possible:
        fitting = ", ".join(name for name, each in NAMES.items() if each in possible)
        raise UsageError(f"{source}: expected a release that writes this JSON ({fitting}), found dl4j@{named}.")
    return release


def possible_releases(configuration: dict[str, Any]) -> list[Release]:
    """Oldest first."""
    if configuration.get("dataType") is not None:
        convolutions = convolutions_1d(configuration)
        if any("rnnDataFormat" not in each for each in convolutions):
            return [Release.BETA4]
        return [Release.BETA4, Release.M1]
    found = list(objects(configuration))
    keys = {key for each in found for key in each}
    if keys & {"regularization", "weightInitFn"}:
        return [Release.BETA4]
    if "legacyBatchScaledL2" in keys:
        return [Release.BETA3]
    if any(str(each.get("@class")).startswith("org.deeplearning4j.nn.conf.layers.") for each in found):
        return [Release.BETA, Release.BETA2]
    signs = {"idropout": Release.ALPHA, "iupdater": Release.V0_9, "activationFn": Release.V0_8, "lossFn": Release.V0_6}
    return [next((release for key, release in signs.items() if key in keys), Release.V0_5)]


def convolutions_1d(configuration: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in objects(configuration) if _CONV1D.fullmatch(str(each.get("@class")))]


def objects(root: object) -> Iterator[dict[str, Any]]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
        waiting += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
