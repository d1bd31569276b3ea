"""The Settings page, with the real engine behind it."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError

import psutil
import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFileDialog, QMessageBox

from greenroom.errors import UserError
from greenroom.flags import to_flags, to_overrides
from greenroom.server.listener import listen
from greenroom.settings import SPECS
from greenroom_app.state.engine import api_access
from greenroom_app.state.engine.exit_reasons import Failure
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.views.common.theme import DARK, LIGHT, colours
from tests.support.commands import Client
from tests.support.window_driver import call, shown

CPU = ("--device", "cpu")


def copied(user, name):
    user.go("Settings", "API")
    user.press(f"Copy the {name}")
    return QGuiApplication.clipboard().text()


def test_every_value_of_every_setting_survives_being_a_flag():
    for spec in SPECS:
        numbers = map(spec.number, spec.about.limits) if spec.number else ()
        for value in (True,) if spec.is_switch else (*spec.words, *numbers):
            assert to_overrides(to_flags({spec.name: value})) == {spec.name: value}
    assert to_flags({"verify": False}) == []


def test_a_setting_is_explained_checked_previewed_obeyed_and_remembered(open_window, verbose_model):
    user = open_window(verbose_model, *CPU)
    user.window.begin()
    user.wait_until_ready()
    user.go("Settings")
    rows, plan = user.settings.engine.rows, user.get("/stats")["plan"]
    assert list(rows) == list(plan["settings"]) and all(row.isVisible() for row in rows.values())
    assert rows["pool_workers"].editor.placeholderText() == f"Auto: {plan['settings']['pool_workers']}"
    assert plan["reasons"]["pool_workers"] in shown(rows["pool_workers"])
    assert "command line" in shown(rows["device"])
    assert not user.settings.apply.isVisible()

    cache = rows["expert_cache"]
    user.fill(cache.editor, "2.5")
    assert "Not saved. Give a whole number" in shown(cache)
    assert not user.launcher.stored_for(user.launcher.choice)
    user.fill(cache.editor, "9999")
    user.wait(lambda: "Expert cache 9999" in user.settings.pending.text())
    user.fill(cache.editor, " 24 ")
    user.wait(lambda: "Expected speed" in user.settings.pending.text())
    user.qtbot.keyClick(rows["verify"].editor, Qt.Key.Key_Down)
    user.press("Restart the engine", user.settings)
    user.wait_until_ready()
    settings = user.get("/stats")["settings"]
    assert (settings["expert_cache"], settings["verify"]) == (24, True)
    assert not user.settings.apply.isVisible()

    user.press("Verify copies: back to Auto")
    user.state.close()
    assert open_window(verbose_model).launcher.flags == ["--expert-cache", "24"]


def test_the_mtp_file_keeps_its_case_can_be_chosen_and_can_be_off(open_window, tmp_path):
    user = open_window("demo")
    user.go("Settings")
    row, path = user.settings.engine.rows["draft"], tmp_path / "My MTP file.gguf"
    user.fill(row.editor, " OFF ")
    assert user.launcher.flags == ["--draft", "off"]
    user.fill(row.editor, str(path))
    assert user.launcher.flags == ["--draft", str(path)]
    user.press("MTP layer: back to Auto")
    user.press("MTP layer: choose a file")
    row.findChild(QFileDialog).fileSelected.emit(str(path))
    assert row.editor.text() == str(path)
    user.state.close()
    assert open_window("demo").launcher.flags == ["--draft", str(path)]


@pytest.mark.parametrize("name", ["draft", "mmproj"])
def test_a_file_stays_with_the_model_it_was_chosen_for(open_window, verbose_model, tmp_path, name):
    user = open_window(verbose_model, *CPU)
    user.go("Settings")
    box, path = user.settings.engine.rows[name].editor, str(tmp_path / "extra.gguf")
    user.fill(box, path)
    user.launcher.open(ModelChoice("demo"))
    user.wait_until_ready()
    assert (user.launcher.started_with, box.text()) == (list(CPU), "")
    user.fill(box, "off")
    user.press("Set everything to Auto")
    user.state.close()

    user = open_window(verbose_model)
    user.go("Settings")
    assert (user.launcher.flags, user.settings.engine.rows[name].editor.text()) == ([f"--{name}", path], path)
    user.press("Set everything to Auto")
    assert user.launcher.flags == []


def test_the_address_and_the_key_stay_the_same_and_a_taken_port_is_named(open_window, verbose_model):
    user = open_window(verbose_model, *CPU).start()
    address, key = copied(user, "OpenAI base URL"), copied(user, "API key")
    assert call(f"{address}/models", key)["data"]
    with pytest.raises(HTTPError, match="401"):
        call(f"{address}/models", "another")
    assert not any(key in word for word in psutil.Process(user.engine.process_id).cmdline())
    user.state.close()

    user = open_window(verbose_model, *CPU).start()
    assert (copied(user, "OpenAI base URL"), copied(user, "API key")) == (address, key)
    assert not user.window.banner.isVisible()

    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = squatter.getsockname()[1]
        user.fill(user.settings.api.port, "70000")
        assert "Not saved" in shown(user.settings.api)
        user.fill(user.settings.api.port, str(taken))
        user.press("Make a new key")
        user.fill(user.settings.api.origins, "chat.invalid")
        assert "Not saved. 'chat.invalid' is not an origin" in shown(user.settings.api)
        user.fill(user.settings.api.origins, "https://Chat.invalid/")
        assert user.settings.api.origins.text() == "https://chat.invalid"
        assert copied(user, "API key") == key  # still the one that works
        user.press("Restart the engine", user.settings)
        user.wait_until_ready()
    moved, new_key = copied(user, "Anthropic base URL"), copied(user, "API key")
    for place in (user.window.banner, user.settings.api):
        assert f"Port {taken} is taken, so the API is at {moved}" in shown(place)
    assert new_key != key and call(f"{moved}/v1/models", new_key)["data"]
    assert Client(moved).ask("/health", headers={"Origin": "https://chat.invalid"})[0] == 200
    assert user.launcher.store.get("port") == taken
    assert not user.settings.apply.isVisible()


def test_a_port_that_is_taken_at_the_last_moment_is_given_up(open_window, verbose_model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        ports = [0, squatter.getsockname()[1]]
        monkeypatch.setattr(api_access.ApiAccess, "free_port", lambda self: ports.pop())
        open_window(verbose_model, *CPU).start()
    assert not ports


def test_a_port_that_windows_would_let_two_programs_have_is_taken(monkeypatch):
    bind = socket.create_server
    with bind(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        everywhere = SimpleNamespace(status=psutil.CONN_LISTEN, laddr=("0.0.0.0", port))
        monkeypatch.setattr(socket, "create_server", lambda *_, **__: bind(("127.0.0.1", 0)))  # no bind is refused
        assert not api_access.is_free(port)
    assert api_access.is_free(port)
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [everywhere])
    assert not api_access.is_free(port)
    with pytest.raises(UserError, match=f"Port {port} is taken"):
        listen("127.0.0.1", port, None)


def test_the_diagnostics_hold_the_log_but_no_chat_text_and_no_key(open_window, tmp_path):
    user = open_window("demo", *CPU).start()
    reply, key = user.request("My secret is xyzzy"), user.engine.api.key
    user.wait(lambda: user.launcher.history.stats["recent_requests"])
    user.launcher.store.set("prompt_of_some_page", "xyzzy")
    user.launcher.log.add(f"Something printed {key} in {Path.home() / 'place'}")
    user.go("Settings", "Log")
    assert f"Listening on {user.engine.api.address}" in user.settings.log.view.toPlainText()

    user.press("Export diagnostics…")
    dialog, target = user.window.findChild(QFileDialog), tmp_path / "rapport é.json"
    dialog.fileSelected.emit(str(target))
    dialog.close()
    user.wait(lambda: f"Saved as {target}" in shown(user.settings.log))
    text = target.read_text("utf-8")
    assert "xyzzy" not in text and reply[:30] not in text and key not in text
    report = json.loads(text)
    assert report["stats"]["recent_requests"][0]["completion_tokens"] > 0
    assert report["log"][-1].endswith(f"Something printed [key] in {Path('~', 'place')}")
    assert any("Ready" in line for line in report["log"])


def test_tuning_takes_the_engines_place_and_gives_it_back(open_window):
    user = open_window("demo", *CPU).start()
    server = psutil.Process(user.engine.process_id)
    user.go("Settings")
    user.press("Tune for this PC")
    user.wait(lambda: user.engine.process_id not in (server.pid, None))
    tuner = psutil.Process(user.engine.process_id)
    user.wait(lambda: "tune" in tuner.cmdline())  # a process that is still starting has none
    assert not server.is_running()
    assert user.status == "Tuning" and user.buttons("Stop tuning")
    with user.qtbot.waitSignal(user.engine.tuned, timeout=180_000) as tuned:
        pass
    user.wait_until_ready()
    assert user.launcher.tuned == tuned.args[0]["settings"]
    assert "faster" in shown(user.settings.engine)


def test_the_benchmark_runs_before_any_engine_has_and_its_report_can_be_copied(open_window, tiny_qwen):
    user = open_window(tiny_qwen, *CPU, "--max-context", "32", "--spec", "1", "--prompt-cache", "0.1")
    user.launcher.begin(at_once=False)
    user.go("Settings")
    user.wait(user.buttons("Measure the speed")[0].isEnabled)
    user.press("Measure the speed")
    assert user.status == "Measuring" and not user.buttons("Copy the report")
    user.wait(lambda: user.launcher.bench_report)
    user.press("Copy the report")
    report = QGuiApplication.clipboard().text()
    assert (
        "| Start to first token, s" in report and "--max-context 32" in report and tiny_qwen.parent.name not in report
    )
    user.wait_until_ready()

    user.press("Measure the speed")
    user.go("Chat")
    assert f"Measuring {user.launcher.choice.title}" in shown(user.window.chat)
    user.go("Settings")
    user.press("Stop measuring")
    assert user.status != "Measuring" and not user.buttons("Copy the report")
    user.engine.benchmarked.emit(Failure("The disk is gone."))
    assert "The benchmark failed. The disk is gone." in shown(user.settings.engine)


def test_what_tuning_found_is_used_for_that_model_only(open_window, verbose_model):
    user = open_window(verbose_model, *CPU)
    user.go("Settings")
    user.engine.tuned.emit({"settings": {"adapt_swaps": 5}, "gain": 0.08})
    user.wait_until_ready()
    assert user.get("/stats")["settings"]["adapt_swaps"] == 5
    assert "8% faster. Swaps in a round: 5" in shown(user.settings.engine)
    assert user.settings.engine.rows["adapt_swaps"].editor.placeholderText() == "Auto: 5"
    user.launcher.store.flush()
    assert open_window("demo").launcher.flags == []

    user.press("Tune for this PC")
    user.press("Free the memory", user.settings)
    user.wait(lambda: user.status == "Off")
    assert (user.engine.phase, user.engine.process_id, user.launcher.tuned) == (Phase.OFF, None, {"adapt_swaps": 5})
    user.press("Set everything to Auto")
    assert user.launcher.flags == []


def test_damaged_chat_files_of_an_earlier_run_can_be_deleted_and_a_failure_is_told(open_window, tmp_path):
    home = tmp_path / "home"
    (stuck := home / "chats.damaged-2026-01-02-2.sqlite3").mkdir(parents=True)  # a folder cannot be unlinked
    files = [home / f"chats.damaged-2026-01-02-1.sqlite3{suffix}" for suffix in ("", "-journal")]
    for path in files:
        path.write_text("Confidential")
    user = open_window("demo")
    user.go("Settings", "App")

    def answer(choice):
        user.wait(lambda: user.buttons("Delete the damaged chat files"))
        user.press("Delete the damaged chat files")
        (box,) = filter(QMessageBox.isVisible, user.window.findChildren(QMessageBox))
        assert str(stuck) in box.text()
        user.press(choice, box)
        user.wait(lambda: not user.state.chat.chats.busy)

    answer("Keep")
    assert all(path.exists() for path in files)
    answer("Delete")
    assert list(home.glob("*damaged*")) == [stuck] and f"was not deleted. {stuck}" in shown(user.settings)
    stuck.rmdir()
    answer("Delete")
    assert "Damaged" not in shown(user.settings) and (home / "chats.sqlite3").exists()


def test_the_theme_can_be_chosen(open_window, theme):
    user = open_window("demo")
    theme.follow(user.launcher.store)
    user.go("Settings", "App")
    for key, expected in ((Qt.Key.Key_End, DARK), (Qt.Key.Key_Home, LIGHT)):
        user.qtbot.keyClick(user.settings.app.theme, key)
        assert colours() is expected
        assert user.window.nav_bar.grab().toImage().pixelColor(2, 2).name() == expected.panel
