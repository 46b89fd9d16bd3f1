"""The launcher of single-turn episodes, each of which is one request."""

from collections.abc import Callable, Sequence

from jaxrl4llm.base.protocols import Sampler
from jaxrl4llm.base.records import Completion, RequestId, Score, Task, Trajectory, Turn
from jaxrl4llm.rollout.races import Played, Script
from jaxrl4llm.rollout.runner import Drawing

Decode = Callable[[Sequence[int]], str]


class Replies:
    def __init__(self, sampler: Sampler, decode: Decode) -> None:
        self.sampler, self._decode = sampler, decode
        self._open: set[RequestId] = set()
        self._longest = 0

    def launch(self, own: RequestId, task: Task, drawing: Drawing, script: Script) -> None:
        request = drawing.request(own, task)
        if not self._open or len(request.prompt) > self._longest:
            self.sampler.reserve(len(request.prompt))
            self._longest = len(request.prompt)
        self.sampler.submit(request)
        self._open.add(own)

    def cancel(self, own: RequestId) -> int:
        if own not in self._open:
            return 0
        self._open.remove(own)
        return len(self.sampler.abort((*own, 0)).tokens)

    def pump(self, seconds: float, lockstep: bool) -> dict[RequestId, Played]:
        ended = {reply.request.id[:-1]: self._played(reply) for reply in self.sampler.step()}
        self._open -= ended.keys()
        return ended

    def settle(self) -> None:
        """Cancelling leaves nothing to wait for."""

    def _played(self, completion: Completion) -> Played:
        text = reply_text(self._decode, completion)
        return Played(Trajectory((Turn(completion, text, Score(0.0)),)), text)


def reply_text(decode: Decode, completion: Completion) -> str:
    """Reasoning that the prompt opened, and that never ends, must not pass for an answer."""
    text = decode(completion.tokens)
    ending = decode([token for token in completion.request.prompt[-8:] if token >= 0])
    unclosed = ending.rstrip().endswith("<think>") and "</think>" not in text
    return "<think>" * unclosed + text
