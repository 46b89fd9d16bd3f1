"""What each command does. The docstrings are the help; results go to standard output."""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import jaxrl4llm
from jaxrl4llm.base.errors import require
from jaxrl4llm.base.text import printable
from jaxrl4llm.config.recipes import shipped, summary


def train(recipes: list[str], **flags: Any) -> None:
    """Train a model, or resume the run in --out."""
    run = jaxrl4llm.train(*recipes, **flags)
    for name in ("reward", "loss"):
        scored = [result for result in run.evaluations if result.get(name) is not None]
        if len(scored) > 1:
            ends = (f"{r[name]:.3f} at step {r['step']}" for r in (scored[0], scored[-1]))
            print(f"Held-out {name}: {', '.join(ends)}")
    print(printable(f"Run folder: {run.path}"))
    hint = f"Try it: jaxrl4llm generate {shlex.quote(str(run.path))} --prompt '...'"
    print(printable(hint), file=sys.stderr)


def evaluate(
    model: str,
    mesh: str | None = None,
    dtype: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Score a model on a data set."""
    from jaxrl4llm.loop.progress import describe_evaluation

    with redirect_stdout(sys.stderr):  # What a reward prints is no part of the result.
        result = jaxrl4llm.load(model, mesh=mesh, dtype=dtype).evaluate(**options)
    passes = [f"pass@{k} {share:.3f}" for k, share in result["pass_at"].items()]
    print(json.dumps(result) if as_json else "\n".join([describe_evaluation(result), *passes]))


def generate(
    model: str,
    mesh: str | None = None,
    dtype: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    """Print one chat reply."""
    policy = jaxrl4llm.load(model, mesh=mesh, dtype=dtype)
    reply = policy.complete(**options)
    text = policy.model.tokenizer.decode_reply(reply.tokens)
    if not as_json:
        print(printable(text) if sys.stdout.isatty() else text)
        return
    tokens = {"prompt_tokens": reply.request.prompt, "tokens": reply.tokens, "logp": reply.logp}
    print(json.dumps({**tokens, "text": text, "finish": reply.finish}))


def attention(
    model: str,
    mesh: str | None = None,
    dtype: str | None = None,
    as_json: bool = False,
    out: str | None = None,
    **options: Any,
) -> None:
    """Draw a reply's tokens, coloured by WAAD, FAI and attention credit."""
    from jaxrl4llm.cli import heat
    from jaxrl4llm.loop.inspection import read_attention

    require(not (out and os.path.lexists(out)), f"{out} already exists; choose a new --out.")
    scores = read_attention(jaxrl4llm.load(model, mesh=mesh, dtype=dtype), **options)
    if as_json:
        print(json.dumps(scores))
    else:
        heat.show(scores)
    if not any(scores["fai"]):
        print("The reply is too short for FAI; lower --nearest to see some.", file=sys.stderr)
    if out:
        heat.write_page(scores, Path(out))


def export(model: str, folder: str, dtype: str | None = None) -> None:
    """Write a complete Hugging Face folder."""
    print(printable(str(jaxrl4llm.load(model).export(folder, dtype=dtype))))


def recipes() -> None:
    """List the shipped recipes."""
    width = max(map(len, shipped()))
    for name, path in shipped().items():
        print(f"{name:<{width}}  {summary(path)}")
