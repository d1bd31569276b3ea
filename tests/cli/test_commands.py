import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from greenroom.cli.stdin import lines_of
from greenroom.cli.window_check import explain_qt_failure
from greenroom.generation.loading import open_model, plan_for_prompt
from greenroom.hardware.description import load_hardware
from greenroom.hub import demo
from greenroom.hub.synthetic import TURN_END
from greenroom.progress import silent
from greenroom.settings import SPECS
from tests.support.commands import greenroom, headless
from tests.support.scripted import ScriptedBackend
from tests.support.tiny import write_tiny, write_tiny_mtp


def prompt_lengths(backend):
    """Of prompts that were prefilled."""
    ends = [at for at, call in enumerate(backend.calls) if call == "end_prefill"]
    return [sum(backend.calls[at - 1][1:]) for at in ends]


def test_generate_prints_one_object(cli):
    result = cli("generate", "demo", "--prompt", "Hi", "--temperature", 0, "--expert-cache", 20, "--json")
    report = json.loads(result.out)
    assert " ".join(report) == "text token_ids prompt_tok_s decode_tok_s cache_slots gpus settings counters"
    assert (report["text"], report["token_ids"][-1]) == (demo.REPLY, TURN_END)
    assert list(report["settings"]) == [spec.name for spec in SPECS]
    assert report["counters"]["swaps"] > 0 and report["decode_tok_s"] > 0


def test_every_flag_of_the_expert_tier_works_on_the_cpu_and_changes_no_bit(cli, tiny_qwen, tmp_path):
    overrides = {
        "expert_cache": 24,
        "ram_mode": "resident",
        "adapt_lag": "nowait",
        "pcie_frac": 0.5,
        "foresight_slots": 2,
        "foresight_ahead": "on",
        "foresight_budget": 6,
        "link_limit": 2.5,
    }
    flags = [
        "--verify",
        *(word for name, value in overrides.items() for word in ("--" + name.replace("_", "-"), value)),
    ]
    command = "generate", tiny_qwen, "--device", "cpu", "--prompt-ids", "5..24", "--max-tokens", 30, "--temperature", 0
    plain = cli(*command, "--save-logits", tmp_path / "plain.npy")
    report = json.loads(cli(*command, *flags, "--save-logits", tmp_path / "tier.npy", "--json").out)
    assert (tmp_path / "tier.npy").read_bytes() == (tmp_path / "plain.npy").read_bytes()
    assert report["settings"].items() >= (overrides | {"verify": True}).items()
    counters = report["counters"]
    sources = [counters[name] for name in ("cache_hits", "foresight_hits", "pcie_fetches", "cpu_experts")]
    assert all(sources) and sum(sources) == counters["expert_lookups"]
    assert counters["verified_ok"] > counters["foresight_copies"] > 0 == counters["verified_bad"]
    assert plain.err.endswith(" tok/s\n")
    line = r"swaps, \d+ PCIe fetches, \d+ Foresight hits from \d+ copies, verified \d+ good and 0 bad\n"
    assert re.search(line, cli(*command, *flags).err)


def test_a_seed_repeats_a_reply(cli, tiny_qwen):
    def reply(seed):
        return cli("generate", tiny_qwen, "--prompt-ids", "5, 9..12", "--max-tokens", 12, "--seed", seed).out

    assert reply(1) == reply(1) != reply(2)


def test_the_context_grows_to_hold_the_prompt(tmp_path):
    model = open_model(str(write_tiny(tmp_path / "long.gguf", "granitemoe", context=80_000)), silent).model
    contexts = [plan_for_prompt(model, {"device": "cpu"}, [1] * 70_000, n).settings.max_context for n in (9, 10**6)]
    assert contexts == [70_009, 80_000]


def test_plan_reads_what_probe_writes(cli, tiny_qwen, tmp_path):
    described = tmp_path / "this pc.json"
    described.write_text(cli("probe", "--json").out)
    assert f"{load_hardware(described).physical_cores} cores" in cli("probe").out
    arguments = "plan", tiny_qwen, "--hardware", described, "--adapt-lag", "nowait"
    assert json.loads(cli(*arguments, "--json").out)["settings"]["adapt_lag"] == "nowait"
    assert all(spec.flag in cli(*arguments).out for spec in SPECS)


