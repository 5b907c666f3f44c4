"""An answer to one prompt, whoever gave it, and the prompts that are asked by default."""

from __future__ import annotations

from dataclasses import dataclass, field

from openai_frontend.models.text import Tokenizer


@dataclass(frozen=True)
class Answer:
    """A greedy continuation. What its source cannot tell is empty."""

    prompt: str
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # at each position: its token and rivals
    prompt_logprobs: list[float] = field(default_factory=list)  # of each prompt token but the first


def built_in_prompts(tokenizer: Tokenizer) -> list[str]:
    """Unlike in script and length, so that they share a batch unevenly and one spans several cache blocks."""
    crates = " ".join(f"Crate {number} weighs {number * 37 % 90 + 10} kg." for number in range(1, 25))
    prompts = [
        "The",
        "The three largest planets in the solar system are",
        "When the ferry finally reached the island, Mara found that",
        'def median(values):\n    """Return the middle value of a list."""\n',
        "12 + 7 = 19\n31 + 46 = 77\n58 + 27 =",
        '{"name": "Lisbon", "country": "Portugal", "population":',
        "Le café était fermé. Die Straße war leer. 今天的天气很好，我们",
        f"{crates}\nQuestion: What does crate 3 weigh?\nAnswer:",
    ]
    if isinstance(tokenizer.hf.chat_template, str):
        turn = {"role": "user", "content": "Why is the sky blue? Answer in one sentence."}
        prompts.append(tokenizer.hf.apply_chat_template([turn], tokenize=False, add_generation_prompt=True))
    return prompts


def prompt_ids(prompt: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(tokenizer.without_start(prompt), True)
