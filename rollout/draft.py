"""A reply while it is being drawn. The host's record is the truth, and its cache may be lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jaxrl4llm.base.records import Completion, Finish, Request
from jaxrl4llm.rollout.results import SlotData


@dataclass
class Draft:
    """`since` is the oldest version that its cache may come from."""

    request: Request
    stop_ids: list[int]
    tokens: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    searched: int = 0
    met_stop_string: bool = False
    since: int = 0

    @property
    def asked(self) -> Request:
        """What is left of the request, with the tokens so far in its prompt."""
        prompt = (*self.request.prompt, *self.tokens)
        return replace(self.request, prompt=prompt) if self.tokens else self.request

    def resume(self, so_far: Completion) -> None:
        self.tokens, self.logp = list(so_far.tokens), list(so_far.logp)
        self.versions, self.searched = list(so_far.versions), len(so_far.tokens)

    def extend(self, drawn: SlotData, version: int) -> None:
        count = int(drawn.valid.sum())
        self.tokens += drawn.tokens[0, :count].tolist()
        self.logp += drawn.log_prob[0, :count].tolist()
        self.versions += [version] * count

    def cut_at_stop_string(self, decode: Callable[[Sequence[int]], str]) -> bool:
        """Drops what was drawn after the first one, so the size of a dispatch changes nothing."""
        if not (strings := self.request.sampling.stop_strings):
            return False
        # A token is at least a byte, and some tokenizers drop a space at the very beginning.
        span = max(len(string.encode(errors="replace")) for string in strings) + 1
        for end in range(self.searched + 1, len(self.tokens) + 1):
            text = decode(self.tokens[max(end - span, 0) : end])
            if any(string in text for string in strings):
                del self.tokens[end:], self.logp[end:], self.versions[end:]
                self.met_stop_string = True
                break
        self.searched = len(self.tokens)
        return self.met_stop_string

    def finish(self) -> Finish | None:
        if self.met_stop_string or self.tokens[-1] in self.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.request.sampling.max_new_tokens else None

    def completion(self, finish: Finish) -> Completion:
        return Completion(
            self.request, tuple(self.tokens), tuple(self.logp), tuple(self.versions), finish
        )
