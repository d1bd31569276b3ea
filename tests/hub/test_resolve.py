"""Names that need no network, and the demo model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock

from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import UserError
from greenroom.hub import safetensors_download
from greenroom.hub.catalogue import DEMO, STARTER
from greenroom.hub.demo import REPLY
from greenroom.hub.resolve import is_ready, resolve_model
from greenroom.hub.synthetic import FIRST_WORD, TURN_END
from greenroom.weights.gguf import GgufFile
from tests.support.feeding import decode_logits, load, opened, reference_logits


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(safetensors_download, "fetch_safetensors", lambda *_: pytest.fail("the hub was asked"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def test_a_file_is_itself(tiny_qwen):
    assert is_ready(str(tiny_qwen))
    assert resolve_model(str(tiny_qwen)) == tiny_qwen


@pytest.mark.parametrize(
    "name", ["", "granit", "m.gguf", "absent/m.gguf", "models/granit", "./a/b", "/a/b", "a/b/c", "C:\\models\\granite"]
)
def test_a_mistyped_path_is_not_taken_for_a_repository(name, tmp_path):
    (tmp_path / "models").mkdir()
    assert not is_ready(name)
    with pytest.raises(UserError, match="no model file or folder"):
        resolve_model(name)


def test_a_folder_of_gguf_files_suggests_one(tiny_qwen):
    with pytest.raises(UserError, match=f"such as .*{tiny_qwen.name}"):
        resolve_model(str(tiny_qwen.parent))


def test_asking_whether_a_model_is_ready_is_light(home):
    code = (
        "import sys; from greenroom.hub.resolve import is_ready;"
        f"print(is_ready({STARTER.name!r}), is_ready({DEMO!r}),"
        "{'torch', 'huggingface_hub', 'gguf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False False set()"
    assert not home.exists()


def test_two_callers_make_a_model_once():
    finished = []

    def progress(stage, done, total):
        if done == total > 0:
            finished.append(stage)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(resolve_model, [DEMO, DEMO], [progress, progress])
    assert (first, len(finished), is_ready(DEMO)) == (second, 1, True)


def test_a_damaged_copy_is_made_again_and_leftovers_go():
    path = resolve_model(DEMO)
    whole = path.read_bytes()
    path.write_bytes(whole[:5000])
    (leftover := path.with_name(f"{path.name}.0123abcd.partial")).touch()
    abandoned, busy = (path.with_name(f"{name}.v1.gguf.0123abcd.partial") for name in ("abandoned", "busy"))
    abandoned.touch(), busy.touch()
    assert not is_ready(DEMO)
    with FileLock(path.with_name("busy.v1.gguf.lock")):
        assert resolve_model(DEMO).read_bytes() == whole
    assert (leftover.exists(), abandoned.exists(), busy.exists()) == (False, False, True)


def test_a_home_that_cannot_be_written_is_explained(home):
    home.touch()
    with pytest.raises(UserError, match="GREENROOM_HOME"):
        resolve_model(DEMO)


def test_the_demo_recites_that_it_is_synthetic_and_keeps_the_cache_busy():
    file = GgufFile(resolve_model(DEMO))
    model, tokenizer = load(file.path), Tokenizer(file.metadata)
    assert file.metadata["greenroom.synthetic"] is True and "Synthetic" in model.name

    prompt = tokenizer.encode("<|im_start|>user\nÇa va?<|im_end|>\n<|im_start|>assistant\n")
    reply = [*range(FIRST_WORD, model.vocab), TURN_END]
    assert b"".join(map(tokenizer.token_bytes, reply)).decode() == REPLY
    assert TURN_END in tokenizer.stop_tokens
    logits = reference_logits(model, prompt + reply[:-1])[len(prompt) - 1 :]
    assert logits.argmax(1).tolist() == reply
    assert np.diff(np.sort(logits)[:, -2:]).min() > 40  # so sampling at any usual temperature says the same

    with opened(model, expert_cache=model.expert_count // 4) as backend:
        assert decode_logits(backend, model, prompt + reply[:-1], rows=1)[len(prompt) - 1 :].argmax(1).tolist() == reply
        counters = backend.counters
    assert counters.swaps > len(reply)
    assert 0.1 < counters.cache_hits / counters.expert_lookups < 0.9
