import yaml

from .._standin.profile import OLD
from .llm_args import KvCacheConfig, LoraConfig, _DecodingConfig


def update_llm_args_with_extra_options(llm_args, extra_llm_api_options):
    with open(extra_llm_api_options) as file:
        extra = yaml.safe_load(file)
    if extra is None and not OLD:
        extra = {}
    if "kv_cache_config" in extra and not OLD:  # in 1.2 an empty file fails here
        extra["kv_cache_config"] = {**dict(llm_args.get("kv_cache_config") or {}), **extra["kv_cache_config"]}
    blocks = {
        "kv_cache_config": KvCacheConfig,
        "lora_config": LoraConfig,
        "speculative_config": _DecodingConfig,
    }
    return llm_args | {
        name: blocks[name](**value) if name in blocks else value for name, value in extra.items()
    }
