"""Tiny random models, and the uncached forward pass that an engine's output is compared with.

The engine runs on CUDA where there is a GPU, unless CUDA_VISIBLE_DEVICES is empty. The reference always
runs on the CPU.
"""

import asyncio
from contextlib import asynccontextmanager

from engine.config import EngineConfig
from engine.local import load
from engine.protocol import Request, Sampling, Step
from tests.support.models import hf_tokenizer

VOCAB = 96
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_model(folder, family="llama", **options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {name: value for name, value in (SIZES | options).items() if value != "omit"}
    return save(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)), folder)


def save_chat_model(folder):
    """A tiny Llama with SmolLM2's tokenizer and chat template."""
    tokenizer = hf_tokenizer()
    tokenizer.save_pretrained(folder)
    return save_model(
        folder,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=False,
        initializer_range=0.5,  # so that a few tokens are much likelier than the rest, as in a real model
    )


def save(model, folder):
    import torch

    for weight in model.parameters():
        if weight.dim() == 1:  # norms and biases start neutral, which would hide their being left out
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def reference_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def reference_logprobs(model, ids):
    """From one pass with no cache. A lone token is doubled, or a recurrent layer may reuse old state."""
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([ids if ids[1:] else ids * 2]), use_cache=False).logits
    return logits[0, : len(ids)].log_softmax(-1)


def config_for(folder, **options):
    defaults = {"context_length": 256, "vocab_size": VOCAB, "dtype": "float32"}
    return EngineConfig("embedded", str(folder), **defaults | options)


@asynccontextmanager
async def running(folder, tokenizer=None, **options):
    engine = load(config_for(folder, **options), tokenizer)
    try:
        yield engine
    finally:
        await engine.close()


def prompt(length, seed=0):
    import random

    return random.Random(seed).choices(range(3, VOCAB), k=length)


def request(ids, max_tokens=6, *, adapter=None, salt=None, **sampling):
    return Request(ids, Sampling(max_tokens, **{"temperature": 0} | sampling), None, adapter, salt)


async def collect(stream):
    """A whole stream as one step."""
    steps = [step async for step in stream]
    return Step(
        [token for step in steps for token in step.token_ids],
        steps[-1].finish,
        [entry for step in steps for entry in step.logprobs or ()],
        steps[0].prompt_logprobs,
        steps[0].cached_tokens,
    )


async def answers(engine, *requests):
    return await asyncio.gather(*[collect(engine.generate(each)) for each in requests])
