"""The table of speed targets, with small scripts in place of the engines."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from benchmarks import peer_run
from benchmarks.peer_llama_server import cache_flags, serving
from benchmarks.table import __main__ as table
from benchmarks.table import runner, runs
from benchmarks.table.jobs import is_alive
from benchmarks.table.report import cells, markdown
from benchmarks.table.rows import all_rows
from benchmarks.table.runner import Run, Runner, Standin, read_results
from benchmarks.timeline import charged
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the table needs Linux")
PRELUDE = """
import json, os, pathlib, subprocess, sys, time
path, notes = map(pathlib.Path, sys.argv[1:3])
def say(**line): print(json.dumps(line), flush=True)
def note(name): (notes / name).write_text(str(os.getpid()))
def await_note(name):
    while not ((notes / name).exists() and (notes / name).read_text()): time.sleep(0.01)
    return (notes / name).read_text()
def is_stopped(pid): return ") T " in pathlib.Path(f"/proc/{pid}/stat").read_text()
"""
COUNTS = "say(what='ready'); input(); say(decode_tok_s=len(path.read_text())); time.sleep(100)"


class Bench:
    def __init__(self, root):
        self.results, self.folder, self.notes = root / "table.json", root / "folder", root / "notes"
        self.folder.mkdir()
        self.notes.mkdir()

    def script(self, code):
        return lambda path: [sys.executable, "-S", "-c", PRELUDE + code, path, self.notes]

    def standin(self, name, code="path.write_text('four')"):
        return Standin(name, self.script(code), lambda: 4)

    def engine(self, name, standin, code=COUNTS, *more, **options):
        return Run(name, standin, self.script(code), runs.peer_figures, *more, **options)

    def run(self, *runs, limit_s=30, seconds=600):
        Runner(self.results, self.folder, limit_s, seconds, "a PC").run(runs)
        return read_results(self.results)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(runner, "ram_free_bytes", lambda: 2**40)
    return Bench(tmp_path)


def test_a_standin_is_written_once_and_deleted_before_the_next_is_used(bench):
    first = bench.standin("a", "path.write_text('four'); (notes / 'written').mkdir()")
    lists = "say(what='plan'); say(decode_tok_s=[each.name for each in path.parents[1].iterdir()])"
    results = bench.run(
        bench.engine("1", first), bench.engine("2", bench.standin("b"), lists), bench.engine("3", first)
    )
    assert {name: result["decode_tok_s"] for name, result in results.items()} == {"1": 4, "3": 4, "2": ["b"]}
    assert not list(bench.folder.iterdir())


def test_a_standin_that_is_there_is_used_and_kept_and_leftovers_go(bench):
    (own := bench.folder / "a.gguf").write_text("my own")
    (bench.folder / "greenroom-table" / "b").mkdir(parents=True)
    results = bench.run(bench.engine("1", bench.standin("a")), bench.engine("2", bench.standin("b")))
    assert (results["1"]["decode_tok_s"], results["2"]["decode_tok_s"]) == (6, 4)
    assert list(bench.folder.iterdir()) == [own]


def test_the_next_standin_is_written_during_a_load_but_not_during_a_timing(bench):
    slow = bench.standin("b", "note('writer'); await_note('timed'); path.write_text('four')")
    watches = """
