"""Turns --arch into a network, and fits a file's tensors to it."""

import contextlib
import re
from pathlib import Path

from msgspec.structs import replace

from crossckpt import formats
from crossckpt.arch.mlp import mlp_architecture
from crossckpt.containers.text import read_text
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError, MismatchError, UnreadableError, UnsupportedError, UsageError
from crossckpt.core.exchange import Architecture, Hints
from crossckpt.core.layers import TensorSpec
from crossckpt.formats.djl.records import dialect_of

_CHOICES = (
    "mlp:2,10,1, a .yaml, an nntrainer .ini, DJL's printed block in a text file, file.py:callable, "
    "hf:FOLDER or a checkpoint"
)


def is_torch_module(spec: str) -> bool:
    return re.search(r"\.py(:[^/\\]*)?$", spec) is not None


def is_nntrainer_ini(spec: str) -> bool:
    return spec.lower().endswith(".ini")


def resolve(spec: str, input_shape: tuple[int, ...] | None, source: Checkpoint | None = None) -> Architecture:
    """`source`, if it has been read already, supplies what the description leaves out."""
    dialect = dialect_of(source) if source else None
    recorded_shape = dialect.row_shape if dialect else None
    if re.match(r"\s*mlp\s*:", spec, re.IGNORECASE):
        return mlp_architecture(spec, input_shape, recorded_shape)
    if spec.startswith("hf:"):
        from crossckpt.arch.exported import hugging_face  # Imports torch.

        return hugging_face.load_architecture(spec, input_shape)
    if is_torch_module(spec):
        return _of_module(spec, input_shape, recorded_shape)
    if is_nntrainer_ini(spec):
        from crossckpt.formats.nntrainer import architecture

        return architecture.load_architecture(Path(spec), input_shape)
    path = formats.locate(Path(spec))
    if not path.exists():
        failure = UnreadableError if path.suffix else UsageError
        raise failure(f"--arch {spec}: found no such file. Expected {_CHOICES}.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    text = read_text(path) if path.is_file() else None
    if text is None and not is_yaml:
        return _of_checkpoint(path, input_shape)
    if text is None:
        raise UnreadableError(f"--arch {spec}: expected a text file of up to 4 MB, found something else.")
    if is_yaml or re.search(r"^layers:", text, re.MULTILINE):
        from crossckpt.containers.network_yaml.reader import read_network  # Imports yaml.

        return read_network(text, str(path), input_shape, recorded_shape)
    from crossckpt.arch.printed_block import printed_architecture

    return printed_architecture(text, str(path), dialect, input_shape)


def _of_module(spec: str, input_shape: tuple[int, ...] | None, recorded_shape: tuple[int, ...] | None) -> Architecture:
    from crossckpt.arch.torch_module import load_architecture  # Imports torch.

    try:
        return load_architecture(spec, input_shape or recorded_shape)
    except UnsupportedError as refusal:
        from crossckpt.arch import exported

        return exported.load_architecture(spec, input_shape or recorded_shape, refusal)
    except MismatchError:
        if recorded_shape and not input_shape:
            # On its own input, the module can be compared with the file tensor by tensor.
            with contextlib.suppress(CrossckptError):
                return load_architecture(spec, None)
        raise


def _of_checkpoint(path: Path, input_shape: tuple[int, ...] | None) -> Architecture:
    other = formats.of_source(path).reader().read(path, Hints())
    if other.network is None:
        raise UsageError(f"--arch {path}: expected a checkpoint with a network, found only tensors. Give {_CHOICES}.")
    network = other.network
    if input_shape:
        if len(network.inputs) != 1:
            raise UsageError(f"--input-shape describes one input, and {path} has {len(network.inputs)}. Leave it out.")
        network = replace(network, inputs=(replace(network.inputs[0], shape=input_shape),))
        network.shapes()
    return Architecture(
        network,
        {name: TensorSpec(tensor.shape, name in other.buffers) for name, tensor in other.tensors.items()},
        other.aliases,
        has_names=other.origin.format == "pytorch" or other.origin.has_module_names,
    )
