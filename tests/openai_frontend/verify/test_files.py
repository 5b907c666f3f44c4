"""Prompt files and files of known answers."""

import json

import pytest

from engine.errors import StartupError
from openai_frontend.verify.answers import GreedyAnswer
from openai_frontend.verify.files import read_expectations, read_prompts, write_expectations


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_answers_survive_the_file_however_it_is_saved(tmp_path, encoding):
    answers = [GreedyAnswer("é\n", " a", [5], [{5: -1e-07, 6: -17.25}], [-0.1]), GreedyAnswer("b", "🦜")]
    path = tmp_path / "answers.json"
    write_expectations(str(path), answers, "float16")
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_expectations(str(path)) == (answers, "float16")


def known(**answer):
    return json.dumps({"version": 1, "answers": [{"prompt": "a", **answer}]})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('{\n"version": 1,\n}', "line 3: not JSON"),
        ('{"version": 2, "answers": []}', '"version": 1'),
        ("[]", '"version": 1'),
        ('{"version": 1, "answers": []}', "answers: List should have at least 1"),
        ('{"version": 1, "answers": [], "answers": []}', "'answers' appears twice"),
        (known(text=" "), r"answers\[0\]: give the text"),
        (known(text="b", txet="c"), r"answers\[0\].txet"),
        (known(token_ids=[-1]), r"token_ids\[0\]"),
        (known(token_ids=[1, 2], logprobs=[{"1": -1}]), "one entry for each"),
        (known(token_ids=[1], logprobs=[{"2": -1}]), "must score its token"),
        (known(text="b", prompt_logprobs=[float("nan")]), "finite"),
    ],
)
def test_a_bad_file_of_answers_says_where(tmp_path, content, complaint):
    (tmp_path / "answers.json").write_text(content)
    with pytest.raises(StartupError, match=f"answers.json.*{complaint}"):
        read_expectations(str(tmp_path / "answers.json"))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", '\ufeffone \r\n\r\n"two"\u2028three', ["one ", '"two"\u2028three']),
        ("p.json", '[\n"one",\n{"prompt": "two"}\n]', ["one", "two"]),
        ("p.JSONL", '"one\\n"\n{"prompt": "two", "id": 2}\n', ["one\n", "two"]),
    ],
)
def test_prompts(tmp_path, name, content, prompts):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(str(tmp_path / name)) == prompts


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"\n", "no prompts"), (b'"a"\n{"text": "b"}', "line 2"), (b'"a"\nb', "line 2"), (b'"\xe9"', "UTF-8")],
)
def test_a_bad_file_of_prompts_says_why(tmp_path, content, complaint):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(StartupError, match=complaint):
        read_prompts(str(tmp_path / "p.jsonl"))
