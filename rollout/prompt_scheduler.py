"""The prompt scheduler, which decides when each prompt starts and which step trains on it.

It has no clock, thread or device, so the simulator runs it unchanged. Every prompt that it takes
from the data is pending until it is trained on, or is dropped with a reason.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrl4llm.rollout.schedule import Schedule


class Job(NamedTuple):
    """A prompt to sample: its id in the run, its domain, and its number within that domain."""

    prompt_id: int
    domain: str
    number: int


@dataclass
class InFlight:
    """A job that has started, and has not been trained on.

    Attributes:
        version: That of the weights when it started.
        is_long: It was deferred once, so it has no spare samples, and is waited for.
        finished: Its place in the order of finishing, once it has finished and passed the filter.
    """

    job: Job
    version: int
    is_long: bool
    finished: int | None = None


class PromptScheduler:
    """Decides which prompts are in flight, and which of them each step trains on.

    A step calls `admit` and `finish` until `batch` returns one, then `commit`, then `advance`.

    With a schedule, a prompt that is filtered out is replaced at once. Without one, a step samples
    in whole rounds of `prompts` until each domain has its share, and the last round's surplus is
    dropped.

    Args:
        schedule: The settings, or `None` to sample in rounds.
        prompts: The groups in a step.
        domain_of: The domain that is to fill each of the run's trained groups, by its index.
        refills: The further rounds in a step; or times `prompts`, the prompts it may replace.

    Attributes:
        in_flight: The jobs that have started, by prompt id.
        ready: How many of those have finished.
        is_long_round: Whether this step is one for deferred prompts. `None` until it admits any.
    """

    def __init__(
        self, schedule: Schedule | None, prompts: int, domain_of: Callable[[int], str], refills: int
    ) -> None:
        self._schedule, self.in_rounds = schedule or Schedule(), schedule is None
        self._prompts, self._domain_of, self._refills = prompts, domain_of, refills
        self._finish_order, self._version = itertools.count(), 0
        self.restore({"seats": 0, "drawn": {}})

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint stores, as JSON."""
        counts = {"seats": self._dealt, "drawn": dict(self._taken)}
        if self.in_rounds:  # No prompt outlives its step.
            return counts
        short = [flight.job for flight in self.in_flight.values() if not flight.is_long]
        long = [flight.job for flight in self.in_flight.values() if flight.is_long]
        return counts | {
            "started": [list(job) for job in (*short, *self._to_restart)],
            "late": [list(job) for job in (*long, *self._deferred)],
            "trained": self._trained,
            "dropped": dict(self._dropped),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes back to a `state`. What was in flight then starts again, before any new prompt."""
        # How many groups have been dealt a domain, and the prompts taken from each domain.
        self._dealt, self._taken = state["seats"], Counter[str](state["drawn"])
        self._to_restart = deque(Job(*job) for job in state.get("started", ()))
        self._deferred = deque(Job(*job) for job in state.get("late", ()))
        self._trained, self._dropped = state.get("trained", 0), Counter(state.get("dropped", {}))
        self.in_flight: dict[int, InFlight] = {}
        self.ready = 0
        self.advance(self._version)

    def counts(self) -> dict[str, Any]:
        """Returns what has become of the run's prompts, as metrics."""
        return {
            "drawn": self._taken.total(),
            "trained": self._trained,
            "dropped": {reason: self._dropped[reason] for reason in ("filtered", "late")},
            "pending": len(self.in_flight) + len(self._to_restart) + len(self._deferred),
        }

    def advance(self, version: int) -> None:
        """Begins the step that samples from this version of the weights."""
        self._version, self._in_training, self._filtered = version, 0, 0
        self._to_replace: deque[str] = deque()  # The domains of prompts that were filtered out.
        self._is_waiting = False  # Until another prompt finishes, `batch` would give `None` again.
        self.is_long_round: bool | None = None
        self._rounds, self._missing = 0, Counter[str]()

    def admit(self) -> list[InFlight]:
        """Returns the jobs to start now."""
        if self.in_rounds:
            return self._start_round() if self._needs_round() else []
        started = []
        if self.is_long_round is None:
            self.is_long_round = len(self._deferred) >= self._prompts
            if self.is_long_round:
                jobs = [self._deferred.popleft() for _ in range(self._prompts)]
                started = [self._start(job, is_long=True) for job in jobs]
        while self._vacancies() > 0:
            job = self._to_restart.popleft() if self._to_restart else self._new_job(self._domain())
            started.append(self._start(job))
        return started

    def is_surplus(self, prompt_id: int) -> bool:
        """Returns whether earlier prompts have filled all of this one's domain in the step."""
        return self.in_rounds and not self._missing[self.in_flight[prompt_id].job.domain]

    def finish(self, prompt_id: int, kept: bool) -> None:
        """Notes that a prompt's episodes have ended, and whether it may be trained on."""
        self._is_waiting, domain = False, self.in_flight[prompt_id].job.domain
        if kept:
            self.in_flight[prompt_id].finished = next(self._finish_order)
            self.ready += 1
            self._missing -= Counter([domain])
        else:
            del self.in_flight[prompt_id]
            self._to_replace.append(domain)
            self._filtered += 1
            self._dropped["filtered"] += 1

    def batch(self) -> list[int] | None:
        """Returns the prompt ids to train on, or `None` while the step must wait."""
        all_finished = self.ready == len(self.in_flight)
        if self.in_rounds:
            return sorted(self.in_flight) if all_finished and not self._needs_round() else None
        is_stuck = all_finished and self._vacancies() <= 0
        if self._is_waiting or (self.ready < self._prompts and not is_stuck):
            return None
        chosen = self.next_to_train()
        self._is_waiting = not self._leaves_time(chosen)
        return None if self._is_waiting else sorted(flight.job.prompt_id for flight in chosen)

    def next_to_train(self) -> list[InFlight]:
        """Returns up to a step's finished jobs: the oldest first, and among those the quickest."""
        ready = [flight for flight in self.in_flight.values() if flight.finished is not None]
        ready.sort(key=lambda flight: (flight.version, not flight.is_long, flight.finished))
        return ready[: self._prompts]

    def commit(self, batch: list[int]) -> list[int]:
        """Notes that `batch` is trained on, and returns the prompts too old for the next step."""
        for prompt_id in batch:
            del self.in_flight[prompt_id]
        self._trained += len(batch)
        self._in_training = self._prompts
        expired = [flight.job for flight in self.in_flight.values() if not self._steps_left(flight)]
        for job in expired:
            del self.in_flight[job.prompt_id]
        if self._schedule.late == "drop":
            self._dropped["late"] += len(expired)
        else:
            self._deferred += expired
        self.ready = sum(flight.finished is not None for flight in self.in_flight.values())
        return [job.prompt_id for job in expired]

    def _needs_round(self) -> bool:
        if not self._rounds:
            return True
        is_over = self.ready == len(self.in_flight) and not self._in_training
        return is_over and self._missing.total() > 0 and self._rounds <= self._refills

    def _start_round(self) -> list[InFlight]:
        """Starts `prompts` jobs, all from the domains that the step still lacks."""
        if not self._rounds:
            self._missing = Counter(self._domain() for _ in range(self._prompts))
        self._rounds += 1
        domains = itertools.islice(itertools.cycle(self._missing.elements()), self._prompts)
        return [self._start(self._new_job(domain)) for domain in domains]

    def _vacancies(self) -> int:
        """Returns how many more prompts the schedule lets be in flight."""
        schedule = self._schedule
        if self._in_training and not schedule.max_age:
            return 0
        most = schedule.prompts_in_flight(self._prompts)
        if self.is_long_round:  # Nothing is started that would have to race the deferred prompts.
            most = min(most, (1 + schedule.max_age) * self._prompts)
        if schedule.warm_up:
            most = min(most, (1 + self._version // schedule.warm_up) * self._prompts)
        unreplaced = max(self._filtered - self._refills * self._prompts, 0)
        return most - len(self.in_flight) - self._in_training - unreplaced

    def _domain(self) -> str:
        """Returns the next prompt's domain. A replacement has that of the prompt it replaces."""
        if self._to_replace:
            return self._to_replace.popleft()
        self._dealt += 1
        return self._domain_of(self._dealt - 1)

    def _new_job(self, domain: str) -> Job:
        job = Job(self._taken.total(), domain, self._taken[domain])
        self._taken[domain] += 1
        return job

    def _start(self, job: Job, *, is_long: bool = False) -> InFlight:
        self.in_flight[job.prompt_id] = flight = InFlight(job, self._version, is_long)
        return flight

    def _steps_left(self, flight: InFlight) -> int:
        """Returns how many steps after this one may still train on the job."""
        return flight.version + self._schedule.max_age - self._version

    def _leaves_time(self, chosen: list[InFlight]) -> bool:
        """Returns whether later steps could take every job that is waited for, in time."""
        chosen_ids = {flight.job.prompt_id for flight in chosen}
        for prompt_id, flight in self.in_flight.items():
            if flight.is_long and not self._steps_left(flight) and prompt_id not in chosen_ids:
                return False
        if self._schedule.late != "wait":
            return True
        due = Counter(map(self._steps_left, self.in_flight.values()))
        taken = Counter(map(self._steps_left, chosen))
        all_due = all_taken = 0
        for steps in sorted(due):
            all_due, all_taken = all_due + due[steps], all_taken + taken[steps]
            if all_taken < min(all_due - steps * self._prompts, self._prompts):
                return False
        return True
