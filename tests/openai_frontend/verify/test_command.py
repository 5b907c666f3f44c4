"""The command, from its flags to its report and exit status."""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from engine.errors import StartupError
from openai_frontend import verify
from openai_frontend.models.text import Tokenizer
from tests.support.models import SMOL, model_folder

PROMPT = "The three largest planets in the solar system are"


@pytest.fixture(scope="module")
def load_once():
    return cache(Tokenizer.load)


@pytest.fixture
def run(capsys, monkeypatch, load_once):
    monkeypatch.setattr(Tokenizer, "load", load_once)  # which is most of a run's time

    def run(*words):
        parser = argparse.ArgumentParser()
        verify.add_arguments(parser)
        status = verify.run(parser.parse_args([str(word) for word in words]))
        output = capsys.readouterr().out
        return status, json.loads(output) if "--json" in words else output

    return run


@pytest.fixture
def replay(tmp_path):
    """Flags for an engine that always says `output`."""

    def flags(output):
        (tmp_path / "script.jsonl").write_text(json.dumps({"output": output}))
        return (
            model_folder(SMOL, weights=False),
            "--engine",
            "replay",
            "--replay-file",
            tmp_path / "script.jsonl",
        )

    return flags


@pytest.fixture
def triton():
    """Starts a stand-in of some kind, and gives it with the flags that reach it."""
    from tests.engine.remote_triton.standins import start

    started = []

    def flags(kind):
        started.append(standin := start(kind))
        return standin, (model_folder(SMOL, weights=False), "--engine", "triton", "--triton-url", standin.url)

    yield flags
    for standin in started:
        standin.stop()


def test_recorded_answers_pass_and_changed_ones_fail(run, replay, tmp_path):
    answers = tmp_path / "answers.json"
    assert run(*replay(" one two three"), "--write-expect", answers, "--dtype", "float32") == (0, "")
    status, report = run(*replay(" one two three"), "--expect", answers, "--dtype", "float32", "--json")
    assert (status, report["passed"], report["notes"]) == (0, True, [])
    assert (report["agreeing"], report["tokens"], report["largest_logprob_difference"]) == (27, 27, 0)

    status, table = run(*replay(" one two four"), "--expect", answers)
    assert status == 1 and "FAILED on 9 of 9 prompts: 18 of 27 tokens agree" in table
    assert "token 2: ' four' for ' three'" in table and "--dtype is auto" in table


@pytest.mark.parametrize(("kind", "note"), [("tokens", "no logprobs"), ("vllm", "only text")])
def test_an_engine_is_compared_by_what_it_has(run, triton, tmp_path, kind, note):
    standin, flags = triton(kind)
    answers = tmp_path / "answers.json"
    answers.write_text(json.dumps({"version": 1, "answers": [{"prompt": PROMPT, "text": "Jupiter"}]}))
    for standin.script, expected in ((" Jupiter and more", 0), (" Mars", 1)):
        status, table = run(*flags, "--expect", answers)
        assert status == expected and f"Note: This engine gives {note}" in table
    standin.stop()
    with pytest.raises(StartupError, match="not available"):
        run(*flags, "--expect", answers)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--expect", "a", "--prompts", "b"], "Drop --prompts"),
        (["--expect", "absent.json"], "Cannot read absent.json"),
        (["--max-tokens", "0"], "at least 1"),
        (["--tolerance", "nan"], "from 0 up"),
        (["--write-expect", "absent/a.json"], "folder does not exist"),
        (["--write-expect", "a.json", "--max-model-len", "132"], "'Crate 1.*room for 100"),
    ],
)
def test_a_mistake_is_one_line(run, replay, monkeypatch, tmp_path, flags, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=complaint):
        run(*replay("a"), *flags)


def test_the_flags_load_nothing_heavy():
    heavy = {"torch", "transformers", "numpy", "grpc", "pydantic"}
    check = f"import sys, openai_frontend.verify; sys.exit(bool({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
class TestRealModel:
    FLOAT32 = ("--engine", "embedded", "--dtype", "float32")

    @pytest.fixture(scope="class")
    @staticmethod
    def damaged(tmp_path_factory):
        """A copy in which one of the 211 matrices is 2% too large, which hardly changes what it says."""
        from safetensors.torch import load_file, save_file

        source, copy = Path(model_folder(SMOL)), tmp_path_factory.mktemp("damaged") / "model"
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        weights = load_file(source / "model.safetensors")
        weights["model.layers.15.self_attn.o_proj.weight"] *= 1.02
        save_file(weights, copy / "model.safetensors", {"format": "pt"})
        yield copy
        shutil.rmtree(copy)

    def test_an_engine_that_is_right_but_stops_early_fails(self, run, monkeypatch):
        from openai_frontend.verify import command

        answer = command._answer

        async def stop_early(engine, plan, prompt, request):
            return await answer(
                engine, plan, prompt, replace(request, sampling=replace(request.sampling, max_tokens=1))
            )

        monkeypatch.setattr(command, "_answer", stop_early)
        assert run(model_folder(SMOL), *self.FLOAT32, "--max-tokens", 3)[0] == 1

    def test_the_embedded_engine_passes_to_four_decimals(self):
        command = [
            sys.executable,
            "-m",
            "openai_frontend",
            "verify",
            model_folder(SMOL),
            *self.FLOAT32,
            "--json",
        ]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        assert report["passed"] and report["agreeing"] == report["tokens"] > 200
        assert {prompt["compared_by"] for prompt in report["prompts"]} == {"logprobs"}
        assert report["largest_logprob_difference"] < 1.5e-4  # numpy's "to four decimals"

    def test_a_damaged_matrix_fails_against_the_reference(self, run, damaged):
        flags = (*self.FLOAT32, "--max-tokens", 4, "--json")
        status, report = run(damaged, *flags, "--reference", model_folder(SMOL))
        assert status == 1 and not any(prompt["passed"] for prompt in report["prompts"])

    def test_a_damaged_matrix_fails_against_the_intact_answers(self, run, damaged, tmp_path):
        answers, intact = tmp_path / "answers.json", model_folder(SMOL)
        run(intact, *self.FLOAT32, "--max-tokens", 4, "--write-expect", answers)
        assert run(intact, *self.FLOAT32, "--expect", answers)[0] == 0
        assert run(damaged, *self.FLOAT32, "--expect", answers)[0] == 1

    @pytest.mark.parametrize("kind", ["tokens", "vllm"])
    def test_a_remote_engine_is_held_to_the_reference(self, run, triton, tmp_path, kind):
        standin, flags = triton(kind)
        (tmp_path / "prompts.txt").write_text("1, 2, 3, 4, 5, 6, 7,")
        flags += ("--reference", model_folder(SMOL), "--prompts", tmp_path / "prompts.txt", "--max-tokens", 5)
        for standin.script, expected in ((" 8, 9, 10", 0), (" 8, 3, 10", 1)):
            assert run(*flags)[0] == expected
