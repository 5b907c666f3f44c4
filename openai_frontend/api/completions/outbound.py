"""From a generation's updates to a text completion, or to its chunks."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from engine.protocol import TokenLogprobs
from openai_frontend.api.common.output import ChunkWriter, envelope, finite, token_text, usage_body
from openai_frontend.api.completions.schema import CompletionRequest
from openai_frontend.generation.events import Answer, Finish, ScoredToken, Text, Update
from openai_frontend.generation.generation import Generation

Position = tuple[int, TokenLogprobs | None, int]  # a token, its logprobs, and where its text starts


class ChoiceBuilder:
    """Builds one choice, in one piece or in several. The first piece echoes the prompt, if asked to."""

    def __init__(self, generation: Generation, body: CompletionRequest, source: int, index: int) -> None:
        plan = generation.plan
        self._index = index
        self._tokenizer = plan.model.tokenizer
        self._scored = body.logprobs is not None
        self._echo = bool(body.echo)
        self._prompt = prompt = plan.prompts[source // plan.job.n]
        self._prompt_text = prompt.text or ""
        if prompt.text is None and (self._echo or self._scored):
            self._prompt_text = self._tokenizer.decode(prompt.ids)

    def piece(
        self,
        text: str,
        tokens: Sequence[ScoredToken],
        prompt_logprobs: list[TokenLogprobs] | None,
        finish: Finish | None,
    ) -> dict[str, Any]:
        logprobs = None
        if self._scored:
            positions = self._prompt_positions(prompt_logprobs or []) if self._echo else []
            # Evaluation tools drop the last entry as the generated one, so an ending token needs its entry.
            ending = [finish.ending_token] if finish and finish.ending_token else []
            positions += [(t.id, t.logprobs, len(self._prompt_text) + t.offset) for t in [*tokens, *ending]]
            logprobs = self._logprobs(positions)
        if self._echo:
            text, self._echo = self._prompt_text + text, False
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finish and finish.reason,
        }

    def _prompt_positions(self, scores: list[TokenLogprobs]) -> list[Position]:
        positions: list[Position] = []
        detokenizer = self._tokenizer.detokenizer()
        offset = 0
        for token, score in zip(self._prompt.ids, [None, *scores], strict=True):
            positions.append((token, score, offset))
            text = detokenizer.feed([token])
            # A token that the tokenizer added, such as BOS, takes no room in the client's text.
            if token not in self._tokenizer.special_ids or self._prompt_text.startswith(text, offset):
                offset = min(offset + len(text), len(self._prompt_text))
        return positions

    def _logprobs(self, positions: list[Position]) -> dict[str, Any]:
        return {
            "tokens": [self._spell(token) for token, _, _ in positions],
            "token_logprobs": [score and finite(score.logprob) for _, score, _ in positions],
            "top_logprobs": [score and self._alternatives(token, score) for token, score, _ in positions],
            "text_offset": [offset for _, _, offset in positions],
        }

    def _alternatives(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and always the one that stands there."""
        alternatives: dict[str, float] = {}
        for other, logprob in (*score.top, (token, score.logprob)):
            alternatives.setdefault(self._spell(other), finite(logprob))
        return alternatives

    def _spell(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))


def text_completion(generation: Generation, answers: list[Answer], body: CompletionRequest) -> dict[str, Any]:
    choices = []
    for index, source in enumerate(_best(answers, generation.plan.job.n, body.n or 1)):
        answer = answers[source]
        builder = ChoiceBuilder(generation, body, source, index)
        choices.append(builder.piece(answer.text, answer.logprobs, answer.prompt_logprobs, answer.finish))
    return {
        **envelope("cmpl", "text_completion", body.model),
        "choices": choices,
        "usage": usage_body(generation.usage),
    }


def _best(answers: list[Answer], candidates: int, n: int) -> Sequence[int]:
    """Of each prompt's candidates, the `n` with the highest logprob per token."""
    if candidates == n:
        return range(len(answers))

    def likelihood(source: int) -> float:
        answer = answers[source]
        tokens = [*answer.logprobs, answer.finish.ending_token]
        return fmean([token.logprobs.logprob for token in tokens if token] or [0.0])

    groups = (range(first, first + candidates) for first in range(0, len(answers), candidates))
    return [source for group in groups for source in sorted(group, key=likelihood, reverse=True)[:n]]


class CompletionWriter(ChunkWriter):
    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, envelope("cmpl", "text_completion", body.model), body.stream_options)
        choices = range(len(generation.plan.requests))
        self._builders = {index: ChoiceBuilder(generation, body, index, index) for index in choices}

    def write(self, update: Update) -> bytes:
        text = "".join([event.text for event in update.events if isinstance(event, Text)])
        piece = self._builders[update.choice].piece(
            text, update.logprobs, update.prompt_logprobs, update.finish
        )
        if update.finish:
            del self._builders[update.choice]
        elif not piece["text"] and not update.logprobs and not update.prompt_logprobs:
            return b""
        return self.chunk(piece)

    def heartbeat(self) -> bytes:
        return self.chunk(
            {"index": next(iter(self._builders)), "text": "", "logprobs": None, "finish_reason": None}
        )
