"""Ollama's routes that describe models, on the server of one model."""

import math

import ollama

from greenroom.weights.gguf import GgufFile


def test_the_one_model_is_listed_shown_and_running(agent, agent_model):
    client, file = ollama.Client(agent.url, headers={"x-api-key": "secret"}), GgufFile(agent_model)
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert listed.model == running.model == file.metadata["general.name"]
    assert listed.size == agent_model.stat().st_size and (running.context_length, running.size_vram) == (512, 0)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.template == file.metadata["tokenizer.chat_template"] and "tokenizer.ggml.tokens" not in shown.modelinfo
    assert shown.modelinfo["general.parameter_count"] == sum(math.prod(it.shape) for it in file.tensors.values())
    version = agent.ask("/api/version", headers={"x-api-key": "secret"})[1]["version"]
    assert [*map(int, version.split("."))] >= [0, 6, 4]  # what VS Code asks for
