"""Reads a row's tests, in the layouts that code data sets use."""

import ast
import builtins
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxrl4llm.base.columns import as_text, as_value, is_gap

LAYOUTS = (
    'give `tests` as assertions, such as ["assert f(1) == 2"], or as a list of '
    '{"input": ..., "output": ...}'
)
_INPUTS, _OUTPUTS = ("input", "stdin"), ("output", "stdout", "expected", "expected_output")
_HELPERS = {"isclose": "math"} | dict.fromkeys(
    ("Counter", "OrderedDict", "defaultdict", "deque"), "collections"
)


class Exchange(NamedTuple):
    """A script is given `input`, and must print `output`."""

    input: str
    output: str


class Assertions(NamedTuple):
    """`source` takes `names` from the solution. `preamble` has the imports that it forgot."""

    source: str
    names: tuple[str, ...]
    preamble: str


def read_cases(
    tests: Any, entry_point: str | None, setup: str, together: bool
) -> list[Exchange | Assertions]:
    """With `together`, a list of assertions is one case."""
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        tests = as_value(tests)
    if isinstance(tests, Mapping) and tests.get("fn_name"):
        tests, entry_point = _calls(tests), tests["fn_name"]
    elif isinstance(tests, Mapping) and "inputs" in tests:
        tests = [{"input": given, "output": wanted} for given, wanted in _pairs(tests)]
    listed = tests if isinstance(tests, list | tuple) else [] if is_gap(tests) else [tests]
    if not listed:
        raise ValueError(f"the row has no tests; {LAYOUTS}")
    if together and all(isinstance(test, str) for test in listed):
        listed = ["\n".join(test.strip() for test in listed)]
    return [
        _assertions(f"{setup}\n{t.strip()}", entry_point) if isinstance(t, str) else _exchange(t)
        for t in listed
    ]


def _pairs(tests: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if len(tests["inputs"]) != len(tests.get("outputs") or ()):
        raise ValueError("the tests' inputs and outputs differ in number")
    return list(zip(tests["inputs"], tests["outputs"], strict=True))


def _calls(tests: Mapping[str, Any]) -> list[str]:
    """APPS and TACO wrap some expected values in a list, and some functions in `Solution`."""
    name = tests["fn_name"]
    function = f"({name} if {name!r} in globals() else Solution().{name})"
    return [
        f"got = {function}(*{given!r})\n"
        f"got = list(got) if isinstance(got, tuple) else got\nassert {wanted!r} in (got, [got])"
        for given, wanted in _pairs(tests)
    ]


def _exchange(test: Any) -> Exchange:
    given, wanted = (
        (
            next((test[key] for key in keys if not is_gap(test.get(key))), None)
            for keys in (_INPUTS, _OUTPUTS)
        )
        if isinstance(test, Mapping)
        else (None, None)
    )
    if wanted is None:
        raise ValueError(f"the test {test!r:.80} has no output; {LAYOUTS}")
    return Exchange("" if given is None else as_text(given), as_text(wanted))


def _assertions(source: str, entry_point: str | None) -> Assertions:
    try:
        tree = ast.parse(source.strip())
    except SyntaxError as error:
        raise ValueError(f"the tests are not Python ({error.msg}); {LAYOUTS}") from None
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    dotted = [node for node in nodes if isinstance(node, ast.Attribute)]
    asserts = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    if not asserts and not any(node.attr.startswith("assert") for node in dotted):
        raise ValueError(f"the tests assert nothing; {LAYOUTS}")
    # Functions that would be defined and never run, as HumanEval's and pytest's are.
    idle = [n.name for n in tree.body if isinstance(n, ast.FunctionDef) and n.name not in used]
    ending = [f"{name}()" for name in idle if name.startswith("test")]
    ending += [f"check({entry_point})"] if entry_point and "check" in idle else []
    # A solution must not stand in for `abs` or `math`, which would let it pass any test.
    free = used - _bound(nodes) - {entry_point, "__name__"}
    modules = free & sys.stdlib_module_names & {getattr(node.value, "id", "") for node in dotted}
    preamble = [f"import {name}" for name in sorted(modules)]
    preamble += [f"from {_HELPERS[name]} import {name}" for name in sorted(free & _HELPERS.keys())]
    free -= modules | _HELPERS.keys()
    # If the tests call nothing else, a name such as `sum` must be the solution's.
    variables = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = (free - set(dir(builtins))) | ({entry_point} if entry_point else set())
    names = names if names - variables else free
    return Assertions(
        "\n".join([source.strip(), *ending]), tuple(sorted(names)), "\n".join(preamble)
    )


def _bound(nodes: list[ast.AST]) -> set[str]:
    """What the tests define or import. `f = f()` still needs the solution's, so variables stay."""
    named = (ast.FunctionDef, ast.ClassDef)
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return imported | {node.name for node in nodes if isinstance(node, named)}
