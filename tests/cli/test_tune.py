import json

import numpy as np

from greenroom.cli import timed_engine, tune
from greenroom.experts.profile import load_profile, save_profile
from greenroom.server.gpu_lock import lock_gpu
from tests.support.feeding import load


def test_each_alternative_runs_in_a_real_engine_and_the_profile_stays(cli, tiny_qwen, tmp_path, monkeypatch):
    loaded = []

    class Watched(timed_engine.Engine):
        def __init__(self, file, settings, progress):
            loaded.append((settings.adapt_lag, settings.adapt_swaps, settings.pool_workers))
            super().__init__(file, settings, progress)

    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path))
    monkeypatch.setattr(timed_engine, "Engine", Watched)
    monkeypatch.setattr(tune, "REPLY_TOKENS", 16)
    model = load(tiny_qwen)
    save_profile(model, profile := np.arange(model.expert_count, dtype=np.float32))

    flags = "--device", "cpu", "--expert-cache", 24, "--pool-workers", 1
    result = cli("tune", tiny_qwen, *flags, "--json")
    assert result.status == 0, result.err
    *progress, last = map(json.loads, result.out.splitlines())
    assert all(line.keys() == {"stage", "done", "total"} for line in progress)
    assert progress[-1]["done"] == progress[-1]["total"] > 0
    assert [trial["settings"] for trial in last["tried"]] == [{"adapt_lag": "nowait"}, {"adapt_swaps": 80}]
    assert loaded[:4] == [(2, 160, 1), ("nowait", 160, 1), (2, 80, 1), (2, 160, 1)]
    assert last["settings"].items() <= {"adapt_lag": "nowait", "adapt_swaps": 80}.items()
    assert last["gain"] >= 0.03 if last["settings"] else last["gain"] == 0
    assert load_profile(model).tolist() == profile.tolist()

    assert "--adapt-lag nowait" in cli("tune", tiny_qwen, *flags).out
    assert "nothing to tune" in cli("tune", tiny_qwen, "--device", "cpu", "--pool-workers", 1).out


def test_it_does_not_compete_with_a_running_server(cli, tiny_qwen):
    with lock_gpu() as publish:
        publish("http://127.0.0.1:1234")
        result = cli("tune", tiny_qwen)
    assert result.status == 2 and "127.0.0.1:1234" in result.err
