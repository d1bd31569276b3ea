"""The probe's, the planner's and the engine's figures, as the monitor words them."""

import json
from pathlib import Path

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor

from greenroom.hardware.description import load_hardware
from greenroom.models import load_model
from greenroom.planner.search import plan
from greenroom.weights.gguf import GgufFile
from greenroom_app import units
from greenroom_app.state.engine.expert_usage import ExpertUsage
from greenroom_app.state.engine.stats_history import HIT_RATE_SAMPLES, PLACES, StatsHistory
from greenroom_app.views.common.theme import colours
from greenroom_app.views.monitor import plots
from greenroom_app.views.monitor.expert_map import GUTTER, ExpertMap
from greenroom_app.views.monitor.plan_text import Fact, hardware_facts, plan_facts
from greenroom_app.views.monitor.stats_text import BLANK
from tests.support.tiny import write_tiny
from tests.support.window_driver import shown, visible_text

MACHINES = Path(__file__).parents[1] / "hardware" / "machines"


def test_a_pc_with_a_gpu():
    facts = hardware_facts(json.loads((MACHINES / "5070-12gb.json").read_text()), probing=False)
    assert facts == [
        Fact("GPU", "GeForce RTX 5070", "11.0 GiB free of 12.0 GiB, PCIe at 50 GB/s"),
        Fact("CPU", "6 cores"),
        Fact("RAM", "64.0 GiB", "57.0 GiB free, read at 42 GB/s"),
    ]


@pytest.mark.parametrize(("machine", "device"), [("5070-12gb", "GPU"), ("no-gpu-16gb", "CPU")])
def test_the_plan_is_shown_with_its_reasons(verbose_model, machine, device):
    made = plan(load_hardware(MACHINES / f"{machine}.json"), load_model(GgufFile(verbose_model)), {"adapt_swaps": 7})
    facts = plan_facts(made.to_json())
    assert Fact("Device", device, made.reasons["device"]) in facts
    assert Fact("Swaps in a round", "7", made.reasons["adapt_swaps"]) in facts
    assert not any(fact.name == "KV cache type" for fact in facts)


def test_a_governed_setting_is_shown_as_automatic(verbose_model):
    overrides = {"expert_cache": 100, "foresight_slots": 1, "link_limit": 20.0, "verify": True}
    made = plan(load_hardware(MACHINES / "5070-12gb.json"), load_model(GgufFile(verbose_model)), overrides)
    values = {fact.name: fact.value for fact in plan_facts(made.to_json())}
    assert values["PCIe share"] == "adaptive"
    assert (values["Foresight"], values["PCIe limit"], values["Verify copies"]) == ("1 slot a layer", "20 GB/s", "on")


