"""Damages each checkpoint fixture, and converts what is left to a bundle.

    python -m tools.sweep_fixtures [--cuts 50] [--changes 200] [--seed 0] [PATTERN ...]

Each file is cut short at seeded places, and has single bytes changed. A case passes if it gives a result, or a clean
error with exit 1, 3 or 4 and no output. Where checksums cover the file, a result must be the undamaged file's.
"""

import argparse
import contextlib
import fnmatch
import multiprocessing
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import crossckpt

FIXTURES = Path(__file__).parent.parent / "fixtures"
MEMORY = 2 << 30
CPU_SECONDS = 10
_SOURCES = (".zip", ".params", ".bin", ".pt", ".onnx")


class HangError(BaseException):
    """Not an Exception, so that no reader can take it for damage."""


@dataclass(frozen=True)
class Target:
    """`file` is damaged and `source` is read, both in a copy of `folder`. `arch` is a file there too."""

    folder: Path
    file: str
    source: str
    arch: str | None = None

    @property
    def name(self) -> str:
        return (self.folder / self.file).relative_to(FIXTURES).as_posix()

    @property
    def has_checksums(self) -> bool:
        in_bundle = self.folder.suffix == ".crossckpt" and self.file != "manifest.json"
        return in_bundle or self.file.endswith((".zip", ".pt"))

    @property
    def may_ask_for_arch(self) -> bool:
        """Exit 2 is right for a printed block with an unknown lambda, and for a .bin that is only bare bytes."""
        return self.file in ("block.txt", "headerless_mlp.bin")


def targets() -> Iterator[Target]:
    """Each checkpoint, and each companion that its reader or --arch would open."""
    for path in sorted(each for each in FIXTURES.rglob("*") if each.is_file()):
        folder, name = path.parent, path.name
        ini = next((each.name for each in sorted(folder.glob("m*.ini"))), None)
        if folder.suffix == ".crossckpt":
            yield Target(folder, name, ".")
        elif path.suffix in _SOURCES:
            yield Target(folder, name, name, None if path.with_suffix(".ini").exists() else ini)
        elif path.suffix == ".ini":
            if path.with_suffix(".bin").exists():
                yield Target(folder, name, f"{path.stem}.bin")
            elif weights := sorted(folder.glob("*.bin")):
                yield Target(folder, name, weights[0].name, name)
        elif name.endswith(".sidecar.safetensors"):
            yield Target(folder, name, name.replace(".sidecar.safetensors", ".params"))
        elif name == "block.txt":
            yield Target(folder, name, "model-0000.params", name)
        elif path.suffix == ".py" and path.with_suffix(".pt").exists():
            yield Target(folder, name, f"{path.stem}.pt")


def damaged(content: bytes, cuts: int, changes: int, seed: str) -> Iterator[tuple[str, bytes]]:
    """Half of the changes flip one bit, which keeps text readable and lengths plausible."""
    draw = random.Random(seed)
    for end in draw.sample(range(len(content)), min(cuts, len(content))):
        yield f"cut at {end}", content[:end]
    for number in range(changes):
        at = draw.randrange(len(content))
        value = content[at] ^ (draw.randrange(1, 256) if number % 2 else 1 << draw.randrange(8))
        yield f"byte {at} = {value}", content[:at] + bytes([value]) + content[at + 1 :]


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))


@contextlib.contextmanager
def deadline() -> Iterator[None]:
    """It counts CPU time, so a busy machine fails no case."""

    def give_up(*_: object) -> None:
        raise HangError

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def converted(source: Path, arch: Path | None, out: Path) -> int | dict[str, bytes]:
    """The exit code of a clean error, or the bundle's files. Anything else raises. `out` is an empty folder."""
    bundle = out / "m.crossckpt"
    try:
        with deadline(), warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            crossckpt.save(crossckpt.load(source, arch=arch and str(arch)), bundle)
        return {each.name: each.read_bytes() for each in bundle.iterdir()}
    except crossckpt.CrossckptError as error:
        if left := [each.name for each in out.iterdir()]:
            raise AssertionError(f"left {left} behind") from error
        return error.exit_code
    finally:
        shutil.rmtree(bundle, ignore_errors=True)


def fault_of(error: BaseException) -> str:
    """The exception's type, and the last line of crossckpt that it passed."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "/crossckpt/" in each.filename]
    place = f"{frames[-1].filename.rpartition('/crossckpt/')[2]}:{frames[-1].lineno}" if frames else "the sweep"
    return f"{type(error).__name__} in {place}"


def _cases(target: Target, cuts: int, changes: int, seed: int) -> Iterator[tuple[str, str]]:
    """Each case's outcome, and for a fault its details."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, target.folder.name), Path(scratch, "out")
        shutil.copytree(target.folder, folder)
        out.mkdir()
        if target.file == "block.txt":
            (folder / "model-0000.sidecar.safetensors").unlink()
        file, arguments = folder / target.file, (folder / target.source, target.arch and folder / target.arch, out)
        sound = converted(*arguments)
        for change, content in damaged(file.read_bytes(), cuts, changes, f"{seed} {target.name}"):
            file.unlink()  # An earlier case may still have it mapped.
            file.write_bytes(content)
            try:
                outcome = converted(*arguments)
            except (Exception, HangError) as error:
                yield "fault", f"{change}: {fault_of(error)}: {str(error)[:200]!r}"
                continue
            if isinstance(outcome, int):
                is_clean = outcome in (1, 3, 4, sound) or (outcome == 2 and target.may_ask_for_arch)
                yield (f"exit {outcome}", "") if is_clean else ("fault", f"{change}: exit {outcome}")
            elif outcome == sound:
                yield "same result", ""
            else:
                yield ("fault", f"{change}: unnoticed") if target.has_checksums else ("other result", "")


def _sweep_in_child(pipe: Connection, target: Target, cuts: int, changes: int, seed: int) -> None:
    cap_memory()
    pipe.send(list(_cases(target, cuts, changes, seed)))


def sweep(target: Target, cuts: int, changes: int, seed: int) -> list[tuple[str, str]]:
    """In a fork, so that a crash in native code is a fault like any other."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_sweep_in_child, args=(sender, target, cuts, changes, seed)
    )
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return [("fault", "the process died")]
    finally:
        child.join()


def _warm_up(chosen: Sequence[Target]) -> None:
    """Imports the readers and the writer once, and not in each fork."""
    with tempfile.TemporaryDirectory() as out:
        for target in {Path(each.file).suffix: each for each in chosen}.values():
            converted(target.folder / target.source, target.arch and target.folder / target.arch, Path(out))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of paths under fixtures/")
    for name, default in (("cuts", 50), ("changes", 200), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    chosen = [each for each in targets() if any(fnmatch.fnmatch(each.name, one) for one in options.patterns)]
    _warm_up(chosen)
    counts = Counter[str]()
    for target in chosen:
        cases = sweep(target, options.cuts, options.changes, options.seed)
        counts.update(outcome for outcome, _ in cases)
        print(target.name, len(cases), file=sys.stderr)
        for _, detail in (each for each in cases if each[0] == "fault"):
            print(f"{target.name}, {detail}", flush=True)
    summary = ", ".join(f"{outcome} {count}" for outcome, count in sorted(counts.items()))
    print(f"{len(chosen)} files, {counts.total()} cases: {summary}")
    return 1 if counts["fault"] or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
