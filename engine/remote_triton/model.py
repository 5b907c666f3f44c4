"""What a Triton server says of one model, and that model's tensors to and from the wire."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tritonclient.grpc import InferInput

from engine.remote_triton.tensors import DATATYPES, TensorError, from_bytes, from_json

Values = dict[str, Any]  # by input name: a scalar, a flat list, or an array; all without a batch dimension
Outputs = dict[str, list[Any]]  # by output name, flattened


@dataclass(frozen=True, slots=True)
class Input:
    datatype: str
    rank: int  # with the batch dimension, if the model has one
    required: bool


@dataclass(frozen=True, slots=True)
class RemoteModel:
    name: str
    inputs: Mapping[str, Input]
    outputs: frozenset[str]
    decoupled: bool  # may answer a request many times
    parameters: Mapping[str, str]  # its own, over those of the models that it calls

    def flag(self, name: str, default: bool) -> bool:
        """A parameter as the backends read it: an unfilled template leaves the default."""
        value = self.parameters.get(name, "").lower()
        if value in ("true", "t", "yes", "y", "1"):
            return True
        return default and value not in ("false", "f", "no", "n", "0")

    def encode(self, values: Values) -> list[InferInput]:
        """The values that this model has inputs for, in its types and ranks."""
        tensors = []
        for name, value in values.items():
            if value is None or name not in self.inputs:
                continue
            datatype, rank = self.inputs[name].datatype, self.inputs[name].rank
            if isinstance(value, np.ndarray):
                array = value.astype(DATATYPES[datatype])
            else:
                items = value if isinstance(value, list) else [value]
                array = from_json(name, datatype, [len(items)], items)
            array = array.reshape((1,) * (rank - array.ndim) + array.shape)
            tensor = InferInput(name, list(array.shape), datatype)
            tensor.set_data_from_numpy(array)
            tensors.append(tensor)
        return tensors


def decode(response: Any) -> Outputs:
    outputs = {}
    for index, tensor in enumerate(response.outputs):
        if index >= len(response.raw_output_contents):
            raise TensorError(tensor.name, "came without raw contents")
        raw = response.raw_output_contents[index]
        outputs[tensor.name] = from_bytes(tensor.name, tensor.datatype, [*tensor.shape], raw).ravel().tolist()
    return outputs


def read_model(client: Any, name: str, timeout: float) -> RemoteModel:
    """Ask tritonclient's blocking client."""
    metadata = client.get_model_metadata(name, client_timeout=timeout)
    config = client.get_model_config(name, client_timeout=timeout).config
    parts = [client.get_model_config(part, client_timeout=timeout).config for part in _parts(config)]
    required = {tensor.name for tensor in config.input if not tensor.optional}
    return RemoteModel(
        name=name,
        inputs={t.name: Input(t.datatype, len(t.shape), t.name in required) for t in metadata.inputs},
        outputs=frozenset(tensor.name for tensor in metadata.outputs),
        decoupled=any(
            each.model_transaction_policy.decoupled
            for each in ([config, *parts] if config.ensemble_scheduling.step else [config])
        ),
        parameters={
            key: value.string_value for each in (*parts, config) for key, value in each.parameters.items()
        },
    )


def _parts(config: Any) -> list[str]:
    """The models that an ensemble or TensorRT-LLM's BLS model calls. Their parameters decide its habits."""
    if "accumulate_tokens" not in config.parameters:
        return [step.model_name for step in config.ensemble_scheduling.step]
    named = config.parameters.get("tensorrt_llm_model_name")
    core = named.string_value if named else ""
    return ["preprocessing", core if core and "${" not in core else "tensorrt_llm", "postprocessing"]