def test_the_hit_rate_is_recent_and_outlasts_the_reply():
    history = StatsHistory()

    def add(hits, lookups):
        counters = {"cache_hits": hits - hits // 3, "foresight_hits": hits // 3, "pcie_fetches": 0}
        counters["cpu_experts"] = lookups - hits
        history.add({"decode_tok_s": 0, "decode_tokens": 0, "recent_requests": [], "counters": counters})

    add(0, 0)
    assert history.hit_rate is None
    add(100, 1000)
    assert history.hit_rate == pytest.approx(0.1)
    for step in [*range(1, HIT_RATE_SAMPLES + 1), *[HIT_RATE_SAMPLES] * 100]:
        add(100 + 9 * step, 1000 + 10 * step)
    assert history.hit_rate == pytest.approx(0.9)


def test_the_plotted_rate_is_that_of_the_last_second_of_each_reply():
    history = StatsHistory()

    def add(tokens, seconds, ended=0):
        rate = {"decode_tok_s": tokens / seconds, "decode_tokens": tokens}
        history.add({**rate, "recent_requests": [{}] * ended, "counters": dict.fromkeys(PLACES, 0)})

    for tokens, seconds in (25, 0.5), (55, 1), (100, 2), (105, 2.5), (110, 3):
        add(tokens, seconds)
    assert list(history.rates) == pytest.approx([50, 55, 45, 50 / 1.5, 10])
    add(8, 0.2)  # a reply from its start
    add(10, 0.4, ended=1)
    add(60, 0.6, ended=1)  # and the next, which is already the longer
    assert list(history.rates)[-3:] == pytest.approx([40, 25, 100])


def test_the_page_and_the_side_panel_show_what_the_engine_reports(open_window):
    foresight = "--foresight-slots", "2", "--foresight-budget", "16"
    user = open_window("demo", "--device", "cpu", "--expert-cache", "64", "--pcie-frac", "0.5", *foresight, "--verify")
    user.start().request("Hello")
    user.request("Hello")
    side_panel, page = user.window.side_panel, user.window.monitor
    stats = user.get("/stats")
    counters, request = stats["counters"], stats["recent_requests"][-1]
    assert stats["decode_tokens"] == request["completion_tokens"] - 1
    assert "Synthetic model" in shown(user.window.header)
    assert counters["swaps"] and counters["pcie_fetches"] and counters["verified_ok"]
    totals = (
        "PCIe fetches\n{pcie_fetches:,}\nForesight copies\n{foresight_copies:,}\nForesight hits\n{foresight_hits:,}\n"
        "Verified\n{verified_ok:,} ok, 0 bad"
    ).format(**counters)
    for name, view in (("Chat", side_panel), ("Monitor", page)):
        user.go(name)
        user.wait(lambda view=view: totals in shown(view))
        assert view.figures.swaps.value.text() == f"{counters['swaps']:,}"
        assert "64 of 256 experts" in shown(view)
        assert view.figures.rate.value.text() == units.rate(stats["decode_tok_s"])
        assert view.plot.series[0] == list(user.launcher.history.rates) != []
        assert {round(top, 6) for top in view.placement.plot.series[-1]} == {1}
        assert not shown(view.warnings)
        assert f"Prompt tokens reused\n{counters['prompt_tokens_reused']}\n" in shown(view)
    assert request["cached_tokens"] > 0
    user.wait(lambda: page.requests.rowCount() == 2)  # a request is listed a moment after its last step is counted
    assert [page.requests.item(0, at).text() for at in (1, 2, 3, 4, 7)] == [
        "/v1/chat/completions",
        str(request["prompt_tokens"]),
        str(request["cached_tokens"]),
        str(request["completion_tokens"]),
        "Complete",
    ]
    user.wait(lambda: page.map.experts)
    assert (page.map.experts.layers, page.map.experts.per_layer) == (8, 32)
    assert 0 < page.map.experts.places.count(1) <= 64

    psutil.Process(user.engine.process_id).kill()
    user.wait(lambda: user.engine.failure)
    assert page.map.experts is None and page.memory.ram.value.text() == BLANK
    assert "has ended" in shown(page.warnings) and totals in shown(page)
    assert page.requests.rowCount() == 2 and page.plot.series[0] != []

    # What only a GPU, or speculative decoding, would report.
    gpu = {"vram_used_bytes": 12 * 2**30, "vram_total_bytes": 12 * 2**30, "gpu_load": 0.87, "vram_overfilled": True}
    drafts = {"drafts_offered": 200, "drafts_accepted": 150}
    user.launcher.history.add({**stats, "memory": {**stats["memory"], **gpu}, "counters": {**counters, **drafts}})
    for name, view in (("Chat", side_panel), ("Monitor", page)):
        user.go(name)
        assert "VRAM is overfilled" in shown(view.warnings)
        assert "VRAM\n12.0 GiB of 12.0 GiB" in shown(view) and "GPU load\n87%" in shown(view)
        assert "Drafts accepted\n75% of 200" in shown(view)
        for prefill, borrower in ((None, "Another program"), ({"done": 1, "total": 2}, "A long prompt")):
            user.launcher.history.add({**user.launcher.history.stats, "cache_slots": 40, "reading": prefill})
            assert f"{borrower} needs the VRAM, so the cache has shrunk from 64 experts to 40." in shown(view)


def test_the_shares_are_painted_as_bands_of_their_height(qtbot, theme):
    picture = plots.PlacementPlot(100 + 2 * plots.MARGIN)
    qtbot.addWidget(picture)
    picture.setFixedWidth(300)
    picture.show_shares([(0.4, 0.1, 0.2, 0.3)] * 100)
    image = picture.grab().toImage()
    painted = [image.pixelColor(200, plots.MARGIN + down).name() for down in reversed(range(100))]
    bands = zip(plots.PLACE_COLOURS, (40, 10, 20, 30), strict=True)
    assert painted == [getattr(colours(), ink) for ink, height in bands for _ in range(height)]


def test_the_map_paints_each_expert_in_its_cell_and_can_be_read_with_the_keys(qtbot, theme):
    picture = ExpertMap()
    qtbot.addWidget(picture)
    picture.show_experts(ExpertUsage(2, 3, bytes([0, 1, 0, 0, 0, 2]), bytes([0, 255, 0, 0, 0, 255])))
    picture.setFixedWidth(GUTTER + 300)
    image = picture.grab().toImage()
    for layer, expert, ink in ((0, 0, "sunken"), (0, 1, "accent"), (1, 1, "sunken"), (1, 2, "foresight")):
        painted = image.pixelColor(GUTTER + 100 * expert + 50, picture.height() * (2 * layer + 1) // 4)
        assert painted.getRgb() == pytest.approx(QColor(getattr(colours(), ink)).getRgb(), abs=4)
    for key in (Qt.Key.Key_Down, *[Qt.Key.Key_Right] * 5):
        qtbot.keyClick(picture, key)
    assert picture.accessibleDescription().startswith("Layer 1, expert 2: in a Foresight slot, used 100%")


def test_a_dense_model_is_shown_without_experts(open_window, tmp_path):
    driver = open_window(write_tiny(tmp_path / "dense.gguf", "llama"))
    driver.start()
    driver.go("Monitor")
    driver.wait(lambda: "Where the model runs" in visible_text(driver.window))
    made = plan(load_hardware(MACHINES / "5070-12gb.json"), load_model(GgufFile(tmp_path / "dense.gguf")), {})
    text = visible_text(driver.window) + str(plan_facts(made.to_json()))
    assert "hit rate" not in text and "expert" not in text.lower() and "Layers wholly in VRAM" in text


def test_disk_reads_and_each_card_are_shown(open_window):
    user = open_window("demo", "--device", "cpu", "--ram-cache", "0.001")
    user.start().request("Hello")
    stats, page = user.get("/stats"), user.window.monitor
    user.go("Monitor")
    assert stats["counters"]["disk_reads"]
    user.wait(lambda: f"Disk reads\n{units.brief(stats['counters']['disk_reads'])} (" in shown(page))
    assert "GPU 0" not in shown(page)
    counters = {"expert_lookups": 10, "cache_hits": 7, "foresight_hits": 1}
    card = {"name": "NVIDIA GeForce RTX 5070", "layers": 4, "expert_count": 128, "cache_slots": 9, "counters": counters}
    card |= {"vram_used_bytes": 2**30, "vram_total_bytes": 2**32, "gpu_load": 0.5, "vram_overfilled": False}
    user.launcher.history.add(stats | {"gpus": [card | {"index": at, "first_layer": 4 * at} for at in (0, 1)]})
    assert "GPU 1: RTX 5070\nlayers 4 to 7\n9 of 128 experts cached, 80% hits, 50% load" in visible_text(page)
    assert [meter.value.text() for meter in page.memory.gpus] == ["1.0 GiB of 4.0 GiB"] * 2


@pytest.mark.parametrize("has_gpu", [True, False])
def test_without_a_model_the_side_panel_has_gpu_rows_only_if_the_pc_has_one(open_window, has_gpu):
    user = open_window("demo")
    pc = load_hardware(Path(__file__).parents[1] / "hardware" / "machines" / "5070-12gb.json").to_json()
    user.launcher.hardware = pc | {"gpus": pc["gpus"] * has_gpu}
    user.launcher.changed.emit()
    rows = shown(user.window.side_panel).splitlines()
    assert "RAM" in rows and ("VRAM" in rows, "GPU load" in rows) == (has_gpu, has_gpu)


def test_a_self_checks_notice_is_seen_once_even_without_the_live_figures(open_window, verbose_model):
    user = open_window(verbose_model, "--device", "cpu").start()
    stats, banner = user.get("/stats"), user.window.banner

    def report(notice):
        user.engine.measured.emit(stats | {"notices": [notice], "plan": stats["plan"] | {"notices": [notice]}})

    report("Run `greenroom doctor`.")
    assert "Run greenroom doctor." in shown(user.window.side_panel) and not banner.isVisible()
    user.press("Live figures")
    report("The setting --cuda-pdl on is obeyed.")
    assert shown(banner) == "The setting Dependent launch on is obeyed."
    user.press("Dismiss", banner)
    report("The setting --cuda-pdl on is obeyed.")
    assert not banner.isVisible()


def test_the_pc_is_probed_again_when_its_gpu_has_just_failed_the_self_check(open_window, verbose_model):
    user = open_window(verbose_model, "--device", "cpu").start()
    stats, launcher = user.get("/stats"), user.launcher
    launcher.probing = False
    launcher.hardware = stale = load_hardware(MACHINES / "5070-12gb.json").to_json()
    for other in {"notices": ["It is used unchecked."]}, {"failed_gpus": [1]}:
        user.engine.measured.emit(stats | {"plan": stats["plan"] | other})
        assert not launcher.probing
    on_another = stats["plan"]["settings"] | {"device": "cuda:1"}
    user.engine.measured.emit(stats | {"plan": stats["plan"] | {"failed_gpus": [0], "settings": on_another}})
    user.wait(lambda: launcher.hardware is not stale)
    assert launcher.hardware["ram_total_bytes"] <= psutil.virtual_memory().total
