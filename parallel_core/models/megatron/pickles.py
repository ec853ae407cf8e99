"""Reads a pickle as plain data. Nothing that it names is imported or called.

Even with its classes replaced, Python's unpickler would allocate and hash whatever a file asks for. So `pickletools`
splits the file into instructions, and this module follows those that build containers.
"""

from __future__ import annotations

import pickletools
import re
import reprlib
from typing import Any

_LITERALS = {"NONE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_NEW_OBJECT = {"EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}
_NEW_OBJECT |= {"REDUCE", "NEWOBJ", "GLOBAL", "STACK_GLOBAL", "BINPERSID"}
_MAX_STACK = 100_000
# One byte of a pickle can ask for a dict of 64 bytes. megatron-core's metadata spends over 12 on each object.
_BYTES_PER_OBJECT, _FREE_OBJECTS = 8, 200_000
MAX_KEY = 1024


class Record:
    """A class or function that a pickle names, with the arguments of a call of it and the state of the result."""

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str, args: Any = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None

    def __repr__(self) -> str:
        return self.name


def parse(data: bytes, allowed: re.Pattern[str]) -> Any:
    """The value of a pickle, with a `Record` for each object and a list for each set.

    It takes time and memory in proportion to the data, and raises `ValueError` if that is malformed or has a name
    that is not `allowed`.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: list[Any] = []
    objects, most_objects = 0, _FREE_OBJECTS + len(data) // _BYTES_PER_OBJECT

    def pop(count: int) -> list[Any]:
        if not 0 <= count <= len(stack):
            raise IndexError("an instruction lacks its operands")
        items = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return items

    def pop_marked() -> list[Any]:
        return pop(len(stack) - marks.pop())

    def named(module: Any, name: Any) -> Record:
        if not (isinstance(module, str) and isinstance(name, str) and len(module) + len(name) < 200):
            raise TypeError("a class has no proper name")
        if not allowed.fullmatch(path := f"{module}.{name}"):
            raise ValueError(f"it names {path!r}, which is no class that megatron-core stores there")
        return Record(path)

    instructions: Any = pickletools.genops(data)
    try:
        for instruction, argument, _ in instructions:
            match kind := instruction.name:
                case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                    if argument not in (None, len(memo)):
                        raise IndexError("its memo is not filled in order")
                    memo.append(stack[-1])
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case _ if kind in _LITERALS:
                    stack.append(argument)
                case _ if kind in _TUPLES:
                    stack.append(tuple(pop(_TUPLES[kind])))
                case "MARK":
                    marks.append(len(stack))
                case "REDUCE" | "NEWOBJ":
                    called, arguments = pop(2)
                    stack.append({} if called.name in _DICTS else Record(called.name, arguments))
                case "BUILD":
                    state = stack.pop()
                    if not isinstance(stack[-1], dict):
                        stack[-1].state = state
                case "EMPTY_DICT":
                    stack.append({})
                case "SETITEM" | "SETITEMS":
                    items = pop(2) if kind == "SETITEM" else pop_marked()
                    keys = [_key(key) for key in items[::2]]
                    objects += sum(key is not given for key, given in zip(keys, items[::2], strict=True))
                    stack[-1].update(zip(keys, items[1::2], strict=True))
                case "EMPTY_LIST" | "EMPTY_SET":
                    stack.append([])
                case "APPEND" | "APPENDS" | "ADDITEMS":
                    items = pop(1) if kind == "APPEND" else pop_marked()
                    stack[-1].extend(items)
                case "TUPLE" | "FROZENSET":
                    stack.append(tuple(pop_marked()))
                case "NEWTRUE" | "NEWFALSE":
                    stack.append(kind == "NEWTRUE")
                case "GLOBAL":
                    stack.append(named(*argument.split(" ", 1)))
                case "STACK_GLOBAL":
                    stack.append(named(*pop(2)))
                case "BINPERSID":
                    stack.append(Record("storage", stack.pop()))
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case _:
                    raise ValueError(f"it uses pickle's instruction {kind}, which megatron-core does not")
            if len(stack) + len(marks) > _MAX_STACK:
                raise ValueError(f"it has over {_MAX_STACK:,} unfinished values at once, which is the limit")
            if (objects := objects + (kind in _NEW_OBJECT)) > most_objects:
                raise ValueError(f"it builds over {most_objects:,} objects, which is the limit for its size")
        return stack.pop()
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it is no proper pickle ({reprlib.repr(error)})") from error


def _key(value: Any) -> str | Record:
    """Hashing a file's tuples, or comparing its long strings, could take for ever. So such keys are left opaque."""
    plain = isinstance(value, Record) or (isinstance(value, str) and len(value) <= MAX_KEY)
    return value if plain else Record("key")
