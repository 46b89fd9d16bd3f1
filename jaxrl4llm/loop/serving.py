"""Checks a server's settings, loads its model, and keeps it up until a signal comes."""

import os
import socket
from collections.abc import Callable
from typing import Any

from jaxrl4llm.base.errors import UsageError, require
from jaxrl4llm.base.extras import import_jetstream
from jaxrl4llm.base.records import Sampling
from jaxrl4llm.loop.policy import Policy
from jaxrl4llm.loop.signals import StopRequest, exit_as_signalled
from jaxrl4llm.sharding import hosts

_HOST = "127.0.0.1"
_USUAL_PROMPT = 1024


def serve_jetstream(
    load: Callable[[], Policy],
    announce: Callable[[str], None],
    *,
    port: int = 9000,
    slots: int = 8,
    max_prompt_tokens: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> None:
    """`announce` is given the address once requests are answered."""
    settings = Sampling(**sampling)
    require(slots > 0, f"--slots is {slots}; set it to 1 or more.")
    require(seed >= 0, f"--seed is {seed}; set it to 0 or more.")
    _check_port(port)
    import_jetstream()
    from jaxrl4llm.rollout.jetstream.engine import ServedEngine
    from jaxrl4llm.rollout.jetstream.server import run_server

    hosts.join()
    # The orchestrator's threads would launch programs in another order on each.
    require(not hosts.several(), "JetStream cannot keep several hosts in step; serve from one.")
    policy = load()
    context = policy.model.decoder.config.context_length
    limit = _prompt_limit(max_prompt_tokens, settings.max_new_tokens, context)
    engine = ServedEngine(
        policy.model, policy.params, settings, slots=slots, prompt_length=limit, seed=seed
    )
    del policy  # The engine has its own copy of the weights.
    engine.warm_up()
    stop = StopRequest()
    with stop.listening():
        run_server(engine, _HOST, port, announce, stopping=lambda: stop.received() is not None)
    exit_as_signalled(stop.received())


def _check_port(port: int) -> None:
    """Before the model is loaded, and with the system's reason, which gRPC does not pass on."""
    require(0 <= port <= 65535, f"--port is {port}; set it from 1 to 65535, or 0 for any.")
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise UsageError(
            f"cannot listen on {_HOST}:{port} ({os.strerror(error.errno or 0)}); choose another "
            "--port, or 0 for any that is free."
        ) from error


def _prompt_limit(given: int | None, budget: int, context: int) -> int:
    room = context - budget
    require(
        room > 0,
        f"replies may have {budget:,} tokens, but the model holds {context:,} with the prompt; "
        "lower --max-new-tokens.",
    )
    require(
        given is None or 0 < given <= room,
        f"--max-prompt-tokens is {given}, and the model holds {context:,} tokens with a reply of "
        f"{budget:,}; set it from 1 to {room}.",
    )
    return given or min(_USUAL_PROMPT, room)
