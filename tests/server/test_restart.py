"""The disk cache as clients and the terminal meet it, from one process to the next."""

import os

from tests.support.commands import greenroom_json, server_process

FLAGS = "--device", "cpu", "--pool-workers", 1, "--max-context", 512


def test_a_prompt_outlives_the_process_once_the_user_has_turned_that_on(tiny_qwen, tmp_path):
    env = os.environ | {"GREENROOM_HOME": str(tmp_path)}
    ids = list(range(20, 220)) + list(range(20, 120))
    prompt = "--prompt-ids", ",".join(map(str, ids)), "--max-tokens", 4, "--temperature", 0
    request = {"prompt": ids, "max_tokens": 4, "temperature": 0}
    with server_process(tiny_qwen, *FLAGS, env=env) as server:
        expected = server.ask("/v1/completions", request)[1]["choices"]
    assert not (tmp_path / "prompt-cache").exists()
    greenroom_json("generate", tiny_qwen, *FLAGS, *prompt, "--disk-cache", "all", env=env)
    with server_process(tiny_qwen, *FLAGS, "--disk-cache", "all", env=env) as server:
        answer = server.ask("/v1/completions", request)[1]
    assert (answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]) == (expected, 299)
