"""/v1/embeddings and /v1/rerank, beside a chat model in one budget."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tomli_w

from launcher.settings.sizes import GIB, MIB
from launcher.tuning.monitor import Monitor
from tests.support.commands import eventually, launch, serving
from tests.support.plans import MACHINE
from tests.support.pooling_models import QUERY, TEXTS, write_embedder, write_reranker
from tests.support.pooling_reference import REFERENCE, STRIDE

pytestmark = pytest.mark.e2e

EXPECTED = json.loads(REFERENCE.read_text())
BUDGET_GIB = 1
WIDE = 2048  # dimensions, so that 2,048 vectors are 80 MiB of JSON


def write_config(folder, **models):
    tables = {name: {"name": str(model)} for name, model in models.items()}
    path = folder / "models.toml"
    path.write_text(tomli_w.dumps({"models": tables}))
    return path


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    config = write_config(
        folder,
        chat=tiny(),
        embed=write_embedder(folder / "embed"),
        wide=write_embedder(folder / "wide", "gemma", dimensions=WIDE),
        rank=write_reranker(folder / "rank"),
    )
    options = ("--gpu-memory-utilization-gb", BUDGET_GIB, "--queue-memory", "16MiB")
    with serving(f"--config={config}", *options) as server:
        yield server


def embed(server, texts, model="embed", **options):
    return server.post("/v1/embeddings", model=model, input=texts, **options)


def test_the_official_client_gets_the_same_vectors_as_floats_and_as_base64(server):
    answer = server.openai.embeddings.create(model="embed", input=TEXTS)  # it asks for base64
    vectors = np.array([item.embedding for item in answer.data])
    np.testing.assert_allclose(vectors[:, ::STRIDE], EXPECTED["embed bert None"], atol=1e-4)
    assert answer.usage.prompt_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
    floats = server.openai.embeddings.create(model="embed", input=TEXTS, encoding_format="float")
    assert floats.data == answer.data
    (item,) = embed(server, "Hello", dimensions=8, prompt_name="query").json()["data"]
    assert np.linalg.norm(item["embedding"]) == pytest.approx(1)
    assert len(item["embedding"]) == 8


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_rerank_lists_the_best_documents_first(server, path):
    documents = [text or " " for text in TEXTS]
    body = {"model": "rank", "query": QUERY, "top_n": 3, "return_documents": True}
    answer = server.post(path, **body, documents=[{"text": text} for text in documents])
    scores = EXPECTED["rerank bert"]
    assert answer.json()["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(scores[index], abs=1e-4),
            "document": {"text": documents[index]},
        }
        for index in np.argsort(scores)[::-1][:3]
    ]


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"input": ["a", "b" * 799]}, "context_length_exceeded", "input[1] is longer"),
        ({"input": [9906, 1917]}, "invalid_request", "check_embedding_ctx_length=False"),
        ({"input": [list(range(200))]}, "invalid_request", "token ids"),
        ({"input": []}, "invalid_request", "at least 1"),
        ({"input": "a", "dimensions": 65}, "invalid_request", "Use 1 to 64"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "invalid_request", "no room"),
        ({"input": "a", "encoding_format": "int8"}, "invalid_request", "encoding_format"),
        (
            {"input": "a", "model": "rank"},
            "wrong_task",
            "serves /v1/rerank, /v2/rerank. For this route",
        ),
        ({"input": "a", "model": "chat"}, "wrong_task", "set `model` to embed or wide"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_fix(server, body, code, words):
    answer = server.post("/v1/embeddings", **{"model": "embed", **body})
    error = answer.json()["error"]
    assert (answer.status_code, error["code"]) == (400, code)
    assert words in error["message"]


def test_an_embedding_model_does_not_chat(server):
    answer = server.post(model="embed", prompt="a")
    assert (answer.status_code, "serves /v1/embeddings" in answer.text) == (400, True)


def test_a_text_is_cut_to_the_count_that_was_asked_for(server):
    cut = embed(server, "0123456789", truncate_prompt_tokens=6).json()
    assert cut == embed(server, "0123").json()
    longest = embed(server, "b" * 900, truncate_prompt_tokens=-1).json()
    assert longest["usage"]["prompt_tokens"] == 800


def test_one_emoji_does_not_count_against_a_megabyte_of_other_texts(server):
    answer = embed(server, ["🙂", *["a" * 4000] * 300], truncate_prompt_tokens=4, dimensions=1)
    assert len(answer.json()["data"]) == 301


def test_status_and_metrics_know_the_models_and_a_client_that_leaves_frees_the_engine(server):
    tasks = {model["id"]: model["task"] for model in server.get("/v1/models").json()["data"]}
    assert tasks == {"chat": "generate", "embed": "embed", "wide": "embed", "rank": "rerank"}
    embed(server, "load")
    before = server.metric("pooled_texts_total")
    with pytest.raises(httpx.ReadTimeout):
        body = {"model": "embed", "input": ["a" * 790] * 2000}
        server.http.post("/v1/embeddings", json=body, timeout=httpx.Timeout(60, read=4))

    def requests():
        return [
            row for model in server.get("/v1/status").json()["models"] for row in model["requests"]
        ]

    eventually(lambda: not requests() and not server.metric("queue_bytes"))
    embed(server, "last")
    assert 0 < server.metric("pooled_texts_total") - before < 2000


@pytest.mark.linux
def test_2048_texts_stay_inside_the_budget_while_a_chat_goes_on(server):
    texts = [str(number) for number in range(2048)]
    chat = {"model": "chat", "prompt": "a", "max_tokens": 4, "ignore_eos": True}
    server.post(**chat)
    samples = embed(server, texts[::500], "wide").json()["data"]
    finished = threading.Event()

    def keep_chatting():
        statuses = []
        while not finished.is_set():
            statuses.append(server.post(**chat).status_code)
        return statuses

    with Monitor(MACHINE, server.process.pid) as monitor, ThreadPoolExecutor(1) as pool:
        before = monitor.take().footprint_bytes
        chats = pool.submit(keep_chatting)
        try:
            answer = embed(server, texts, "wide")
        finally:
            finished.set()
        peak = monitor.take().footprint_bytes
    assert len(answer.content) > 80 * MIB
    assert peak <= min(BUDGET_GIB * GIB, before + 40 * MIB)
    assert set(chats.result()) == {200}
    assert len(chats.result()) >= 3
    data = answer.json()["data"]
    assert [item["index"] for item in data] == list(range(2048))
    for item, sample in zip(data[::500], samples, strict=True):
        np.testing.assert_allclose(item["embedding"], sample["embedding"], atol=1e-5)


def test_bench_finds_and_measures_a_running_reranker(server):
    target = ("--url", server.url, "--task", "rerank")
    options = ("--clients", 2, "--repeats", 1, "--prompt-tokens", 32, "--json")
    (run,) = json.loads(launch("bench", *target, *options).stdout)["runs"]
    assert run["summary"]["failures"] == 0
    assert run["summary"]["tokens"] > 2 * 16 * 32
