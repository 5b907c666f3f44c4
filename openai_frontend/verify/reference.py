"""The expected answers: transformers in float32 on the CPU, which shares no arithmetic with any engine."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from engine.local.memory import free_bytes
from openai_frontend.errors import StartupError
from openai_frontend.verify.answers import ALTERNATIVES, GreedyAnswer, Question

FLOAT32_BYTES = 4


def check_can_load(folder: Path, trust_remote_code: bool) -> None:
    """Refuse a model that is too large, since a process that outgrows its memory is killed without a word.

    This reads only the config, so the folder need not hold the weights yet.
    """
    with _explained(f"transformers cannot load {folder}"):
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
        )
        loader: Any = transformers.AutoModelForCausalLM
        with torch.device("meta"):
            skeleton = loader.from_config(config, trust_remote_code=trust_remote_code)
    needed = skeleton.num_parameters() * FLOAT32_BYTES
    free = free_bytes(torch.device("cpu"))
    if needed > free:
        raise StartupError(
            f"The float32 reference needs {needed / 2**30:.1f} GiB of memory, "
            f"and {free / 2**30:.1f} GiB is free."
        )


class Reference:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        check_can_load(folder, trust_remote_code)
        loader: Any = transformers.AutoModelForCausalLM
        with _explained(f"transformers cannot load {folder}"):
            model, loading = loader.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
                trust_remote_code=trust_remote_code,
                local_files_only=True,
            )
        # transformers fills missing weights with random numbers.
        missing = sorted(loading["missing_keys"])
        if missing:
            raise StartupError(f"The reference in {folder} lacks weights, such as {missing[0]}.")
        defaults: Any = transformers.GenerationConfig
        model.generation_config = defaults()  # greedy, with none of the model's own penalties
        self._model = model.eval().requires_grad_(False)

    def follow(self, prompt_ids: list[int], given: GreedyAnswer) -> GreedyAnswer:
        """The likeliest token at each position of `given`, whose tokens it reads even where it disagrees."""
        ids = self._tensor(prompt_ids + given.token_ids)
        with _explained("The reference failed"):
            logits = self._model(ids, use_cache=False).logits[0]
        # Row i of the logits predicts token i + 1.
        prompt_rows = logits[: len(prompt_ids) - 1]
        output_rows = logits[len(prompt_ids) - 1 : -1]

        prompt_logprobs = []
        for row, token in zip(prompt_rows, prompt_ids[1:], strict=True):
            prompt_logprobs.append(float(row.double().log_softmax(-1)[token]))

        likeliest = []
        logprobs = []
        for position, row in enumerate(output_rows):
            scores = row.double().log_softmax(-1)
            wanted = scores.topk(ALTERNATIVES).indices.tolist()
            likeliest.append(wanted[0])
            wanted.append(given.token_ids[position])
            if given.logprobs:
                wanted.extend(given.logprobs[position])
            logprobs.append({token: float(scores[token]) for token in wanted if token < len(scores)})
        return GreedyAnswer(given.prompt, "", likeliest, logprobs, prompt_logprobs)

    def generate(self, question: Question, prompt_ids: list[int], eos_ids: Collection[int]) -> GreedyAnswer:
        """The reference's own greedy answer, for an engine whose tokens are not known."""
        ids = self._tensor(prompt_ids)
        with _explained("The reference failed"):
            output = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=question.max_tokens,
                eos_token_id=list(eos_ids) or None,
                pad_token_id=0,
            )
        own = GreedyAnswer(question.prompt, token_ids=output[0, len(prompt_ids) :].tolist())
        return replace(self.follow(prompt_ids, own), token_ids=own.token_ids)

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        if max(ids) >= self._model.get_input_embeddings().num_embeddings:
            raise StartupError(f"The reference has no token {max(ids)}, so it is another model.")
        return torch.tensor([ids])


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Each file format, quantizer and architecture fails in its own way. Make each failure one line."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(f"{what}: {reason}.") from error
