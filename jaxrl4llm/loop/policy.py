"""A model with its weights, ready to reply, be scored or be exported."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jaxrl4llm.base.errors import RunFailed, require
from jaxrl4llm.base.protocols import Params
from jaxrl4llm.base.records import Completion, Prompt, Request, Sampling
from jaxrl4llm.base.sizes import round_up
from jaxrl4llm.checkpoint.folder import RunFolder
from jaxrl4llm.data.examples import Data, check_prompt, load_examples
from jaxrl4llm.data.tasks import tokenize
from jaxrl4llm.loop.compilation import enable_compilation_cache
from jaxrl4llm.loop.health import reward_warning
from jaxrl4llm.loop.origin import find_origin
from jaxrl4llm.loop.progress import Display
from jaxrl4llm.loop.statistics import commonest_error, evaluation_metrics
from jaxrl4llm.models.export import export
from jaxrl4llm.models.model import Model
from jaxrl4llm.plugins.palette import Palette, steering
from jaxrl4llm.rewards.lookup import Reward, find_reward
from jaxrl4llm.rewards.scorer import FunctionScorer
from jaxrl4llm.rollout.scheduler import Sampler
from jaxrl4llm.rollout.source import Episodes
from jaxrl4llm.sharding.mesh import make_mesh


class Policy:
    """The keywords that its methods do not name are those of `Sampling`.

    `steer` is for a run that was trained with `palette`. It puts a random prefix before the prompt,
    drawn to resemble the rows of some data, or from the whole palette if it is `"prior"`.
    """

    def __init__(self, model: Model, params: Params, run: RunFolder | None = None) -> None:
        self.model, self.params, self._run = model, params, run
        self._samplers: dict[tuple[int, int, int], Sampler] = {}

    def generate(
        self, prompt: Prompt, *, seed: int = 0, steer: Data | None = None, **sampling: Any
    ) -> str:
        """The text of one chat reply."""
        reply = self.complete(prompt, seed=seed, steer=steer, **sampling)
        return self.model.tokenizer.decode_reply(reply.tokens)

    def complete(
        self, prompt: Prompt, *, seed: int = 0, steer: Data | None = None, **sampling: Any
    ) -> Completion:
        """One chat reply, with its tokens and their log-probabilities."""
        settings, (edit, added) = Sampling(**sampling), self._steering(steer)
        tokens = self.model.encode(
            check_prompt(prompt, "the request"), settings.max_new_tokens, added
        )
        sampler = self._sampler(1, len(tokens) + added, settings.max_new_tokens)
        return sampler.complete([edit(Request((0, 0, 0), tokens, settings, seed))])[0]

    def evaluate(
        self,
        data: Data,
        *,
        reward: Reward = "last_number",
        samples: int = 1,
        examples: int | None = None,
        seed: int = 0,
        steer: Data | None = None,
        **sampling: Any,
    ) -> dict[str, Any]:
        """Scores the first `examples` rows. A built-in task is scored on its held-out split."""
        require(samples > 0, f"samples is {samples}; set it to 1 or more.")
        require(examples is None or examples > 0, f"examples is {examples}; set it to 1 or more.")
        settings, scorer = Sampling(**sampling), FunctionScorer(find_reward(reward))
        rows = load_examples(data, split="test").first(examples)
        scorer.check(rows.rows, rows.places)
        edit, added = self._steering(steer)
        tasks = tokenize(rows, lambda text: self.model.encode(text, settings.max_new_tokens, added))
        longest = max(len(task.prompt) for task in tasks) + added
        sampler = self._sampler(len(tasks) * samples, longest, settings.max_new_tokens)
        decode = self.model.tokenizer.decode_reply
        episodes = Episodes(sampler, scorer, decode, settings, samples, seed, edit)
        with Display().live() as display:
            groups = episodes.run(dict(enumerate(tasks)), partial(display.working, "evaluating"))
        if not any(group.rewards for group in groups):
            raise RunFailed(f"the reward failed on every sample ({commonest_error(groups)}).")
        if warning := reward_warning(groups):
            display.say(warning)
        return evaluation_metrics(groups)

    def export(self, folder: str | os.PathLike[str], *, dtype: str | None = None) -> Path:
        """Writes a complete Hugging Face folder; in float32, which keeps every bit, by default."""
        return export(self.model, self.params, Path(folder), dtype=dtype)

    def _steering(self, steer: Data | None) -> tuple[Callable[[Request], Request], int]:
        """What changes each request, and the tokens that it adds."""
        if steer is None:
            return lambda request: request, 0
        require(
            self._run and (self._run.fitted / f"{Palette.name}.npz").exists(),
            "only a run folder that was trained with the palette recipe can be steered; give one "
            "as the model, or leave out --steer.",
        )
        assert self._run
        rows = None if isinstance(steer, str) and steer == "prior" else load_examples(steer)
        return steering(self._run.read_fitted(Palette.name), self.model.tokenizer, rows)

    def _sampler(self, replies: int, prompt_length: int, budget: int) -> Sampler:
        """The last sampler is kept, and sizes are rounded, so that a second call is quick."""
        key = (replies, round_up(prompt_length, 64), budget)
        if key not in self._samplers or self._samplers[key].busy:
            self._samplers.clear()
            self._samplers[key] = Sampler(
                self.model, replies=replies, prompt_length=key[1], max_new_tokens=budget
            )
        self._samplers[key].set_params(self.params)
        return self._samplers[key]


def load(
    model: str | os.PathLike[str], *, mesh: str | None = None, dtype: str | None = None
) -> Policy:
    """Opens a hub id, a Hugging Face folder, or a run folder (`RUN`, `RUN@40`, `RUN@best`)."""
    enable_compilation_cache()
    origin = find_origin(os.fspath(model), make_mesh(mesh), dtype)
    return Policy(origin.model, origin.read_params(), origin.run)