writer = await_note('writer'); during_load = is_stopped(writer); say(what='plan')
while not is_stopped(writer): time.sleep(0.01)
note('timed'); say(decode_tok_s=1, during_load=during_load)"""
    results = bench.run(bench.engine("1", bench.standin("a"), watches), bench.engine("2", slow))
    assert (results["1"]["during_load"], results["2"]["decode_tok_s"]) == (False, 4)


def test_peers_load_together_and_are_timed_in_turn(bench):
    def peer(own, other):
        code = f"note('{own}'); other = await_note('{other}'); say(what='ready'); input()\n"
        code += "say(decode_tok_s=1, others_there=os.path.exists('/proc/' + other)); time.sleep(100)"
        return bench.engine(own, standin, code, "beside other peers")

    standin = bench.standin("a")
    results = bench.run(peer("x", "y"), peer("y", "x"))
    assert (results["x"]["others_there"], results["y"]["others_there"]) == (True, False)


def test_with_little_ram_nothing_overlaps(bench, monkeypatch):
    monkeypatch.setattr(runner, "ram_free_bytes", lambda: 2**30)
    code = "note(str(os.getpid())); say(what='ready'); input()\n"
    code += "say(decode_tok_s=[len(list(notes.iterdir())), len(list(path.parents[1].iterdir()))])"
    standin = bench.standin("a")
    peers = [bench.engine(name, standin, code, "beside other peers") for name in "xy"]
    results = bench.run(*peers, bench.engine("z", bench.standin("b")))
    assert [results[name]["decode_tok_s"] for name in "xy"] == [[1, 1], [2, 1]]


def test_an_engine_that_hangs_is_killed_with_its_children(bench):
    (bench.folder / "a.gguf").write_text("four")
    hangs = "child = subprocess.Popen(['sleep', '100']); print(child.pid, file=sys.stderr, flush=True); child.wait()"
    result = bench.run(bench.engine("hangs", bench.standin("a"), hangs), limit_s=2)["hangs"]
    assert result["error"] == "not done in 2 s"
    assert not any(is_alive(process) for process in psutil.process_iter() if process.pid == int(result["log"]))


def test_a_failure_is_saved_with_its_reason_and_the_rest_go_on(bench):
    standin, broken = bench.standin("a"), bench.standin("b", "sys.exit('No space left')")
    results = bench.run(
        bench.engine("crashes", standin, "say(what='plan'); print('{torn'); raise MemoryError('no VRAM')"),
        bench.engine("silent", standin, "os._exit(3)"),
        bench.engine("refuses", standin, "say(unsupported='reads no such GGUF')", "beside other peers"),
        bench.engine("variant", standin, COUNTS, "alone", variant_of="refuses"),
        bench.engine("unwritten", broken),
        bench.engine("fine", bench.standin("c")),
    )
    assert {name: r.get("error") or r.get("unsupported") or r["decode_tok_s"] for name, r in results.items()} == {
        "crashes": "MemoryError: no VRAM",
        "silent": "ended with status 3",
        "refuses": "reads no such GGUF",
        "variant": "reads no such GGUF",
        "unwritten": "no stand-in: No space left",
        "fine": 4,
    }


def test_an_interrupt_keeps_the_results_and_leaves_no_process_or_file(bench, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    standin, slow = bench.standin("a"), bench.standin("b", "note('writer'); time.sleep(100)")
    interrupts = f"await_note('writer'); note('engine'); os.kill({os.getpid()}, 2); time.sleep(100)"
    with pytest.raises(KeyboardInterrupt):
        bench.run(bench.engine("1", standin), bench.engine("2", standin, interrupts), bench.engine("3", slow))
    assert (list(read_results(bench.results)), list(bench.folder.iterdir())) == (["1"], [])
    assert not any(psutil.pid_exists(int(note.read_text())) for note in bench.notes.iterdir())


def test_no_run_starts_after_the_time_is_up(bench, monkeypatch):
    standin, now = bench.standin("a"), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 1000 * bench.results.exists())
    assert list(bench.run(*(bench.engine(name, standin) for name in "12"))) == ["1"]


def test_the_command_resumes_and_redoes(bench, monkeypatch, capsys):
    def start(speed, *flags):
        code = f"say(decode_tok_s={speed})" if speed else "sys.exit('broken')"
        made = [bench.engine(f"flash-next/{name}", None, code, "alone") for name in ("5070", "cached", "128k")]
        monkeypatch.setattr(table, "all_runs", lambda args: made)
        table.main([*flags, "--results", str(bench.results), "--folder", str(bench.folder)])
        return [line.split(" | ")[2] for line in capsys.readouterr().out.splitlines() if "Flash-Next" in line]

    both = "flash-next/5070", "*/cached"
    assert start(1, *both, "--engines", "llama.cpp") == ["not run", "not run"]
    assert start(0, both[0]) == ["failed (broken)"]
    assert start(100, *both) == ["failed (broken)", "100"]
    assert start(200, *both, "--redo", "failed") == ["200", "100"]
    assert start(300, *both, "--redo", "*/cached") == ["200", "300"]
    assert set(read_results(bench.results)) == {"flash-next/5070", "flash-next/cached"}


@pytest.mark.parametrize("text", ["notes", "[]", '{"format": 2, "runs": {}}'])
def test_another_file_is_not_taken_for_results(bench, text):
    bench.results.write_text(text)
    with pytest.raises(SystemExit, match="not a results file"):
        table.main(["--results", str(bench.results)])
    assert bench.results.read_text() == text


def test_every_row_has_its_runs(tmp_path):
    files = [tmp_path / name for name in ("g-Q4_K_M.gguf", "g-Q8_0.gguf")]
    for file in files:
        file.touch()
    flags = "--llama-server", sys.executable, "--freetoken-python", sys.executable, "--llama-cpp-avx2", tmp_path
    args = table.arguments(list(map(str, [*flags, "--granite", *files])))
    assert {run for row in all_rows() for run in row.runs} == {run.name for run in runs.all_runs(args)}


def test_a_cut_is_the_same_for_every_engine_and_makes_other_results_due():
    flags = ["--llama-server", sys.executable, "--layers", "10"]
    made = {run.name: run for run in runs.all_runs(table.arguments(flags))}
    names = "gemma4-26b/card", "gemma4-26b/llama.cpp", "inkling2-mini/card", "flash-next/5070"
    assert [made[name].layers for name in names] == [6, 6, 12, None]
    assert made[names[1]].standin.writer("file")[-2:] == ["--layers", 6]
    assert [table.is_due(made[names[0]], {"layers": saved}, []) for saved in (None, 6)] == [True, False]


OURS = {"decode_tok_s": 300, "expected_decode_tok_s": 270}
SLOW, FAST, UNREAD = {"decode_tok_s": 50}, {"decode_tok_s": 150}, {"unsupported": "reads no flint GGUF"}


@pytest.mark.parametrize(
    ("peers", "shown"),
    [
        ({"llama.cpp": SLOW, "freetoken": FAST}, ["llama.cpp: 50; FreeToken: 150", "2.00", "no"]),
        (
            {"llama.cpp": SLOW, "freetoken": UNREAD, "freetoken-hybrid": UNREAD},
            ["llama.cpp: 50; FreeToken: reads no flint GGUF", "6.00", "yes"],
        ),
        (
            {"llama.cpp": SLOW, "llama.cpp-cpu-share": FAST, "freetoken": SLOW},
            ["llama.cpp: 50; with a CPU share: 150; FreeToken: 50", "2.00", "no"],
        ),
        ({"llama.cpp": SLOW | {"layers": 9}}, ["llama.cpp: 50 (9 layers); FreeToken: not run", "", ""]),
        ({"llama.cpp": SLOW | {"machine": "another GPU"}}, ["llama.cpp: 50; FreeToken: not run", "", ""]),
        ({"llama.cpp": SLOW}, ["llama.cpp: 50; FreeToken: not run", "6.00", "unsure"]),
        ({"llama.cpp": SLOW, "freetoken": {"error": "x"}}, ["llama.cpp: 50; FreeToken: failed (x)", "6.00", "unsure"]),
        (
            {"llama.cpp": SLOW | {"counted_right": False}, "freetoken": SLOW},
            ["llama.cpp: 50 (miscounted); FreeToken: 50", "6.00", "unsure"],
        ),
    ],
)
def test_the_ratio_is_to_the_faster_peer_and_a_missing_one_leaves_doubt(peers, shown):
    row = next(row for row in all_rows() if row.name == "flint/card")
    results = {f"flint/{name}": result for name, result in (peers | {"card": OURS}).items()}
    assert cells(row, results)[1:] == ["2.5x", "300", *shown, "270 (-10%)"]


@pytest.mark.parametrize(("seconds", "met"), [(3.0, ["0.75", "yes"]), (5.0, ["1.25", "no"])])
def test_a_wait_meets_its_target_from_below(seconds, met):
    row = next(row for row in all_rows() if row.name == "flash-next/first-token")
    assert cells(row, {row.name: {"first_token_s": seconds}})[4:6] == met


def test_a_profiled_run_waits_for_its_profile_and_shows_each_kernels_share(bench):
    code = "say(what='ready'); say(decode_tok_s=9); time.sleep(0.1); assert sys.argv[3:] == ['--profile']\n"
    code += "say(what='profile', prefill={'expand': 3000}, decode={'project': 1500, '(idle)': 500})"
    results = bench.run(runs.with_profile(bench.engine("flint/card", bench.standin("a"), code)))
    shown = markdown([next(row for row in all_rows() if row.name == "flint/card")], results)
    assert "| flint/card: decode | 2 | project 75%, (idle) 25% |" in shown


def test_overlapping_kernels_are_charged_once_and_a_wait_for_a_copy_is_idle():
    kernels = [("void a<1>(int)", 0, 10), ("b(float)", 2, 15), ("Memcpy HtoD", 15, 50), ("void a<2>(int)", 55, 60)]
    assert charged(kernels) == {"a": 15, "b": 5, "(idle)": 40}


@pytest.mark.parametrize("wrong", [False, True])
def test_a_peer_must_say_the_tokens_that_follow_its_prompt(wrong):
    def reply(first):
        return peer_run.Reply(1, first, [*range(first + 4096, first + 4096 + 256), first + 4096 + 256 + wrong])

    figures = peer_run.measure(reply, 3)
    assert (figures["decode_tok_s"], figures["counted_right"]) == (9000, not wrong)


def test_llama_cpp_gets_the_bytes_of_its_share_of_the_experts(tmp_path):
    model = write_tiny(tmp_path / "m.gguf", "qwen3moe", layers=2, experts=16, hidden=256, width=1024)
    mib = 2 * 16 * 3 * 256 * 1024 * 34 / 32 / 2**20  # Q8_0
    assert (mib, cache_flags(model, 0.25), cache_flags(model, 1)) == (25.5, ["-cmoe", "--moe-cache-mib", "7"], [])


def test_a_server_that_does_not_know_the_model_says_so(capsys):
    complaint = "error loading model: unknown model architecture: 'flint'"
    code = f"print('loading'); print('0.00.784.016 E', {complaint!r}); print('exiting')"
    with pytest.raises(SystemExit) as stop, serving([sys.executable, "-S", "-c", code]):
        pass
    assert str(stop.value).splitlines()[-1] == complaint
    assert json.loads(capsys.readouterr().out) == {"unsupported": "reads no flint GGUF"}


def test_a_standard_runs_prefill_is_the_median_of_all_its_prompts_and_its_decode_of_the_replies():
    reply = {"hit_rate": 0.5, "limit_tok_s": 900, "counted_right": True}
    lines = [
        {"what": "plan", "ram_mode": "pinned"},
        reply | {"prompt_tok_s": 10, "decode_tok_s": 300},
        reply | {"prompt_tok_s": 20, "decode_tok_s": 310},
        *({"what": "prefill", "prompt_tok_s": tok_s} for tok_s in (50, 30, 40)),
    ]
    assert runs.standard_figures(lines) is None
    expected = dict.fromkeys(("expected_decode_tok_s", "expected_prompt_tok_s", "python_us", "thread_gb_s"), 1)
    figures = runs.standard_figures([*lines, {"what": "expected"} | expected])
    assert (figures["prompt_tok_s"], figures["decode_tok_s"], figures["each"]) == (30, 305, [300, 310])
