"""Text to token ids and back. transformers is imported only when a tokenizer is loaded."""

from openai_frontend.models.text.detokenizer import Detokenizer
from openai_frontend.models.text.loading import hide_torch
from openai_frontend.models.text.prompt import RenderedPrompt
from openai_frontend.models.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "RenderedPrompt", "Tokenizer", "hide_torch"]
