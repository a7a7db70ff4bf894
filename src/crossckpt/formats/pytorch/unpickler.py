"""A pickle reader that imports nothing and calls nothing that the file names.

It walks the opcodes itself, because the standard unpickler allocates whatever sizes a file asks for.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE", "STRING", "BINSTRING",
    "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES",
    "BINBYTES8", "BYTEARRAY8",
})  # fmt: skip
_EMPTY: dict[str, Callable[[], object]] = {
    "EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_SET": lambda: Placeholder("set", ([],)),
}  # fmt: skip
_MOST_INTEGER_BITS = 128


class DamageError(ValueError):
    """What was expected and what was found. The container adds the file's name and the remedy."""


@dataclass(eq=False)
class Placeholder:
    """Stands for a class, a function or an object that was not rebuilt. A subclass of dict has `entries`."""

    name: str
    arguments: tuple[object, ...] = ()
    state: object = None
    entries: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name}>"


class AttributedDict(dict[Any, Any]):
    """An OrderedDict. A module's state dict has the attribute `_metadata`."""

    state: object = None


Rebuild = Callable[[str, tuple[Any, ...]], object]


def unpickle(stream: IO[bytes], rebuild: Rebuild, load_persistent: Callable[[Any], object]) -> object:
    """Read one pickle. `rebuild` stands in for every call, and is given the callee's dotted name."""
    machine = _Machine(rebuild, load_persistent)
    position = stream.tell()
    try:
        for opcode, argument, at in pickletools.genops(stream):
            position = at or 0
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except DamageError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
        raise DamageError(f"expected a whole pickle, found one that breaks off near byte {position}") from error


class _Machine:
    def __init__(self, rebuild: Rebuild, load_persistent: Callable[[Any], object]) -> None:
        self.stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, object] = {}
        self._rebuild = rebuild
        self._load_persistent = load_persistent

    def run(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._outer_stacks.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                _set_items(self.stack[-1], items)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self.stack[-1].arguments[0] if opcode == "ADDITEMS" else self.stack[-1]
                if not isinstance(target, Placeholder):
                    target.extend(items)
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Placeholder | AttributedDict):
                    self.stack[-1].state = state
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> object:
        if opcode in _LITERALS:
            is_huge = isinstance(argument, int) and argument.bit_length() > _MOST_INTEGER_BITS
            return Placeholder("int") if is_huge else argument
        if opcode in _EMPTY:
            return _EMPTY[opcode]()
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "LIST":
                return self._pop_to_mark()
            case "DICT":
                return _set_items({}, self._pop_to_mark())
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return Placeholder(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Placeholder(".".join(self._pop(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                return self._rebuild(callee.name, tuple(arguments))
            case "BINPERSID":
                return self._load_persistent(self.stack.pop())
            case "FROZENSET" | "OBJ" | "INST":
                self._pop_to_mark()
                return Placeholder("object")
        raise ValueError(opcode)

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._outer_stacks.pop()
        return items


def _set_items(target: object, items: list[Any]) -> object:
    entries = target.entries if isinstance(target, Placeholder) else target
    if not isinstance(entries, dict):
        raise TypeError("not a dict")
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a deeply nested tuple can take forever or overflow the C stack.
        entries[Placeholder("tuple") if isinstance(key, tuple) else key] = value
    return target
