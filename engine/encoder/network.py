"""Loading an embedding or reranking model, and running one batch through it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn

from engine.config import EngineConfig
from engine.encoder.head import Dense, Normalize, activation_named, pool
from engine.encoder.layout import Layout, read_layout
from engine.errors import StartupError
from engine.protocol import EncoderDescription, EncoderInput

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def load_network(config: EngineConfig) -> Network:
    try:
        return Network(config)
    except StartupError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot load {config.model}: {type(error).__name__}: {reason}") from error


class Network:
    def __init__(self, config: EngineConfig) -> None:
        self._reranker = config.task == "rerank"
        layout = read_layout(Path(config.model), reranker=self._reranker)
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(automatic if config.device == "auto" else config.device)
        self._pooling = layout.pooling
        if self._reranker:
            head = [activation_named(layout.activation or "torch.nn.Sigmoid")]
        else:
            head = [Dense(folder) if kind == "Dense" else Normalize() for kind, folder in layout.head]
        self._head = nn.Sequential(*head).to(self.device).eval()
        self._model = _load_transformer(config, layout, self.device)
        self._pad_id = getattr(self._model.config, "pad_token_id", None) or 0
        self._reads_types = getattr(self._model.config, "type_vocab_size", 0) > 1
        self.description = EncoderDescription(
            context_length=min(
                config.context_length, layout.max_length or config.context_length, self._positions()
            ),
            vocab_size=self._model.get_input_embeddings().num_embeddings,
            dimensions=self.run([EncoderInput([0]), EncoderInput([0, 0])]).shape[1],
            normalized=bool(head) and isinstance(head[-1], Normalize),
        )

    def run(self, inputs: list[EncoderInput]) -> NDArray[np.float32]:
        with torch.inference_mode():
            mask = self._pad([[1] * len(item.token_ids) for item in inputs], 0)
            features = {"input_ids": self._pad([item.token_ids for item in inputs], self._pad_id)}
            if self._reads_types:
                features["token_type_ids"] = self._pad(
                    [item.type_ids or [0] * len(item.token_ids) for item in inputs], 0
                )
            output = self._model(**features, attention_mask=mask)[0].float()
            if not self._reranker:
                output = torch.cat([pool(mode, output, mask) for mode in self._pooling], dim=-1)
            rows: NDArray[np.float32] = self._head(output).cpu().numpy()
            return rows

    def _pad(self, rows: list[list[int]], filler: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=self.device)

    def _positions(self) -> int:
        """RoBERTa and its kin number positions from just past the padding id."""
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        if not isinstance(table, nn.Embedding):
            return 2**31
        return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)


def _load_transformer(config: EngineConfig, layout: Layout, device: torch.device) -> Any:
    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code}
    settings = transformers.AutoConfig.from_pretrained(layout.transformer, **options)
    loader: Any = transformers.AutoModel
    if config.task == "rerank":
        loader = transformers.AutoModelForSequenceClassification
        if settings.num_labels != 1:
            raise StartupError(f"{config.model} is not a reranker: it must be a classifier with one label.")
    elif settings.model_type in ("t5", "mt5", "umt5"):
        loader = transformers.AutoModelForTextEncoding  # the encoder half alone
    dtype = "float32" if config.dtype == "auto" and device.type == "cpu" else config.dtype
    model, loaded = loader.from_pretrained(
        layout.transformer, config=settings, dtype=dtype, output_loading_info=True, **options
    )
    # transformers fills missing weights at random. Only the pooler may be missing: embeddings never use it.
    missing = [key for key in loaded["missing_keys"] if config.task == "rerank" or "pooler" not in key]
    if missing:
        raise StartupError(f"{config.model} cannot {config.task}: it has no weights for {min(missing)}.")
    model.config.use_cache = False
    return model.to(device).eval()
