"""The embedding routes through the official clients, with all-MiniLM-L6-v2 and with a small random model."""

import shutil
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from greenroom.embeddings.embedder import Embedder
from greenroom.errors import UserError
from greenroom.hub.catalogue import EMBEDDING_MODELS
from greenroom.hub.resolve import ready_path
from greenroom.hub.safetensors_download import fetch_safetensors
from greenroom.server.gpu_lock import lock_gpu
from tests.support.commands import greenroom, server_process, wait_until
from tests.support.own_pc import own_pc
from tests.support.serving import server_thread
from tests.support.tiny_bert import hidden_states

TEXTS = [
    "The cat sits on the mat.",
    "Café, naïve ÅNGSTRÖM: 世界 🙂 a\u200bb [SEP] unbelievably",
    "def square(x):\n\treturn x**2",
    "A text that is longer than the model's limit. " * 40,
]


@pytest.fixture(scope="module")
def server(tiny_bert):
    with server_thread(tiny_bert, max_context=40) as server:
        wait_until(lambda: server.ask("/health")[0] == 200)
        yield server


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_minilm_is_pulled_and_gives_both_clients_the_vectors_of_transformers():
    try:
        folder = fetch_safetensors(EMBEDDING_MODELS["all-minilm"])
    except UserError as error:
        pytest.skip(f"all-MiniLM-L6-v2 is not available: {error}")
    assert greenroom("pull", "all-minilm").stdout.strip() == str(ready_path(EMBEDDING_MODELS["all-minilm"]))
    states = hidden_states(folder, TEXTS, 256)
    pooled, counts = np.array([rows.mean(0) for _, rows in states]), [len(ids) for ids, _ in states]

    with (
        lock_gpu(),  # as if a chat model's server ran
        server_process("all-minilm", "--pool-workers", 1) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        answer = client.embeddings.create(model="any", input=TEXTS[:3])  # which asks for base64
        np.testing.assert_allclose([each.embedding for each in answer.data], unit(pooled[:3]), atol=3e-4)
        assert ([each.index for each in answer.data], answer.usage.total_tokens) == ([0, 1, 2], sum(counts[:3]))
        with pytest.raises(openai.BadRequestError, match=r"Input 3.*256 tokens") as caught:
            client.embeddings.create(model="any", input=TEXTS)
        assert caught.value.code == "context_length_exceeded"

        other = ollama.Client(server.url)
        answer = other.embed("any", TEXTS)
        np.testing.assert_allclose(answer.embeddings, unit(pooled), atol=3e-4)
        assert (answer.prompt_eval_count, counts[3]) == (sum(counts), 256)
        np.testing.assert_allclose(other.embeddings("any", TEXTS[0]).embedding, pooled[0], atol=2e-3)
        with pytest.raises(ollama.ResponseError, match="256 tokens"):
            other.embed("any", TEXTS[3], truncate=False)
        assert other.show("any").capabilities == ["embedding"]


def test_every_form_of_an_input_gives_the_same_bits(server):
    def vectors(given, **fields):
        return [each["embedding"] for each in server.ask("/v1/embeddings", {"input": given, **fields})[1]["data"]]

    (vector,) = vectors("a b")
    assert vectors(["other", "a b", [5, 6], [2, 5, 6, 3]])[1:] == [vector] * 3
    assert vectors([5, 6]) == server.ask("/api/embed", {"input": "a b"})[1]["embeddings"] == [vector]
    assert np.frombuffer(b64decode(vectors("a b", encoding_format="base64")[0]), "<f4").tolist() == vector
    assert vectors("a " * 50, truncate=True) == vectors("a " * 38)
    np.testing.assert_allclose(vectors("a b", dimensions=8)[0], unit(np.array(vector[:8])), atol=1e-6)


def test_an_ollama_request_without_input_only_loads(server):
    client = ollama.Client(server.url)
    assert client.embed("any").embeddings == client.embeddings("any").embedding == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "'input' must be a string"),
        ({"input": []}, "must not be empty"),
        ({"input": ""}, "must not be empty"),
        ({"input": ["a", 5]}, "'input' must be a string"),
        ({"input": ["a"] * 2049}, "limit is 2,048"),
        ({"input": [[5, 70_000]]}, "another tokenizer"),
        ({"input": [-1]}, "vocabulary"),
        ({"input": " " * 2**21, "truncate": True}, "characters"),
        ({"input": "a", "dimensions": 97}, "this model's 96"),
        ({"input": "a", "dimensions": 0}, "at least 1"),
        ({"input": "a", "encoding_format": "hex"}, "float, base64"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, message):
    status, answer = server.ask("/v1/embeddings", body)
    assert status == 400 and message in answer["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_chat_route_says_that_it_is_an_embedding_model(server, route):
    status, answer = server.ask(route, {"messages": [{"role": "user", "content": "Hi"}]})
    assert status == 400 and "tiny-bert is an embedding model" in answer["error"]["message"]


def test_the_apps_server_refuses_it(tiny_bert):
    result = greenroom("serve", tiny_bert, "--port", 0, "--for-chat")
    assert result.returncode == 2 and "is an embedding model" in result.stderr


def test_its_server_leaves_the_gpu_to_another(tiny_bert):
    with server_process(tiny_bert), lock_gpu():
        pass


def test_the_front_lists_it_and_runs_it_beside_a_chat_model(server, tiny_bert, tiny_granite, tmp_path, monkeypatch):
    models = own_pc(monkeypatch, tmp_path).models
    shutil.copy(tiny_bert, models / "sentence-transformers--all-MiniLM-L6-v2-F16.v1.gguf")
    shutil.copy(tiny_granite, models / "talker.gguf")
    with server_process(None, "--device", "cpu", "--pool-workers", 1, "--max-context", 64) as front:
        client = ollama.Client(front.url)
        assert [model.model for model in client.list().models] == ["all-minilm", "talker"]
        assert client.show("all-minilm").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="talker is a chat model"):
            client.embed("talker", "a")
        with pytest.raises(ollama.ResponseError, match="all-minilm is an embedding model"):
            client.generate("all-minilm", "a")
        assert not client.ps().models

        assert front.ask("/models/load", {"model": "talker"})[0] == 200
        answer = client.embed("all-minilm:latest", "a " * 50)
        assert answer.embeddings == server.ask("/api/embed", {"input": "a " * 50})[1]["embeddings"]
        assert {model.model: model.context_length for model in client.ps().models} == {"all-minilm": 40, "talker": 64}
        assert answer.model == front.ask("/v1/embeddings", {"model": "other", "input": "a"})[1]["model"] == "all-minilm"
        assert client.show(EMBEDDING_MODELS["all-minilm"]).capabilities == ["embedding"]
        assert front.ask("/v1/completions", {"model": "other", "prompt": [5], "max_tokens": 1})[1]["model"] == "talker"


