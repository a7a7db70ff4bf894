"""The only place where crossckpt runs code that it was given."""

import contextlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from crossckpt.core.errors import MachineError, UnreadableError, UsageError

_MODULE_NAME = "crossckpt_arch"


@contextlib.contextmanager
def built_module(spec: str) -> Iterator[nn.Module]:
    """The module that `file.py:callable` returns. Its file's neighbours can be imported while the context lasts."""
    file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    path = Path(file)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UnreadableError(f"--arch {spec}: cannot read {path} ({error.strerror}). Check the path.") from error
    # What the file prints must not end up in the output of --json.
    with _importable(path) as script, contextlib.redirect_stdout(sys.stderr):
        with _blaming(spec, "running the file", 'Put its training code under `if __name__ == "__main__":`'):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(script))
        factory = getattr(script, name, None)
        if not callable(factory):
            own = [key for key, each in vars(script).items() if getattr(each, "__module__", None) == _MODULE_NAME]
            raise UsageError(
                f"--arch {spec}: expected the name of a class or function after the colon, found {name or 'none'!r}. "
                f"The file defines: {', '.join(own) or 'none'}."
            )
        with _blaming(spec, f"calling {name}()", "Name a class or function that needs no arguments"):
            module = factory if isinstance(factory, nn.Module) else factory()
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"--arch {spec}: expected {name}() to return a torch module, found {type(module).__name__}."
            )
        yield module


def describe_failure(error: BaseException, spec: str) -> str:
    """The error's first line, and the last place in the user's file that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if spec.startswith(frame.filename)]
    message = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {message}" + (f", at line {lines[-1]}" if lines else "")


@contextlib.contextmanager
def _blaming(spec: str, activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MachineError(f"--arch {spec}: {activity} needs the package {error.name!r}. Install it.") from error
    except SyntaxError as error:
        raise UnreadableError(f"--arch {spec}: expected Python source, found a syntax error ({error}).") from error
    except (Exception, SystemExit) as error:
        raise UsageError(f"--arch {spec}: {activity} failed with {describe_failure(error, spec)}. {remedy}.") from error


@contextlib.contextmanager
def _importable(path: Path) -> Iterator[types.ModuleType]:
    folder, known, arguments = path.resolve().parent, set(sys.modules), sys.argv
    script = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    script.__file__ = str(path)
    sys.path.insert(0, str(folder))
    sys.argv = [str(path)]
    try:
        yield script
    finally:
        sys.argv = arguments
        sys.path.remove(str(folder))
        # Another project's neighbour of the same name must not be served from the cache.
        packages = {name.partition(".")[0] for name in sys.modules.keys() - known} - known
        own = {name for name in packages if (folder / f"{name}.py").is_file() or (folder / name).is_dir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in {_MODULE_NAME, *own}]:
            del sys.modules[name]
