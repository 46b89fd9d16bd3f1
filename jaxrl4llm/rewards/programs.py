"""The `code` reward: runs the reply's Python against the row's tests."""

import re
import subprocess
import textwrap
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxrl4llm.base.columns import is_gap
from jaxrl4llm.base.errors import require, require_positive
from jaxrl4llm.rewards import sandbox
from jaxrl4llm.rewards.anchors import Anchors
from jaxrl4llm.rewards.cases import LAYOUTS, Assertions, Exchange, read_cases
from jaxrl4llm.rewards.extraction import answer_part
from jaxrl4llm.rewards.inside import FINISHED, LACKING
from jaxrl4llm.rewards.processes import cores
from jaxrl4llm.rewards.traits import Traits

_FENCE = re.compile(
    r"```([\w+#-]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```$|\Z)", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^(?:def |class |import |(?=\w+ ?= ?lambda))(\w+)", re.MULTILINE)
_SPARE_OUTPUT = 2**20
# More at once would only stretch each program's time.
_ANCHORS = Anchors()
_SEATS = threading.BoundedSemaphore(cores())


def _announce(*, unsafe_no_sandbox: bool = False, **settings: Any) -> str:
    if unsafe_no_sandbox:
        return "warning: generated code runs with no sandbox, and can reach your files and network."
    return "Generated code runs in a bubblewrap sandbox."


@Traits(blocks=True, announce=_announce)
def code(
    completion: str,
    tests: Any = None,
    entry_point: str | None = None,
    test_list: Any = None,
    test_setup_code: str | None = None,
    test: Any = None,
    input_output: Any = None,
    answer: Any = None,
    *,
    seconds: int = 3,
    memory_mib: int = 512,
    partial: bool = False,
    adaptive: bool = False,
    unsafe_no_sandbox: bool = False,
) -> float:
    """1 if the reply's program passes every test. docs/rewards.md has the layouts.

    Args:
        completion: The reply.
        tests: Assertions, or inputs with their outputs.
        entry_point: The function that the tests' `check` is given.
        test_list: In place of `tests`, as MBPP names it.
        test_setup_code: Runs before the assertions.
        test: In place of `tests`, for HumanEval.
        input_output: Likewise, for APPS and TACO.
        answer: Likewise, for verl.
        seconds: Of processor time, for each test.
        memory_mib: Of address space.
        partial: Gives the share of tests that pass.
        adaptive: Shortens each test's limit to what right programs have needed; see `Anchors`.
        unsafe_no_sandbox: Keeps the limits on time, memory and output, and drops the rest.
    """
    require_positive("code", seconds=seconds)
    require(memory_mib >= 64, f"code's memory_mib is {memory_mib}; Python needs 64 or more.")
    if not unsafe_no_sandbox:
        sandbox.require_sandbox()
    offered = (tests, test_list, test, input_output, answer)
    given = next((found for found in offered if not is_gap(found)), None)
    cases = read_cases(given, entry_point, test_setup_code or "", not partial)
    limits = sandbox.Limits(seconds, memory_mib, not unsafe_no_sandbox)
    assertions = tuple(case for case in cases if isinstance(case, Assertions))
    program = find_program(completion, [name for case in assertions for name in case.names])
    with _SEATS:
        _check_assertions(assertions, limits)
        if not program.strip():
            return 0.0
        passed, took = 0, []
        for case in cases:
            own = replace(limits, seconds=_ANCHORS.limit(case, seconds)) if adaptive else limits
            began = time.monotonic()
            passed += (passes := _passes(program, case, own))
            took.append(time.monotonic() - began)
            if not (passes or partial):
                return 0.0
    if adaptive and passed == len(cases):
        _ANCHORS.note(cases, took)
    return passed / len(cases)


def find_program(completion: str, names: Sequence[str]) -> str:
    """The last Python block that defines one of `names`, after those that define its helpers."""
    text = answer_part(completion)
    blocks = [(name.lower(), textwrap.dedent(body)) for name, body in _FENCE.findall(text)]
    tagged = [body for name, body in blocks if name.startswith("py")]
    bodies = tagged or [body for name, body in blocks if not name] or [textwrap.dedent(text)]
    defined = [set(_DEFINITION.findall(body)) for body in bodies]
    if not (wanted := [n for n, own in enumerate(defined) if not own.isdisjoint(names)]):
        return bodies[-1]
    main, used = bodies[wanted[-1]], set(re.findall(r"\w+", bodies[wanted[-1]]))
    missing = used - defined[wanted[-1]]
    return "\n".join([*(b for b, own in zip(bodies, defined, strict=True) if own & missing), main])


@lru_cache(maxsize=4096)
def _check_assertions(cases: tuple[Assertions, ...], limits: sandbox.Limits) -> None:
    if cases and all(_passes("", case, limits) for case in cases):
        raise ValueError(f"an empty program passes the tests, so they test nothing; {LAYOUTS}")


def _passes(program: str, case: Exchange | Assertions, limits: sandbox.Limits) -> bool:
    if isinstance(case, Exchange):
        return _prints(program, case, limits)
    pipe, job = subprocess.PIPE, dict[str, Any](names=case.names)
    with sandbox.start(job | {"solution": program}, limits, pipe, pipe) as solution:
        job["tests"] = f"{case.preamble}\n{case.source}"
        with sandbox.start(job, limits, solution.process.stdout, solution.process.stdin) as tester:
            status = tester.status()
    if status == LACKING:
        raise ValueError("the tests import what is not in the standard library; rewrite them")
    return status == FINISHED


def _prints(program: str, case: Exchange, limits: sandbox.Limits) -> bool:
    expected = case.output.encode(errors="replace")
    with (
        sandbox.holding(case.input.encode(errors="replace")) as given,
        sandbox.start({"program": program}, limits, given, subprocess.PIPE) as running,
    ):
        printed = running.output(2 * len(expected) + _SPARE_OUTPUT)
        if printed is None or _lines(printed) != _lines(expected):
            return False
        # Exiting is a fair way to end after the answer, but not instead of one that is empty.
        return running.status() in ((FINISHED, 0) if expected.strip() else (FINISHED,))


def _lines(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().splitlines()]
