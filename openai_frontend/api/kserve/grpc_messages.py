"""KServe's protocol buffers, to and from the core's messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import service_pb2

from engine.remote_triton.tensors import MAX_RANK, to_bytes
from openai_frontend.api.kserve.types import (
    MAX_ID_LENGTH,
    MAX_NAMES,
    VERSION,
    Inference,
    InputTensor,
    OutputTensor,
    check_tensor_parameters,
    refusal,
)
from openai_frontend.errors import InvalidRequest
from openai_frontend.generation.limits import check_limit

# Where the values of a tensor stand when they are not sent raw, for the types that some model takes.
CONTENTS = {
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "BYTES": "bytes_contents",
}


def read_inference(message: Any) -> Inference:
    check_limit(len(message.id), MAX_ID_LENGTH, "id", "characters")
    for field in ("inputs", "outputs", "parameters"):
        check_limit(len(getattr(message, field)), MAX_NAMES, field, "entries")
    for tensor in (*message.inputs, *message.outputs):
        check_tensor_parameters(tensor.name, tensor.parameters)
    raw = message.raw_input_contents
    if len(raw) > len(message.inputs):
        raise InvalidRequest(f"`raw_input_contents` has {len(raw)} entries for {len(message.inputs)} inputs.")
    inputs = []
    for position, tensor in enumerate(message.inputs):
        if raw and (position >= len(raw) or tensor.contents.ListFields()):
            raise refusal(tensor.name, "must be in `raw_input_contents`, and only there, if any input is")
        data = raw[position] if raw else _values(tensor)
        inputs.append(InputTensor(tensor.name, tensor.datatype, tensor.shape[: MAX_RANK + 1], data))
    parameters = {}
    for name, value in message.parameters.items():
        set_field = value.WhichOneof("parameter_choice")
        if set_field:
            parameters[name] = getattr(value, set_field)
    outputs = [tensor.name for tensor in message.outputs]
    return Inference(message.model_name, message.model_version, inputs, outputs, parameters)


def _values(tensor: Any) -> list[Any]:
    if tensor.datatype not in CONTENTS:
        return []  # No model takes this type, so the input is refused later, by name.
    return list(getattr(tensor.contents, CONTENTS[tensor.datatype]))


def write_outputs(response: Any, model: str, request_id: str, outputs: Sequence[OutputTensor]) -> None:
    """Fill in a ModelInferResponse."""
    response.model_name = model
    response.model_version = VERSION
    response.id = request_id
    for output in outputs:
        response.outputs.add(name=output.name, datatype=output.datatype, shape=output.array.shape)
        response.raw_output_contents.append(to_bytes(output.name, output.datatype, output.array))


def stream_response(
    model: str, request_id: str, outputs: Sequence[OutputTensor], final: bool, error: str = ""
) -> bytes:
    message = service_pb2.ModelStreamInferResponse(error_message=error)
    write_outputs(message.infer_response, model, request_id, outputs)
    message.infer_response.parameters["triton_final_response"].bool_param = final
    raw: bytes = message.SerializeToString()
    return raw
