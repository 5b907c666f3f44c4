"""An inference request and its outputs, as both transports see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from openai_frontend.errors import InvalidRequest

VERSION = "1"  # the only one that a model has
MAX_NAMES = 256  # inputs, outputs or parameters in one request
MAX_ID_LENGTH = 1024  # every response repeats the id


@dataclass(frozen=True, slots=True)
class InputTensor:
    """A tensor as it arrived: nothing in it has been checked or decoded."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | memoryview | list[Any]  # raw contents, or values


@dataclass(frozen=True, slots=True)
class OutputTensor:
    name: str
    datatype: str
    array: NDArray[Any]


@dataclass(frozen=True, slots=True)
class Inference:
    model: str
    version: str  # empty for any
    inputs: Sequence[InputTensor]
    outputs: Sequence[str]  # empty for the model's usual ones
    parameters: Mapping[str, Any]


def refusal(name: str, problem: str) -> InvalidRequest:
    """An error about one tensor, worded as the codec's are."""
    return InvalidRequest(f"Tensor {name[:100]!r} {problem}.", name[:100])


def check_tensor_parameters(name: str, parameters: Mapping[str, Any]) -> None:
    """Refuse the extensions that would put a tensor elsewhere, or change what it holds."""
    if "shared_memory_region" in parameters:
        raise refusal(name, "has `shared_memory_region`, but shared memory is not supported")
    if "classification" in parameters:
        raise refusal(name, "has `classification`, which is not supported")
