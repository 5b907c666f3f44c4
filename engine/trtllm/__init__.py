"""TensorRT-LLM in this process, through its `LLM` API. Importing this does not import that library.

`startup` builds the engine from `options` and `lora`; `features` says what the installed release honours;
`adapter` serves requests, with `submission` on the way in and `results` on the way out.
"""

from engine.trtllm.availability import unusable_reason
from engine.trtllm.checkpoint import check_checkpoint
from engine.trtllm.startup import load

__all__ = ["check_checkpoint", "load", "unusable_reason"]
