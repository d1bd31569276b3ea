"""`search`, `pull` of any GGUF repository, `login` and other programs' folders, against a local hub."""

import json
import os
import sys

import pytest

from greenroom import Engine
from greenroom.hub import http_download, remote_headers
from greenroom.hub.token import saved_token
from tests.support.gguf_hub import TOKEN, Repository, gguf_hub
from tests.support.hub import use_hub
from tests.support.own_pc import own_pc
from tests.support.repositories import GATED, NEXT, OTHER, SHARDS, write_repositories

Q8, Q4, PROJECTOR = "Tiny-Next-Q8_0.gguf", "Tiny-Next-UD-Q4_0.gguf", "mmproj-F16.gguf"


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    return write_repositories(tmp_path_factory.mktemp("repositories"))


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    monkeypatch.setattr(http_download, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(remote_headers, "FIRST_HEADER_BYTES", 1 << 14)
    with gguf_hub(repositories) as server:
        own_pc(monkeypatch, tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", use_hub(server.socket, tmp_path, monkeypatch)["HF_ENDPOINT"])
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no token"))
        server.files, server.models = repositories[NEXT].files, tmp_path / "home" / "models"
        yield server


def listed(cli):
    return {model["name"]: model for model in json.loads(cli("list", "--json").out)["models"]}


def pulled(cli, *arguments):
    result = cli("pull", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def test_a_search_rates_each_quantisation_from_its_header(cli, hub):
    found = json.loads(cli("search", "tiny", "--details", 9, "--json").out)["repositories"]
    assert [(it["name"], it["supported"]) for it in found] == [(NEXT, True), (GATED, True), (OTHER, False)]
    assert "greenroom login" in found[1]["problem"]
    rated = {it["label"]: it for it in found[0]["quantisations"]}
    assert [(label, it["runs"]) for label, it in rated.items()] == [
        *(("Q8_0", True), ("UD-Q4_0", True), ("F16", True), ("Q2_K", False))
    ]
    assert rated["F16"]["size_bytes"] == sum(len(hub.files[name]) for name in SHARDS) and "web page" in str(rated)
    planned = json.loads(cli("plan", rated["F16"]["name"], "--json").out)
    assert rated["F16"]["expected_decode_tok_s"] == pytest.approx(planned["expected_decode_tok_s"], rel=0.5)
    assert json.loads(cli("plan", NEXT, "--json").out)["fits"] and not hub.models.exists()
    assert all(hub.sent[name] < len(hub.files[name]) / 2 for name in (Q8, Q4, *SHARDS)) and not hub.sent[PROJECTOR]

    table = [line.split() for line in cli("search", "next", "TINY").out.splitlines()]
    assert table[1] == [NEXT, "35.0B", "qwen4exp", "5,000"] and (table[5][0], table[5][3]) == ("Q8_0", "yes")
    assert "Try fewer words" in cli("search", "nothing").err


def test_a_bare_repository_gets_the_best_which_then_works_offline_under_its_names(cli, hub, monkeypatch):
    first = cli("pull", NEXT.lower())
    assert f"The best for this PC is {NEXT}:Q8_0" in first.err
    (model,) = listed(cli).values()
    assert (model["path"], model["vision"], model["pulled_as"]) == (first.out.strip(), True, f"{NEXT}:Q8_0")
    hub.tokens.clear()
    for name in NEXT, f"{NEXT}:q8_0", f"hf.co/{NEXT}:latest", f"https://huggingface.co/{NEXT}/blob/main/{Q8}":
        assert pulled(cli, name)["path"] == model["path"]
    assert not hub.tokens


def test_a_script_gets_the_best_too(hub):
    with Engine.load(NEXT, device="cpu", pool_workers=1) as engine:
        assert engine.model.file.path.name == Q8


def test_bench_times_the_one_that_chat_would_get(cli, hub):
    assert cli("bench", NEXT, "--device", "cpu", "--max-context", 16, "--repeat", 1, "--spec", 1).status == 0
    assert [model["pulled_as"] for model in listed(cli).values()] == [f"{NEXT}:Q8_0"]


def test_a_link_to_any_shard_gets_all_and_rm_frees_what_no_other_shares(cli, hub, tmp_path):
    split = pulled(
        cli, f"https://huggingface.co/{NEXT}/resolve/main/{SHARDS[1]}?download=true", "--folder", tmp_path / "D"
    )
    other = pulled(cli, f"{NEXT}:Q4_0")
    assert split["path"].startswith(str(tmp_path / "D")) and os.path.samefile(split["mmproj"], other["mmproj"])  # noqa: PTH121
    assert "may mean" in cli("rm", NEXT).err and len(listed(cli)) == 2
    assert f"({sum(len(hub.files[name]) for name in SHARDS) / 1e6:.0f} MB)" in cli("rm", f"{NEXT}:F16").out
    assert not any((tmp_path / "D").iterdir()) and listed(cli)["Tiny-Next-UD-Q4_0"]["vision"]
    assert cli("rm", "Tiny-Next-UD-Q4_0").status == 0 and not any(hub.models.iterdir())


def test_a_link_needs_no_gguf_in_its_repositorys_name(cli, hub):
    hub.repositories = {"maker/Plain": Repository({Q4: hub.files[Q4]}), "maker/Raw": Repository({"README.md": b"#"})}
    path = pulled(cli, "https://huggingface.co/maker/Plain")["path"]
    assert "does not hold a safetensors model" in cli("pull", "hf.co/maker/Raw").err
    hub.tokens.clear()
    assert pulled(cli, "hf.co/maker/Plain")["path"] == path and not hub.tokens


def test_a_branch_is_kept_apart(cli, hub):
    on_main, on_branch = pulled(cli, f"{NEXT}:Q8_0"), pulled(cli, f"https://hf.co/{NEXT}/tree/v2")
    assert {model["path"]: model["size_bytes"] for model in listed(cli).values()} == {
        on_main["path"]: len(hub.files[Q8]),
        on_branch["path"]: len(hub.files[Q4]),
    }


@pytest.mark.parametrize("then", ["pull", "rm"])
def test_an_unfinished_download_goes_on_or_is_deleted(cli, hub, then):
    hub.refuses_past = len(hub.files[Q4]) - 1
    assert cli("pull", f"{NEXT}:Q4_0").status == 2 and list(hub.models.glob("*/*.part")) and not listed(cli)
    hub.refuses_past = 2**63
    assert cli(then, NEXT).status == 0
    assert [path.name for path in hub.models.glob("*/Tiny*.gguf")] == [Q4] * (then == "pull")
    assert not list(hub.models.glob("*/*.part"))


def test_mistakes_are_named_before_any_download(cli, hub):
    for name, cause in {
        OTHER: "'mamba9'",
        f"{OTHER}:Q4_0": "'mamba9'",
        f"{NEXT}:Q5_K": "Choose one of Q2_K, UD-Q4_0, Q8_0, F16",
        "maker/Lost-GGUF": "Check the spelling",
        "https://huggingface.co/datasets/maker/words": "leads to no model",
        f"{hub.storage}/{NEXT}": "only from Hugging Face",
    }.items():
        result = cli("pull", name)
        assert result.status == 2 and cause in result.err
    assert not hub.models.exists()


def test_a_gated_repository_needs_a_token_which_only_the_hub_gets(cli, hub, tmp_path, monkeypatch):
    assert "greenroom login" in cli("pull", GATED).err and "not an access token" in cli("login", stdin="a b\n").err
    for token, cause in ("hf_without_access", "has no access"), ("hf_expired", "may have expired"):
        assert cli("login", stdin=token).status == 0
        assert cause in (result := cli("pull", GATED)).err and token not in result.err
    assert TOKEN not in cli("login", stdin=f"{TOKEN}\r\n").err and pulled(cli, GATED)
    assert {token for to_hub, token in hub.tokens if not to_hub} == {None}
    (holder,) = (path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes())
    assert sys.platform == "win32" or holder.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.storage)
        assert saved_token() is None
    assert cli("logout").status == 0 and not holder.exists()


def test_a_terminal_is_asked_for_the_token(cli, hub, monkeypatch):
    monkeypatch.setattr("greenroom.cli.login._can_ask", lambda: True)
    monkeypatch.setattr("greenroom.cli.login.getpass", lambda prompt: TOKEN)
    result = cli("pull", GATED)
    assert result.status == 0 and "paste it here" in result.err and saved_token() == TOKEN


@pytest.mark.parametrize(
    ("source", "folder", "prefix"),
    [
        ("Hugging Face", "hf/hub/models--maker--Tiny-Next-GGUF/snapshots/c0c0", ""),
        ("LM Studio", ".lmstudio/models/maker/Tiny-Next-GGUF", ""),
        ("llama.cpp", f"{'AppData/Local' if sys.platform == 'win32' else '.cache'}/llama.cpp", "maker_Tiny-Next-GGUF_"),
    ],
)
def test_another_programs_copy_is_used_in_place(cli, hub, tmp_path, source, folder, prefix):
    (theirs := tmp_path / folder).mkdir(parents=True)
    (path := theirs / f"{prefix}{Q4}").write_bytes(hub.files[Q4])
    before = path.stat()
    assert pulled(cli, NEXT)["path"] == str(path) and not hub.sent[Q4]
    ((name, model),) = listed(cli).items()
    assert (model["source"], model["vision"]) == (source, True) and "not Greenroom's own" in cli("rm", name).err
    assert list(theirs.iterdir()) == [path] and path.stat().st_ctime_ns == before.st_ctime_ns


def test_jans_models_are_named_after_their_folders_wherever_it_keeps_them(cli, hub, tmp_path):
    home = tmp_path / ("AppData/Roaming" if sys.platform == "win32" else ".local/share") / "Jan"
    for folder in home / "data/llamacpp/models/Next-Q4", tmp_path / "moved/llamacpp/models/maker/Next-Q8":
        folder.mkdir(parents=True)
        (folder / "model.gguf").write_bytes(hub.files[Q4])
    (folder / "mmproj.gguf").write_bytes(hub.files[PROJECTOR])
    (home / "settings.json").write_text(json.dumps({"data_folder": str(tmp_path / "moved")}))
    found = {name: (model["source"], model["vision"]) for name, model in listed(cli).items()}
    assert found == {"Next-Q4": ("Jan", False), "Next-Q8": ("Jan", True)}