def test_chat_remembers_until_told_not_to(cli, tiny_qwen, monkeypatch):
    backend = ScriptedBackend(monkeypatch, [*b"Yes", TURN_END])
    result = cli("chat", tiny_qwen, "--short-read", 0, stdin="\ufeffHi\r\n\nHi\n/new\nHi\n/exit\nHi\n")
    assert (result.status, result.out) == (0, "Yes\n" * 3)
    first, second, third = prompt_lengths(backend)
    assert first == third and second > 2 * first
    assert result.err.count("tok/s, prompt") == 3
    assert "drafts by prompt lookup" in result.err


@pytest.mark.parametrize("slots", [0, 24])
@pytest.mark.parametrize(
    "command", [("chat",), ("generate", "--prompt", "Hi"), ("bench", "--repeat", 1, "--prompt-tokens", 8)]
)
def test_only_an_expert_cache_has_a_hit_rate_and_swaps(cli, tiny_qwen, command, slots):
    flags = "--device", "cpu", "--expert-cache", slots, "--max-tokens", 2, "--spec", 1
    said = cli(*command, tiny_qwen, *flags, stdin="Hi\n").err
    assert [said.count(words) for words in ("tok/s, prompt", "hit rate", " swaps")] == [1, bool(slots), bool(slots)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_chat_reads_a_file_as_it_was_saved(cli, tiny_qwen, monkeypatch, encoding):
    heard, lines = [], ["Hello", "Où est la gare?", "Un café, s'il vous plaît: 3 €"]
    ScriptedBackend(monkeypatch, [TURN_END])
    monkeypatch.setattr("greenroom.cli.chat._Conversation.answer", lambda _, text: heard.append(text))
    result = cli("chat", tiny_qwen, stdin="\r\n".join(lines).encode(encoding))
    assert (result.status, heard) == (0, lines)
    assert ("read as Western (Windows-1252)" in result.err) == (encoding == "cp1252")


def test_a_line_from_a_pipe_is_given_before_the_next_has_come():
    chunks = [b"Hi\n", "Grüße".encode()[:3], "Grüße\n".encode()[3:], b"Bye", b""]
    lines = lines_of(SimpleNamespace(read1=lambda _: chunks.pop(0)))
    assert (next(lines), len(chunks)) == ("Hi", 4)
    assert list(lines) == ["Grüße", "Bye"]


def test_chat_counts_the_drafts_and_the_reused_tokens_of_each_reply(cli, tiny_qwen, tmp_path):
    flags = "--device", "cpu", "--max-tokens", 6, "--seed", 1, "--spec", 2, "--draft", write_tiny_mtp(tmp_path / "d")
    opening, first, second = cli("chat", tiny_qwen, *flags, stdin="Hi\nHi\n").err.splitlines()
    assert opening.endswith("drafts from its MTP layer.")
    assert re.search(r"\d of [1-5] drafts accepted]", first)
    assert re.search(r"\d of [1-5] drafts accepted, \d+ prompt tokens reused]", second)


def test_chat_goes_on_when_the_context_is_full(cli, tiny_qwen, monkeypatch):
    ScriptedBackend(monkeypatch, [*b"x"])
    result = cli("chat", tiny_qwen, "--max-context", 64, stdin="Hi\nHi\n")
    first, second = result.out.split()
    assert first == second and result.status == 0
    assert "/new" in result.err and "no longer sees the oldest 2 messages" in result.err


def test_ctrl_c_stops_the_reply_and_not_the_chat(cli, tiny_qwen, monkeypatch):
    backend = ScriptedBackend(monkeypatch, [*b"abcdef", TURN_END])
    decode = backend.decode

    def interrupted_once(*arguments):
        if len(backend.calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return decode(*arguments)

    backend.decode = interrupted_once
    result = cli("chat", tiny_qwen, "--short-read", 0, stdin="Hi\nHi\n")
    assert (result.status, result.out) == (0, "abc\nabcdef\n")
    assert result.err.count("stopped after 3 tokens") == 1


@pytest.mark.parametrize("command", [("chat",), ("generate", "--prompt", "Hi")])
def test_model_text_cannot_drive_the_terminal(cli, tiny_qwen, monkeypatch, command):
    ScriptedBackend(monkeypatch, [*"\x1b[2J\x9b\x07\r[bold]é\t[/]".encode(), TURN_END])
    assert cli(*command, tiny_qwen, "--short-read", 0, stdin="Hi\n").out == "\ufffd[2J\ufffd\ufffd[bold]é\t[/]\n"


def test_a_fault_is_a_message_with_status_1(cli, tiny_qwen, monkeypatch):
    backend = ScriptedBackend(monkeypatch, [None])
    result = cli("generate", tiny_qwen, "--prompt", "Hi", "--json")
    assert (result.status, result.out, backend.calls[-1]) == (1, "", "close")
    assert "not finite" in result.err
    assert Path(result.err.rpartition("Diagnostics are in ")[2].strip()).is_file()


@pytest.mark.parametrize(
    ("command", "typed"),
    [(("generate", "--prompt", "Hi"), ""), (("bench", "--max-context", 16), ""), (("chat",), ""), (("chat",), "/exit")],
)
def test_a_command_closes_its_engine(cli, tiny_qwen, monkeypatch, command, typed):
    backend = ScriptedBackend(monkeypatch, [*b"Yes", TURN_END])
    assert cli(*command, tiny_qwen, stdin=typed).status == 0
    assert backend.calls.count("close") == (2 if command[0] == "bench" else 1)  # without drafts, and with


@pytest.mark.parametrize(("command", "model"), [((), None), (("demo",), "demo")])
def test_the_app_gets_the_flags_as_typed(cli, monkeypatch, command, model):
    opened = []
    monkeypatch.setattr("greenroom.cli.open_app.why_no_window", lambda: None)
    monkeypatch.setitem(
        sys.modules, "greenroom_app.main", SimpleNamespace(run=lambda *given: opened.append(given) or 7)
    )
    assert cli(*command, "--adapt-decay", ".50", "--verify").status == 7
    assert opened == [(model, ["--adapt-decay", ".50", "--verify"])]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.parametrize(("variables", "reason"), [({}, "no display"), ({"QT_QPA_PLATFORM": "absent"}, "instead")])
def test_without_a_window_or_a_terminal_it_answers_one_prompt(variables, reason):
    result = greenroom("demo", "--device", "cpu", env=headless(**variables))
    assert result.returncode == 0
    assert result.stdout.startswith("> ") and demo.REPLY in result.stdout
    assert reason in result.stderr and "synthetic" in result.stderr


@pytest.mark.parametrize(
    ("library", "package"),
    [("libEGL.so.1", "libegl1"), ("libxcb-cursor.so.0", "libxcb-cursor0"), ("libdbus-1.so.3", "libdbus-1-3")],
)
def test_a_missing_library_is_named_with_its_package(library, package):
    output = f"Cannot load library /qt/libqxcb.so: ({library}: cannot open shared object file: No such file)"
    assert f"apt install {package})" in explain_qt_failure(output)


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "greenroom", "generate", "--help"]
    result = subprocess.run(line, capture_output=True, encoding="utf-8", check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "torch", "aiohttp", "tokenizers", "PySide6"}


def test_plan_shows_each_card_and_probe_the_disk(cli, tiny_qwen, tmp_path):
    gpu = {"name": "A", "vram_total_bytes": 2**33, "vram_free_bytes": 2**33, "pcie_gb_s": 9, "drives_display": False}
    described = json.loads(cli("probe", tmp_path, "--json").out) | {"gpus": [gpu] * 3, "notes": []}
    assert described["sources"]["disk"] == "measured" and "no file or folder" in cli("probe", tmp_path / "no").err
    (file := tmp_path / "pc.json").write_text(json.dumps(described))
    shown = cli("plan", tiny_qwen, "--hardware", file, "--device", "cuda:2,cuda:0").out
    assert all(text in shown for text in ("cuda:2, A: layers 0 to", "VRAM of cuda:0", "cuda:1, A: left out. --device"))
