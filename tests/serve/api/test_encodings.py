"""One server with several models, through the `openai` client."""

import json

import numpy as np
import openai
import pytest

import infopt
from infopt.serve.api.encodings import MAX_TEXTS
from tests.serve.api.servers import served_by_command
from tests.tiny_encoders import texts_of

TEXTS = texts_of(4, 30, 9)


@pytest.fixture(scope="module")
def api(artifact, embedder, reranker):
    with served_by_command(artifact, embedder, reranker, "--threads", 1) as (_, address):
        yield address


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_those_of_embed(api, embedder, options):
    reply = api.client.embeddings.create(model="embedder", input=TEXTS, **options)
    assert np.array_equal(np.float32([each.embedding for each in reply.data]), infopt.load(embedder).embed(TEXTS))
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", 4 + 30 + 9 + 3 * 2)


def test_embeddings_take_token_ids_fewer_dimensions_and_nothing(api, embedder):
    expected = infopt.load(embedder).embed([[0, 9, 2]])[0, :8]
    (found,) = api.client.embeddings.create(model="embedder", input=[0, 9, 2], dimensions=8).data
    assert found.embedding == pytest.approx(expected / np.linalg.norm(expected), abs=1e-6)
    assert json.loads(api.ask("/v1/embeddings", {"input": []})[1])["data"] == []
    assert "cut" in api.client.embeddings.create(model="embedder", input=texts_of(500)).warning


def test_documents_come_back_in_the_order_of_their_scores(api, reranker):
    scores = infopt.load(reranker).rerank("w1", TEXTS)
    body = {"model": "reranker", "query": "w1", "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
    assert api.client.post("/rerank", body=body, cast_to=object)["results"] == [
        {"index": x, "relevance_score": scores[x], "document": {"text": TEXTS[x]}} for x in np.argsort(-scores)[:2]
    ]


def test_a_request_chooses_its_model_by_name(api, model):
    assert [each.id for each in api.client.models.list()] == ["tiny", "embedder", "reranker"]
    reply = api.client.completions.create(model="tiny", prompt="a", max_tokens=5)
    assert reply.choices[0].text == model.generate("a", 5).text
    with pytest.raises(openai.NotFoundError, match="'tiny', 'embedder', 'reranker'"):
        api.client.embeddings.create(model="other", input="w1")
    with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
        api.client.completions.create(model="embedder", prompt="a")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": ["w1"] * (MAX_TEXTS + 1)}, "the limit is"),
        ({"input": [[10**7]]}, "must lie between"),
        ({"input": "w1", "dimensions": 65}, "only 64"),
        ({"input": "\ud800"}, "Unicode"),
        ({"input": None}, "input"),
    ],
)
def test_a_bad_request_gets_a_400(api, body, cause):
    status, text = api.ask("/v1/embeddings", body)
    assert status == 400 and cause in text
