"""Says what a file is when it is not a checkpoint, and what to do about it."""

import re
from pathlib import Path

from crossckpt.core.errors import UnreadableError
from crossckpt.core.files import first_bytes, map_file, zip_names

_VIA_ONNX = "Export the model to ONNX, and convert that file"
_UNPACK = "Unpack it, and name the checkpoint inside"
_COPY = "Check that it is the right file and was copied whole"
_SAMEDIFF = "a SameDiff graph. Of DL4J's models, only a MultiLayerNetwork or a ComputationGraph can be read"
_WORD_VECTORS = "word vectors, which have no network. Put them in an embedding layer, and save that model"

# No checkpoint starts like this, whatever its name.
_SIGNATURES = {
    rb"\Z": "an empty file. The save or the copy failed, perhaps on a full disk: make it again",
    rb"\x89HDF\r\n\x1a\n": f"an HDF5 file, such as a Keras .h5. {_VIA_ONNX}",
    rb"GGUF[\x01-\x09]\0\0\0": "a GGUF file, which is for inference only. Use the checkpoint that it was made from",
    rb".\0\0\0TFL3": "a TensorFlow Lite model. Export the original model to ONNX, and convert that file",
    rb"SDNB\0\0\0": _SAMEDIFF,
    rb"[0-9]{2,9} [0-9]{2,4}\r?\n": _WORD_VECTORS,
    rb"\x93NUMPY": "a single NumPy array. If it is training data, pass it with --data",
    rb"\0\x05\x16\x07\0\x02": "the attributes that macOS keeps beside a file. Name the file without the ._ in front",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|\xfd7zXZ\0|BZh[1-9]1AY": f"a compressed archive. {_UNPACK}",
}
# A bare run of numbers might start like this, so these only explain a file that no reader takes.
_RESEMBLANCES = {
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd": f"a compressed archive. {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x80[\x02-\x05]": "a pickle that torch.save did not write. Save the model's state_dict with torch.save",
    rb"\xac\xed\0\x05": "a serialized Java object. Save the model with ModelSerializer, or with DJL's model.save",
    rb"\0{64}": f"only zeros at its start, as an unfinished download has. {_COPY}",
    rb"\s*[{\[]\s*\"": "JSON text. Name the file that holds the weights, or its folder",
}
# By the name of an entry of a zip or a folder.
_CONTENTS = {
    r".*\.(fb|sdnb)|trainingConfig\.json": _SAMEDIFF,
    r"syn0\.(txt|bin)": _WORD_VECTORS,
    r"model\.weights\.h5": f"a Keras model. {_VIA_ONNX}",
    r"saved_model\.pb|.*\.data-\d+-of-\d+": f"a TensorFlow model. {_VIA_ONNX}",
    r".*\.npy": "NumPy arrays. If they are training data, pass them with --data",
}
_CHECKPOINT = re.compile(r"[^.].*\.(crossckpt|zip|pt|pth|ckpt|params|bin|onnx|safetensors)")


def refuse_wrong_file(path: Path) -> None:
    """Raises for what is certainly no checkpoint, before a reader takes it by its name or by --from."""
    if not path.is_dir() and (found := _matching(_SIGNATURES, map_file(path)[:512])):
        raise UnreadableError(f"{path}: expected a checkpoint, found {found}.")


def describe(path: Path) -> str:
    """What was found and what to do, for a file or folder that no reader takes."""
    if path.is_dir():
        return _describe_folder(sorted(each.name for each in path.iterdir()))
    start = first_bytes(path, 512)
    if start.startswith(b"PK"):
        return _describe_zip([name for name in zip_names(path) if not name.startswith("__MACOSX/")])
    unknown = f"a file that starts with {start[:16]!r}. {_COPY}, or name its format with --from"
    return _matching(_RESEMBLANCES, start) or unknown


def _describe_folder(names: list[str]) -> str:
    if {"configuration.json", "coefficients.bin"} <= set(names):
        return "an unpacked DL4J zip. Name the zip itself, or zip this folder again"
    if inside := list(filter(_CHECKPOINT.fullmatch, names)):
        return f"a folder that holds {_listed(inside)}. Name one checkpoint in it"
    return _by_contents(names) or "a folder that holds none. Check the path"


def _describe_zip(entries: list[str]) -> str:
    if not entries:
        return f"a zip that is empty, damaged or cut short. {_COPY}"
    names = [name.rpartition("/")[2] for name in entries if not name.endswith("/")]
    if found := _by_contents(names):
        return f"a zip of {found}"
    if inside := list(filter(_CHECKPOINT.fullmatch, names)):
        return f"a zip that holds {_listed(inside)}. {_UNPACK}"
    return f"a zip of other things ({_listed(entries)}). {_COPY}"


def _by_contents(names: list[str]) -> str | None:
    return next((found for mark, found in _CONTENTS.items() if any(re.fullmatch(mark, each) for each in names)), None)


def _matching(table: dict[bytes, str], start: bytes) -> str | None:
    return next((found for pattern, found in table.items() if re.match(pattern, start, re.DOTALL)), None)


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:4]) + ", …" * (len(names) > 4)
