"""What is installed, and where it can train."""

import platform
from dataclasses import dataclass
from importlib import metadata

from crossckpt._version import __version__
from crossckpt.core.errors import MachineError
from crossckpt.engine import cuda, runtime

_PACKAGES = ("numpy", "onnx", "torch")


@dataclass(frozen=True)
class Diagnosis:
    """wheels: each distribution that installs the `onnxruntime` package. obstacles: by device, what stops training."""

    versions: dict[str, str | None]
    wheels: dict[str, str]
    providers: list[str]
    conflict: str | None
    obstacles: dict[str, list[str]]


def diagnose() -> Diagnosis:
    wheels = _wheels()
    versions = {"crossckpt": __version__, "python": platform.python_version(), "onnxruntime": None}
    providers: list[str] = []
    try:
        versions["onnxruntime"], providers = runtime.version(), runtime.providers()
        runtime.require_training()
        obstacles = {"cpu": [], "cuda": cuda.missing()}
    except MachineError as error:
        obstacles = {"cpu": [str(error)], "cuda": [str(error)]}
    conflict = (
        f"These wheels share their files. Run 'pip uninstall {' '.join(wheels)}', and install crossckpt again."
        if len(wheels) > 1
        else None
    )
    return Diagnosis(versions | {name: _version(name) for name in _PACKAGES}, wheels, providers, conflict, obstacles)


def _wheels() -> dict[str, str]:
    named = (
        each for each in metadata.distributions() if "onnxruntime" in each.metadata.get_all("Name", [""])[0].lower()
    )
    # onnxruntime-extensions and its like have packages of their own.
    owners = (each for each in named if any(file.parts[0] == "onnxruntime" for file in each.files or ()))
    return dict(sorted((each.name, each.version) for each in owners))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
