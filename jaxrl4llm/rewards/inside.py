"""What runs in a sandbox. It is passed as text, so it imports only the standard library.

A job has one of three keys. `program` is run as a script. `solution` is run as a module and then
answers calls. `tests` runs in another sandbox and makes those calls, so a solution can neither read
the expected values nor hand back an object that equals everything.
"""

import builtins
import importlib
import io
import json
import os
import resource
import sys
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

READY = b"ready\n"
# The exit status of a script that reached its end, and of tests that all passed.
FINISHED = 77
# That of tests which import what the sandbox does not have.
LACKING = 78

_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)
}
_DICTS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_FROM_TEXT = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}
_TYPES = ("Any", "Dict", "List", "Optional", "Set", "Tuple", "Union")
_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda target, arguments, keywords: target(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda target, key: target[key],
    "setitem": lambda target, key, value: target.__setitem__(key, value),
    **{function.__name__: function for function in (len, iter, next)},
    **{kind.__name__: kind for kind in (bool, str, int, float)},
}


class Link:
    """Plain data crosses by value. Anything else stays, and the other side gets a `Handle`."""

    def __init__(self, guarded: bool) -> None:
        self._guarded = guarded
        self._kept: list[object] = []
        self._handles: dict[int, Handle] = {}
        self._numbers: dict[int, int] = {}
        self._in, self._out = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        for stream in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def send(self, *message: Any) -> None:
        self._out.write(json.dumps(self._encode(message)).encode() + b"\n")
        self._out.flush()

    def receive(self) -> list:
        """Serves calls until a result comes. Tests cannot catch the other side's death."""
        while True:
            try:
                kind, *rest = self._decode(json.loads(self._in.readline()))
            except Exception:
                os._exit(1)
            if kind == "result":
                return rest
            # Other attributes lead to frames and code, and so to the expected values.
            if self._guarded and kind.endswith("attr") and not _is_open(*rest[:2]):
                os._exit(1)
            try:
                value = _OPERATIONS[kind](*rest)
                self.send("result", None, value, rest[1:] if kind == "call" else ())
            except Exception as error:
                self.send("result", [kind.__name__ for kind in type(error).__mro__], str(error), ())

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send(operation, *arguments)
        kinds, value, changed = self.receive()
        for kind in (getattr(builtins, name, None) for name in kinds or ()):
            if isinstance(kind, type) and issubclass(kind, Exception):
                error = kind(value)
                vars(error)["is_theirs"] = True
                raise error
        if operation == "call":
            _copy_back(list(arguments[1:]), list(changed))
        return value

    def _encode(self, value: Any) -> Any:
        name = type(value).__name__
        if isinstance(value, Handle):
            return ["yours", vars(value)["_number"]]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, dict):
            label = name if name in _DICTS else "dict"
            return [label, [self._encode(item) for item in value.items()]]
        if isinstance(value, range):
            return ["range", [value.start, value.stop, value.step]]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if name in _FROM_TEXT:
            return [name, str(value)]
        for label, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [label, [self._encode(item) for item in value]]
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._kept)
            self._kept.append(value)
        return ["mine", self._numbers[id(value)]]

    def _decode(self, coded: Any) -> Any:
        if not isinstance(coded, list):
            return coded
        label, contents = coded
        builders: dict[str, Callable] = {
            "yours": self._kept.__getitem__,
            "mine": lambda number: self._handles.setdefault(number, Handle(self, number)),
            "bytes": bytes.fromhex,
            "range": lambda bounds: range(*bounds),
        }
        if label in builders:
            return builders[label](contents)
        if label in _FROM_TEXT:
            return getattr(importlib.import_module(_FROM_TEXT[label]), label)(contents)
        items = map(self._decode, contents)
        return _DICTS[label](dict(items)) if label in _DICTS else _COLLECTIONS[label](items)


class Handle:
    """An object on the other side. It equals only itself, whatever the object would say."""

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return vars(self)["_link"].ask("call", self, arguments, keywords)


def _forward(operation: str) -> None:
    def method(self: Handle, *arguments: Any) -> Any:
        return vars(self)["_link"].ask(operation, self, *arguments)

    setattr(Handle, f"__{operation}__", method)


def _is_open(target: Any, name: Any) -> bool:
    """A plain attribute of an object whose class the tests define, such as a list's node."""
    is_ours = isinstance(target, Handle | Link)
    return type(target).__module__ == "__main__" and not is_ours and not str(name).startswith("_")


def _copy_back(mine: Any, theirs: Any) -> Any:
    """Changes `mine` in place where it can, so that tests see what a call did to its arguments."""
    if type(mine) is not type(theirs) or not isinstance(mine, list | tuple | dict | set):
        return theirs
    if isinstance(mine, list | tuple):
        merged = [*map(_copy_back, mine, theirs), *theirs[len(mine) :]]
        if isinstance(mine, tuple):
            return tuple(merged)
        mine[:] = merged
    elif mine != theirs:
        if isinstance(mine, dict):
            theirs = {key: _copy_back(mine.get(key), value) for key, value in theirs.items()}
        mine.clear()
        mine.update(theirs)
    return mine


def _run(source: str, name: str, names: dict[str, Any]) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return vars(module)


def _serve(job: dict) -> None:
    link = Link(guarded=False)
    # A prompt's signature often uses these, and the reply then takes them for granted.
    defined = _run(job["solution"], "solution", {k: getattr(typing, k) for k in _TYPES})
    link.send("result", {name: defined[name] for name in job["names"] if name in defined})
    link.receive()


def _test(job: dict) -> None:
    link = Link(guarded=True)
    (offered,) = link.receive()
    names = {name: offered[name] for name in job["names"] if name in offered}
    try:
        _run(job["tests"], "__main__", names)
    except SystemExit as ending:
        if ending.code:
            raise
    except ImportError as error:
        os._exit(1 if hasattr(error, "is_theirs") else LACKING)
    for name, kind in list(vars(sys.modules["__main__"]).items()):
        if isinstance(kind, type) and kind.__module__ == "__main__":
            _run_test_class(name, kind)
    os._exit(FINISHED)


def _run_test_class(name: str, kind: type) -> None:
    """Of unittest, or of pytest."""
    for method in [found for found in dir(kind) if found.startswith("test")]:
        if hasattr(kind, "assertEqual"):
            kind(method).debug()
        elif name.startswith("Test"):
            getattr(kind(), method)()


def _open(file: Any, *arguments: Any, **options: Any) -> Any:
    return io.open(0 if file == "/dev/stdin" else file, *arguments, **options)  # noqa: UP020


def _main() -> None:
    with open(int(sys.argv.pop())) as file:
        job = json.load(file)
    limits = {"CPU": job["seconds"], "AS": job["memory"], "FSIZE": job["file_size"]}
    for name, limit in (limits | {"CORE": 0, "NOFILE": 64}).items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    # `site` would have defined the first two, and `/dev/stdin` needs a `/proc`.
    vars(builtins).update(exit=sys.exit, quit=sys.exit, open=_open)
    sys.set_int_max_str_digits(0)
    for operation in _OPERATIONS.keys() - {"call"}:
        _forward(operation)
    os.write(2, READY)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    runner = sys.modules["__main__"]  # Kept, since a program or the tests take its name.
    if "program" not in job:
        (_serve if "solution" in job else _test)(job)
        os._exit(1)
    _run(job["program"], runner.__name__, {})
    sys.exit(FINISHED)


if __name__ == "__main__":
    _main()
