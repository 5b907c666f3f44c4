from ..executor.request import LoRARequest
from ..executor.result import CompletionOutput, RequestOutput
from ..executor.utils import RequestError
from ..sampling_params import GuidedDecodingParams, SamplingParams
from .llm import LLM
from .llm_args import KvCacheConfig

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]
