"""The routes of an embedder and a reranker. Their equality with sentence-transformers is a slow test."""

import numpy as np
import openai
import pytest

from tests.support.models import EMBEDDER, RERANKER, hf_tokenizer, model_folder
from tests.support.server import NAME, serve
from tests.support.spec import check_spec


@pytest.fixture(scope="module")
def embedder():
    with serve(model_folder(EMBEDDER), "--served-model-name", NAME) as running:
        yield running


def embed(server, texts, **fields):
    return server.http.post("/v1/embeddings", json={"model": NAME, "input": texts, **fields})


def test_a_batch_comes_back_in_order_with_exact_usage(embedder):
    texts = ["a kitten", "the price of crude oil today", "a young cat"]
    reply = embedder.openai.embeddings.create(model=NAME, input=texts)
    kitten, oil, cat = np.array([item.embedding for item in reply.data])
    assert kitten @ cat > kitten @ oil + 0.4
    assert reply.usage.prompt_tokens == sum(len(hf_tokenizer(EMBEDDER).encode(text)) for text in texts)
    short = np.array(embed(embedder, texts[0], dimensions=16).json()["data"][0]["embedding"])
    assert np.allclose(short, kitten[:16] / np.linalg.norm(kitten[:16]), atol=1e-5)


def test_the_body_follows_the_openai_document(embedder, shared):
    check_spec(shared, "CreateEmbeddingResponse", embed(embedder, ["a", "b"]).json())


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"input": [[15339, 1917]]}, "input", "check_embedding_ctx_length"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": "word " * 300}, "input", "maximum context length is 256 tokens"),
        ({"input": "word " * 300_000}, "input", "truncate_prompt_tokens"),
        ({"dimensions": 385}, "dimensions", "384"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
    ],
)
def test_refusals(embedder, fields, param, hint):
    error = embed(embedder, "a", **fields).json()["error"]
    assert error["param"] == param
    assert hint in error["message"]


def test_a_model_at_the_wrong_route_names_the_right_one(embedder):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        embedder.openai.chat.completions.create(model=NAME, messages=[{"role": "user", "content": "hi"}])


def test_the_operator_may_allow_token_ids_and_truncation():
    with serve(
        model_folder(EMBEDDER), "--served-model-name", NAME, "--allow-token-input", "--truncate-inputs"
    ) as server:
        assert embed(server, hf_tokenizer(EMBEDDER).encode("a cat")).json() == embed(server, "a cat").json()
        assert embed(server, "word " * 300_000).json()["usage"]["prompt_tokens"] == 256
        assert embed(server, [10**6]).status_code == 400


def test_reranking_puts_the_best_first():
    documents = ["Bananas are yellow.", {"text": "Berlin is the capital of Germany."}, "Germany has rivers."]
    body = {"model": NAME, "query": "What is the capital of Germany?", "documents": documents}
    with serve(model_folder(RERANKER), "--served-model-name", NAME) as server:
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        top = server.http.post("/v1/rerank", json=body | {"top_n": 1, "return_documents": False}).json()[
            "results"
        ]
    assert [result["index"] for result in results] == [1, 2, 0]
    assert results[0] == top[0] | {"document": documents[1]}
    assert len(top) == 1
