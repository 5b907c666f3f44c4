"""What only gRPC has: streams of requests, typed contents, and cancelled calls."""

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from openai_frontend.api.kserve import grpc_stream
from tests.openai_frontend.api.kserve.clients import ANSWER, is_final, texts
from tests.openai_frontend.operations.watching import Scrape, settled
from tests.support.server import NAME, wait_until

HELLO = {"text_input": "hello", "max_tokens": 50, "stream": True}
ENDLESS = {"text_input": "go", "max_tokens": 99_000, "stream": True}
PROMPT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
TYPED = PROMPT | {"contents": {"bytes_contents": [b"hello"]}}
LIMIT = {"name": "max_tokens", "datatype": "INT32", "shape": [1]}
RAW = b"\5\0\0\0hello"


def joined(results):
    return "".join(texts(result)[0] for result in results)


def count(server, status):
    settled(server)
    return Scrape(server.http.get("/metrics").text)("requests_total", status=str(status))


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.urls["grpc"]) as opened:
        yield opened


def test_requests_share_a_stream_and_each_is_counted(rpc, server):
    before, results = count(server, 200), {"a": [], "b": [], "c": []}
    with rpc.stream() as stream:
        for name in results:
            stream.send(HELLO | {"stream": name != "c"}, request_id=name)
        for result in [result for _ in results for result in stream.until_final()]:
            results[result.get_response().id].append(result)
        assert count(server, 200) == before + 3  # which also shows that an idle stream holds up no drain
    for of_one in results.values():
        assert joined(of_one) == ANSWER
        assert [is_final(result) for result in of_one] == [False] * (len(of_one) - 1) + [True]
    assert len(results["c"]) == 1


def test_an_empty_final_response_comes_on_request(rpc):
    with rpc.stream() as stream:
        stream.send(HELLO, enable_empty_final_response=True)
        *results, last = stream.until_final()
    assert joined(results) == ANSWER
    assert not last.get_response().outputs


def test_errors_are_in_band_and_spare_the_stream(channel):
    def request(name, prompt, model=NAME):
        inputs = [PROMPT | {"contents": {"bytes_contents": [prompt]}}]
        return service_pb2.ModelInferRequest(model_name=model, id=name, inputs=inputs).SerializeToString()

    call = channel.stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )
    sent = [b"\xff", request("lost", b"a", "nobody"), request("broken", b"break"), request("fine", b"hello")]
    responses = {response.infer_response.id: response for response in call(iter(sent), timeout=60)}
    assert "not a valid ModelInferRequest" in responses[""].error_message
    assert "`nobody` does not exist" in responses["lost"].error_message
    assert "The engine failed" in responses["broken"].error_message
    assert responses["fine"].infer_response.raw_output_contents[0][4:].decode() == ANSWER
    assert all(r.infer_response.parameters["triton_final_response"].bool_param for r in responses.values())


def test_a_stream_runs_a_bounded_number_at_once(rpc, monkeypatch):
    monkeypatch.setattr(grpc_stream, "MAX_RUNNING", 1)
    with rpc.stream() as stream:
        stream.send(ENDLESS | {"max_tokens": 40, "stream": False}, request_id="long")
        stream.send(ENDLESS | {"max_tokens": 1}, request_id="short")
        assert [stream.next().get_response().id for _ in range(2)] == ["long", "short"]


def test_cancelling_a_stream_aborts_all_its_requests(rpc, server):
    before = count(server, 499)
    with rpc.stream() as stream:
        stream.send(ENDLESS)
        stream.send(ENDLESS | {"stream": False})
        assert not is_final(stream.next())
        wait_until(lambda: server.on_loop(lambda: server.model.report().running) == 2)
    wait_until(lambda: not server.live_requests())
    assert count(server, 499) == before + 2


def test_cancelling_a_call_aborts_its_request(rpc, server):
    call = rpc.client.async_infer(NAME, rpc.inputs(ENDLESS), lambda result, error: None)
    wait_until(server.live_requests)
    call.cancel()
    wait_until(lambda: not server.live_requests())


@pytest.mark.parametrize("tail", [b"\xff", b"\x2a\x7f", b"\x0b", b"\xff" * 20, b"\x2a\x01\x80"])
def test_a_large_message_is_measured_and_may_be_broken(channel, tail):
    large = service_pb2.ModelInferRequest(
        model_name=NAME,
        inputs=[PROMPT | {"contents": {"bytes_contents": [b"hello" * 1000]}}],
        parameters={"max_tokens": {"int64_param": 1}, "top_p": {"double_param": 0.5}},
    ).SerializeToString()
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert service_pb2.ModelInferResponse.FromString(infer(large)).outputs
    with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
        infer(large + tail)


def test_typed_contents_are_read_and_the_request_id_comes_back(channel):
    request = service_pb2.ModelInferRequest(
        model_name=NAME, inputs=[TYPED, LIMIT | {"contents": {"int_contents": [50]}}]
    )
    infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
    response, call = infer.with_call(request, metadata=[("x-request-id", "mine"), ("trace-bin", b"\xff")])
    assert response.raw_output_contents[0][4:].decode() == ANSWER
    assert dict(call.trailing_metadata())["x-request-id"] == "mine"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": [PROMPT, LIMIT], "raw_input_contents": [RAW, b"\1"]}, "'max_tokens' has 1 bytes"),
        ({"inputs": [PROMPT, LIMIT], "raw_input_contents": [RAW]}, "'max_tokens' must be in `raw_input"),
        ({"inputs": [TYPED], "raw_input_contents": [RAW]}, "'text_input' must be in `raw_input"),
        ({"inputs": [PROMPT], "raw_input_contents": [RAW, RAW]}, "2 entries for 1 inputs"),
        ({"inputs": [PROMPT]}, "'text_input' has 0 elements"),
        ({"inputs": [TYPED | {"shape": [-1]}]}, "'text_input' must have only integers from 0"),
        ({"inputs": [LIMIT | {"contents": {"int_contents": [1] * 2001}}]}, "limit of 2000 values"),
        ({"inputs": [PROMPT | {"contents": {"bytes_contents": [b""] * 2001}}]}, "limit of 2000 values"),
        ({"inputs": [TYPED] * 257}, "`inputs` is too large"),
        ({"inputs": [TYPED], "id": "i" * 2000}, "`id` is too large"),
        ({"inputs": [TYPED | {"name": "漢" * 9000}]}, "is not an input"),
    ],
)
def test_a_malformed_message_is_refused(channel, fields, message):
    with pytest.raises(grpc.RpcError) as refused:
        request = service_pb2.ModelInferRequest(model_name=NAME, **fields)
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in refused.value.details()
