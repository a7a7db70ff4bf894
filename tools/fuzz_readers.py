"""Fuzzes crossckpt's own parsers with atheris, starting from the fixtures.

    python -m tools.fuzz_readers KIND FOLDER [-max_total_time=600 and libFuzzer's other flags]
    python -m tools.fuzz_readers KIND FOLDER extremes               # each numeric setting, at each of a few extremes
    python -m tools.fuzz_readers KIND FOLDER FOLDER/faults/NAME     # replays one input, with its traceback

KIND is dl4j, djl, ini, manifest or pickle. An input is the number of a fixture's part, in two bytes, and that part's
new content. The part is put in a sound zip or safetensors file, or checksums would hide the parser. Fuzzing goes on
after a fault, and keeps one input for each kind of fault.
"""

import atexit
import contextlib
import functools
import json
import random
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["crossckpt.formats", "crossckpt.core"]):
    import crossckpt.formats.bundle.reader
    import crossckpt.formats.djl.reader
    import crossckpt.formats.dl4j.reader
    import crossckpt.formats.nntrainer.reader
    import crossckpt.formats.pytorch.reader

from tools.sweep_fixtures import FIXTURES, HangError, cap_memory, converted, fault_of

_VALUE = re.compile(rb'(?<=[:=,\[]) *("[^"]*"(?! *:)|\[[^][{}]*\]|\{[^{}]*\}|[-+\w.]+)')
_KEY = re.compile(rb'(\w+)"? *[:=] *$')
_OWNER_OR_NUMBER = re.compile(
    rb'(?:class|[Tt]ype)"? *[:=] *"?([A-Za-z][\w.$]*)|(\w+)"? *[:=][ \n[]*(-?[0-9][-+.0-9eE]*)'
)
_EXTREMES = (b"0", b"-1", b"2000000000", b"1e300")
_EDGES = b"0 1 -1 2 3 7 0.5 1e-45 1e39 1e308 65536 2147483647 9999999999 18446744073709551616 null true false".split()
_EDGES += [b'""', b'"NaN"', b"[]", b"{}", b"[0]", b"[[]]", b"[null]", b"[1,1,1,1]"]


@dataclass(frozen=True)
class Part:
    """`place` writes a source with other content for this part into a folder, and returns its path."""

    content: bytes
    place: Callable[[Path, bytes], Path]


