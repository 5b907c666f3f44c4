"""An embedder and a reranker give over KServe and /invocations what their OpenAI routes do."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.openai_frontend.api.kserve.clients import KSERVE, TRANSPORTS, Triton
from tests.support.models import EMBEDDER, RERANKER, model_folder
from tests.support.server import NAME, serve

pytestmark = pytest.mark.slow

TEXTS = ["Bananas are yellow.", "Berlin is the capital of Germany.", " Ünïcode 漢字 "]


@pytest.fixture(scope="module")
def embedder():
    with serve(model_folder(EMBEDDER), "--served-model-name", NAME, *KSERVE) as running:
        yield running


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_embeddings_are_those_of_the_openai_route(embedder, transport):
    expected = [item.embedding for item in embedder.openai.embeddings.create(model=NAME, input=TEXTS).data]
    with Triton(embedder, transport) as triton:
        [output] = triton.json("get_model_metadata", NAME)["outputs"]
        assert (output["name"], output["datatype"], int(output["shape"][1])) == ("embedding", "FP32", 384)
        for shape in [(3,), (3, 1), (1, 3)]:
            rows = triton.infer({"text_input": np.array(TEXTS, object).reshape(shape)}).as_numpy("embedding")
            assert rows.dtype == np.float32 and rows.tolist() == expected
        assert triton.infer({"text_input": TEXTS, "dimensions": 8}).as_numpy("embedding").shape == (3, 8)
        with pytest.raises(InferenceServerException, match="'text_input' is required"):
            triton.infer({"text_input": np.array([], object)})
        with pytest.raises(InferenceServerException, match="`normalize` is not supported"):
            triton.infer({"text_input": TEXTS}, parameters={"normalize": False})


def test_invocations_embeds_either_body(embedder):
    expected = embedder.http.post("/v1/embeddings", json={"model": NAME, "input": TEXTS}).json()
    assert embedder.http.post("/invocations", json={"input": TEXTS}).json() == expected
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [3], "data": TEXTS}
    [output] = embedder.http.post("/invocations", json={"inputs": [tensor]}).json()["outputs"]
    assert np.allclose(
        np.reshape(output["data"], output["shape"]), [e["embedding"] for e in expected["data"]]
    )
    assert (
        "`infer`" in embedder.http.post("/invocations", json={"text_input": "a"}).json()["error"]["message"]
    )


def test_scores_are_those_of_the_rerank_route_in_the_documents_order():
    body = {"query": "What is the capital of Germany?", "documents": TEXTS}
    with serve(model_folder(RERANKER), "--served-model-name", NAME, *KSERVE) as server:
        results = server.http.post("/v1/rerank", json=body | {"model": NAME}).json()["results"]
        assert server.http.post("/invocations", json=body).json()["results"] == results
        expected = [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]
        for transport in TRANSPORTS:
            with Triton(server, transport) as triton:
                assert triton.infer(body).as_numpy("scores").tolist() == expected
