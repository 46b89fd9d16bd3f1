import asyncio
import math

import numpy as np
import pytest

from jaxrl4llm import Group, UsageError
from jaxrl4llm.loop.statistics import evaluation_metrics
from jaxrl4llm.rewards import exact, last_number
from jaxrl4llm.rewards.lookup import find_reward
from jaxrl4llm.rewards.scorer import FunctionScorer
from tests.support import reply

ROW = {"prompt": "p", "answer": "7", "level": 2}


def scores(function, texts=("a", "bb"), row=ROW, **options):
    return FunctionScorer(function, **options).submit(row, texts, [[1]] * len(texts)).result()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or perhaps 8", "7", 0),
        ("It costs $1,200.00", 1200, 1),
        ("1200", "1,200", 1),
        ("1,2,3", "3", 1),
        ("It is -5", "-5", 1),
        ("It is -5", "5", 0),
        ("a loss of -$5", -5, 1),
        ("12-5", "5", 1),
        ("about .5", 0.5, 1),
        ("so...5", "5", 1),
        ("0.00001", 1e-5, 1),
        ("no idea", "0", 0),
        ("9007199254740993", "9007199254740992", 0),
    ],
)
def test_last_number(completion, answer, reward):
    assert last_number(completion, answer) == reward


def test_exact():
    assert [exact(text, 42) for text in (" 42\n", "42.", "")] == [1, 0, 0]


def test_a_function_gets_the_columns_that_it_names():
    assert [s.value for s in scores(lambda completion, level: len(completion) * level)] == [2, 4]
    assert [s.value for s in scores(lambda completion, **row: row["answer"] == "7")] == [1, 1]


@pytest.mark.parametrize("result", [None, math.nan, math.inf, 1e300, "1", [1, 2], {}])
def test_what_is_not_a_number_is_an_error_and_never_zero(result):
    good, bad = scores(lambda completion: np.float32(1) if completion == "a" else result)
    assert (good.value, bad.value) == (1, None)
    assert repr(result) in bad.error


def test_an_exception_is_kept_as_the_reason():
    assert scores(lambda completion: 1 / 0)[0].error == "ZeroDivisionError: division by zero"
    assert "not one number" in scores(last_number, row=ROW | {"answer": "3/4"})[0].error


def test_a_missing_answer_is_an_error_and_unusable_ones_are_refused():
    for reward in (exact, last_number):
        assert "missing" in scores(reward, row=ROW | {"answer": math.nan})[0].error
    FunctionScorer(last_number).check([{"answer": "Paris"}, ROW], ["line 1", "line 2"])
    with pytest.raises(UsageError, match="At line 1, the answer 'Paris' is not one number"):
        FunctionScorer(last_number).check([{"answer": "Paris"}], ["line 1"])


def test_a_reward_cannot_change_the_data():
    assert [s.value for s in scores(lambda tests: tests.pop(), row=ROW | {"tests": [1, 2]})] == [
        2,
        2,
    ]


def test_async_rewards_run_together_and_can_time_out():
    both = asyncio.Barrier(2)

    async def reward(completion):
        await (asyncio.Event().wait() if completion == "hangs" else both.wait())
        return 1

    assert [s.value for s in scores(reward, timeout=30)] == [1, 1]
    assert "TimeoutError" in scores(reward, ["hangs"], timeout=0.01)[0].error


def test_trl_style_functions_get_lists_in_the_form_of_the_prompt():
    def plain(prompts, completions, level, **kwargs):
        return [len(c) * n if c != "a" else None for c, n in zip(completions, level, strict=True)]

    def chat(completions, **kwargs):
        return np.array([len(completion[0]["content"]) for completion in completions])

    assert [s.value for s in scores(plain)] == [None, 4]
    messages = {"prompt": [{"role": "user", "content": "p"}]}
    assert [s.value for s in scores(chat, row=messages)] == [1, 2]
    assert "not a list of 2" in scores(lambda completions: [1.0])[1].error


def test_a_file_may_share_a_modules_name_and_import_its_neighbours(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("ROOT = 9")
    (tmp_path / "math.py").write_text(
        "import math, reward_neighbour\ndef f(): return math.sqrt(reward_neighbour.ROOT)"
    )
    assert find_reward(f"{tmp_path}/math.py:f")() == 3


def test_a_broken_file_is_named_with_its_line(tmp_path):
    (tmp_path / "r.py").write_text("\nimport no_such_module")
    with pytest.raises(UsageError, match="line 2 with ModuleNotFoundError"):
        find_reward(f"{tmp_path}/r.py:f")


def evaluation_of(*rewards):
    return evaluation_metrics([Group.of([reply([1], [1])] * len(r), r) for r in rewards])


def test_evaluation_counts_each_example_once_and_estimates_pass_at_k():
    result = evaluation_of([1, 0, 0, 0], [1, 1, None, None], [None] * 4)
    assert (result["examples"], result["reward"], result["reward_errors"]) == (2, 0.625, 6)
    # Of the first example's six pairs, three hold its right reply.
    assert result["pass_at"] == {"1": 0.625, "2": 0.75, "4": 1.0}
    assert result["interval"] == pytest.approx(
        [0.625 - 1.96 * 0.375, 0.625 + 1.96 * 0.375], abs=1e-4
    )


def test_right_or_wrong_results_get_wilsons_interval():
    # Newcombe (1998), Statistics in Medicine 17, table I: 81 of 263, and 0 of 20.
    result = evaluation_of(*[[1]] * 81, *[[0]] * 182)
    assert result["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert evaluation_of(*[[0]] * 20)["interval"] == pytest.approx([0, 0.1611], abs=1e-4)
