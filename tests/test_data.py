import json
import re

import numpy as np
import pytest

from jaxrl4llm import Task, UsageError
from jaxrl4llm.data.examples import load_examples
from jaxrl4llm.data.tasks import Epochs

ROWS = [{"prompt": "café\u2028?", "answer": "1"}, {"prompt": "b", "answer": 2, "level": [3]}]
TEXT = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        (TEXT.replace("\n", "\r\n\r\n") + "\r\n  \r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=["plain", "bom", "utf16", "utf32", "crlf-and-blanks", "cr"],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, raw):
    (tmp_path / "d.jsonl").write_bytes(raw)
    examples = load_examples(tmp_path / "d.jsonl")
    assert examples.rows == ROWS
    assert examples.fingerprint() == load_examples(ROWS).fingerprint()
    assert examples.fingerprint() != load_examples(ROWS[::-1]).fingerprint()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "is not valid JSON"),
        (b'{"text": "x"}', "has no prompt among its columns"),
        (b'{"prompt": " "}', "has an empty prompt"),
        (b'{"prompt": 4}', "neither text nor a list of messages"),
        (b'{"prompt": [{"role": "user"}]}', "neither text nor a list of messages"),
        (b'{"prompt": "\\ud83d"}', "half of a Unicode pair"),
        (b'["x"]', "is a list"),
        (b'{"prompt": "caf\xe9"}', "is not UTF-8"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, message):
    (tmp_path / "d.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(UsageError, match=f"d.jsonl, line 3.*{message}"):
        load_examples(tmp_path / "d.jsonl")


def test_other_spellings_are_understood():
    rows = [{"question": "q", "answer": "2*36=72\n#### 1,072"}, {"problem": "p", "answer": "a\nb"}]
    understood = [(row["prompt"], row["answer"]) for row in load_examples(rows).rows]
    assert understood == [("q", "1,072"), ("p", "a\nb")]


def test_anything_with_a_length_and_items_is_data():
    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, n):
            return {"prompt": f"{n}^2", "answer": np.int64(n * n)}

    assert [row["answer"] for row in load_examples(Squares()).rows] == [0, 1, 4]


def test_word_problems_are_right_and_held_out_sums_are_unseen():
    facts = {}
    for split in ("train", "test"):
        facts[split] = set()
        for row in load_examples(f"task:word_problems:{split}").rows:
            first, second = map(int, re.findall(r"\d+", row["prompt"]))
            takes = re.search("gives|loses", row["prompt"])
            assert int(row["answer"]) == (first - second if takes else first + second)
            facts[split].add(frozenset((first - second if takes else first, second)))
    assert not facts["train"] & facts["test"]
    assert len(facts["train"] | facts["test"]) == 19 * 20 // 2


def test_each_epoch_holds_every_task_in_an_order_of_its_own():
    tasks = [Task({}, (), index) for index in range(9)]
    stream = Epochs(tasks, seed=0)
    order = [stream(draw).index for draw in range(18)]
    assert sorted(order[:9]) == sorted(order[9:]) == list(range(9)) and order[:9] != order[9:]
    assert Epochs(tasks, seed=0)(13).index == order[13]
    assert [Epochs(tasks, seed=1)(draw).index for draw in range(9)] != order[:9]