def _entries(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _in_zip(entries: dict[str, bytes], name: str, folder: Path, content: bytes) -> Path:
    with zipfile.ZipFile(folder / "m.zip", "w") as archive:
        for each in (entries | {name: content}).items():
            archive.writestr(*each)
    return folder / "m.zip"


def _in_file(name: str, source: Path | None, folder: Path, content: bytes) -> Path:
    (folder / name).write_bytes(content)
    return Path(shutil.copy(source, folder / f"m{source.suffix}")) if source else folder / name


def _in_sidecar(header: dict, tensors: bytes, params: Path, folder: Path, content: bytes) -> Path:
    metadata = header["__metadata__"] | {"description": content.decode(errors="replace")}
    text = json.dumps(header | {"__metadata__": metadata}).encode()
    return _in_file("m.sidecar.safetensors", params, folder, len(text).to_bytes(8, "little") + text + tensors)


def _dl4j_parts() -> Iterator[Part]:
    for number, path in enumerate(sorted(FIXTURES.glob("dl4j*/*/model.zip"))):
        entries = _entries(path)
        for name, content in entries.items():
            # The flat vectors are all alike.
            if name in ("configuration.json", "normalizer.bin") or number % 20 == 0:
                yield Part(content, functools.partial(_in_zip, entries, name))


def _djl_parts() -> Iterator[Part]:
    for path in sorted(FIXTURES.glob("djl/*/*.params")):
        yield Part(path.read_bytes(), functools.partial(_in_file, "m.params", None))
        if (sidecar := path.with_suffix(".sidecar.safetensors")).exists():
            content = sidecar.read_bytes()
            end = 8 + int.from_bytes(content[:8], "little")
            header = json.loads(content[8:end])
            place = functools.partial(_in_sidecar, header, content[end:], path)
            yield Part(header["__metadata__"]["description"].encode(), place)


def _ini_parts() -> Iterator[Part]:
    for path in sorted(FIXTURES.glob("nntrainer/**/*.ini")):
        for weights in sorted(path.parent.glob("*.bin"))[-1:]:
            yield Part(path.read_bytes(), functools.partial(_in_file, "m.ini", weights))


def _in_bundle(bundle: Path, folder: Path, content: bytes) -> Path:
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    return _in_file("manifest.json", None, folder, content).parent


def _written(suffix: str) -> Iterator[Path]:
    """Some of DL4J's runs, which have the most kinds of layers and rules, in another format."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for path in sorted(FIXTURES.glob("dl4j/*/model.zip"))[::8]:
        with contextlib.suppress(crossckpt.UnsupportedError):
            crossckpt.convert(path, target := folder / f"{path.parent.name}{suffix}")
            yield target


def _manifest_parts() -> Iterator[Part]:
    for bundle in _written(".crossckpt"):
        manifest = json.loads((bundle / "manifest.json").read_bytes())
        manifest["origin"]["settings"] = {}  # Most of the text, and only a writer reads it.
        yield Part(json.dumps(manifest).encode(), functools.partial(_in_bundle, bundle))


def _pickle_parts() -> Iterator[Part]:
    import torch

    for path in _written(".pt"):
        # Without crossckpt's own entry, the file is read as any other is.
        saved = torch.load(path, weights_only=True)
        torch.save({key: value for key, value in saved.items() if key != "crossckpt"}, path)
        entries = _entries(path)
        name = next(each for each in entries if each.endswith("data.pkl"))
        yield Part(entries[name], functools.partial(_in_zip, entries, name))


class Fuzzer:
    def __init__(self, parts: list[Part], faults: Path, scratch: Path) -> None:
        self._parts, self._faults, self._scratch = parts, faults, scratch
        values: dict[bytes, set[bytes]] = {}
        for part in parts:
            for match in _VALUE.finditer(part.content):
                values.setdefault(self._key_of(match), set()).add(match[1])
        self._values = {key: sorted(each) for key, each in values.items()}
        self._lines = sorted({line for part in parts for line in part.content.splitlines(keepends=True)})

    def mutate(self, data: bytes, most: int, seed: int) -> bytes:
        """Changed bytes seldom leave JSON valid, so most changes to text swap a whole value or line."""
        draw, head, content = random.Random(seed), data[:2], data[2:]
        matches = list(_VALUE.finditer(content)) if content.isascii() else []
        if not matches or draw.random() < 0.15:
            return head + atheris.Mutate(content, most - 2)
        if content.count(b"\n") > 2 and draw.random() < 0.25:
            lines = content.splitlines(keepends=True)
            at = draw.randrange(len(lines))
            lines[at : at + draw.randrange(2)] = draw.sample(self._lines, draw.randrange(2))
            return (head + b"".join(lines))[:most]
        match = draw.choice(matches)
        value = draw.choice(draw.choice([_EDGES, self._values.get(self._key_of(match), _EDGES)]))
        return (head + content[: match.start(1)] + value + content[match.end(1) :])[:most]

    def convert(self, data: bytes) -> None:
        folder, out = self._scratch / "in", self._scratch / "out"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        out.mkdir(exist_ok=True)
        part = self._parts[int.from_bytes(data[:2], "big") % len(self._parts)]
        converted(part.place(folder, data[2:]), None, out)

    def test(self, data: bytes) -> None:
        try:
            self.convert(data)
        except (Exception, HangError) as error:
            if not (kept := self._faults / re.sub(r"\W+", "-", fault_of(error))).exists():
                kept.write_bytes(data)
                print(f"fault: {kept}: {str(error)[:200]!r}", flush=True)

    def try_extremes(self) -> None:
        """Chance seldom puts a huge count in the one place that loops over it."""
        seen = set()
        for number, part in enumerate(self._parts):
            owner = b""
            for match in _OWNER_OR_NUMBER.finditer(part.content):
                owner = match[1] or owner
                if match[2] and (setting := (owner, match[2])) not in seen:
                    seen.add(setting)
                    before, after = part.content[: match.start(3)], part.content[match.end(3) :]
                    for value in _EXTREMES:
                        self.test(number.to_bytes(2, "big") + before + value + after)
        print(f"{len(seen)} settings tried")

    @staticmethod
    def _key_of(match: re.Match[bytes]) -> bytes:
        key = _KEY.search(match.string, max(match.start() - 40, 0), match.start(1))
        return key[1] if key else b""


def main(kind: str, folder: str, *flags: str) -> None:
    kinds = {
        "dl4j": _dl4j_parts,
        "djl": _djl_parts,
        "ini": _ini_parts,
        "manifest": _manifest_parts,
        "pickle": _pickle_parts,
    }
    parts = list(kinds[kind]())
    corpus, faults = Path(folder, "corpus"), Path(folder, "faults")
    for each in (corpus, faults):
        each.mkdir(parents=True, exist_ok=True)
    fuzzer = Fuzzer(parts, faults, Path(tempfile.mkdtemp(dir=folder)))
    cap_memory()
    if flags == ("extremes",):
        return fuzzer.try_extremes()
    if flags and not flags[0].startswith("-"):
        return fuzzer.convert(Path(flags[0]).read_bytes())
    for number, part in enumerate(parts):
        (corpus / f"seed-{number}").write_bytes(number.to_bytes(2, "big") + part.content)
    arguments = [sys.argv[0], str(corpus), "-print_final_stats=1", f"-artifact_prefix={faults}/", *flags]
    atheris.Setup(arguments, fuzzer.test, custom_mutator=fuzzer.mutate)
    return atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