def test_the_status_routes_describe_it(server):
    server.ask("/api/embed", {"input": "a b"})
    (entry,) = server.ask("/v1/models")[1]["data"]
    assert (entry["id"], entry["max_model_len"]) == ("tiny-bert", 40)
    last = server.stats()["recent_requests"][-1]
    assert (last["route"], last["prompt_tokens"]) == ("/api/embed", 4)
    assert b'greenroom_requests_total{route="/api/embed"' in server.send("/metrics").getresponse().read()


def test_a_batch_gives_way_to_other_requests_and_ends_when_its_client_leaves(server, monkeypatch):
    lengths, turns, embed = [], threading.Semaphore(0), Embedder.embed

    def held(embedder, tokens):
        lengths.append(len(tokens))
        turns.acquire()
        return embed(embedder, tokens)

    monkeypatch.setattr(Embedder, "embed", held)
    batch = server.send("/api/embed", {"input": ["a b"] * 2000})
    wait_until(lambda: lengths)
    with ThreadPoolExecutor(1) as thread:
        search = thread.submit(server.ask, "/api/embed", {"input": "a"})
        wait_until(lambda: turns.release() or search.done())
    batch.close()
    wait_until(lambda: not server.stats()["busy"])
    turns.release(2000)
    assert (search.result()[0], server.stats()["recent_requests"][-1]["finish"]) == (200, "cancelled")
    assert server.ask("/api/embed", {"input": "a"})[0] == 200 and len(lengths) < 2000
