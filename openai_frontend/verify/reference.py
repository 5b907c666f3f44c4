"""The right answers: transformers in float32 on the CPU, sharing no code with any engine."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from openai_frontend.errors import StartupError
from openai_frontend.verify.answers import Answer

RIVALS = 5
OTHERWISE = "Name another with --reference, or check known answers with --expect."


class Reference:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        source: dict[str, Any] = {"trust_remote_code": trust_remote_code, "local_files_only": True}
        loader: Any = transformers.AutoModelForCausalLM
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **source)
            with torch.device("meta"):
                _check_room(loader.from_config(config, trust_remote_code=trust_remote_code).num_parameters())
            model, loading = loader.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **source
            )
        except StartupError:
            raise
        except Exception as error:  # Each file format and quantizer fails in its own way.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise StartupError(f"transformers cannot load {folder}: {reason}. {OTHERWISE}") from error
        if missing := sorted(loading["missing_keys"]):  # which transformers fills with random numbers
            raise StartupError(f"The reference in {folder} lacks weights, such as {missing[0]}. {OTHERWISE}")
        defaults: Any = transformers.GenerationConfig
        model.generation_config = defaults()  # greedy, with none of the model's own penalties
        self._model = model.eval().requires_grad_(False)

    def along(self, prompt_ids: list[int], given: Answer) -> Answer:
        """The likeliest token at each position of `given`, which it follows even where it disagrees."""
        ids = prompt_ids + given.token_ids
        rows = self._model(self._tensor(ids), use_cache=False).logits[0]
        scores, prompt_scores = [], []
        for position, (row, token) in enumerate(zip(rows, ids[1:], strict=False), 1 - len(prompt_ids)):
            logprobs = row.double().log_softmax(-1)
            if position < 0:
                prompt_scores.append(float(logprobs[token]))
            else:
                theirs = given.logprobs[position] if given.logprobs else {}
                wanted = [*logprobs.topk(RIVALS).indices.tolist(), token, *theirs]
                scores.append({rival: float(logprobs[rival]) for rival in wanted if rival < len(logprobs)})
        return Answer(given.prompt, "", [next(iter(entry)) for entry in scores], scores, prompt_scores)

    def alone(self, prompt: str, prompt_ids: list[int], limit: int, ending_ids: Collection[int]) -> Answer:
        """Its own greedy answer, for an engine whose tokens are not known."""
        ids = self._tensor(prompt_ids)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            eos_token_id=list(ending_ids) or None,
            pad_token_id=0,
        )
        own = Answer(prompt, token_ids=output[0, len(prompt_ids) :].tolist())
        return replace(self.along(prompt_ids, own), token_ids=own.token_ids)

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        if max(ids) >= self._model.get_input_embeddings().num_embeddings:
            raise StartupError(f"The reference has no token {max(ids)}, so it is another model. {OTHERWISE}")
        return torch.tensor([ids])


def _check_room(parameters: int) -> None:
    """Refuse before loading, since a process that outgrows its memory is killed without a word."""
    needed, free = parameters * 4 / 2**30, psutil.virtual_memory().available / 2**30
    if needed > free:
        raise StartupError(
            f"The float32 reference needs {needed:.1f} GiB of memory, and {free:.1f} GiB is free. "
            "Check known answers with --expect instead."
        )
