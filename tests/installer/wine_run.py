"""Takes the Windows installer through a user's life with it, in a new Wine prefix. It is apart from the tests.

    .venv/bin/python -m tests.installer.wine_run dist/Greenroom-Setup-VERSION.exe [--older RELEASED.exe]

It needs what the build has left in build/windows, and Debian's xvfb, xdotool, openbox, imagemagick and a font. It
downloads Granite, SmolVLM and torch's Windows wheel, and leaves screenshots in build/wine-run.
"""

import argparse
import io
import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from base64 import b64encode
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import psutil

from greenroom.hub.catalogue import STARTER
from greenroom.hub.convert import convert_safetensors
from greenroom.hub.pull import obtain_model
from greenroom.hub.safetensors_download import fetch_safetensors
from greenroom.installation import TORCH_VERSION
from greenroom.native import supported_isas
from greenroom.ports import is_taken
from greenroom.vision.decode import decode_image
from greenroom.weights.types import TYPES
from greenroom_app.state.chat.schema import FIRST_TABLES, VERSION, columns
from greenroom_app.state.settings.autostart import RUN_KEY
from tests.installer.wine_pc import APPS_KEY, ROOT, USER, eventually, wine_pc
from tests.support.commands import Client, greenroom
from tests.support.documents import write_pdf, write_word, write_workbook
from tests.support.gguf_hub import gguf_hub
from tests.support.repositories import NEXT, write_repositories
from tests.support.runtimes import local_index, nvml, torch_wheel
from tests.support.tiny import FAMILIES, OTHER_MOE_FAMILIES, write_tiny
from tests.support.tiny_bert import write_bert
from tests.support.window_driver import call

FOLDER = "C:\\Mes applications\\Grëenroom à moi"
WHEEL = f"torch-{TORCH_VERSION}+{{}}-cp312-cp312-win_amd64.whl"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEIC = ROOT / "tests" / "vision" / "turned.heic"
REPLIES = "SELECT reply FROM exchanges WHERE ending = 'complete' ORDER BY created"
GERMAN = "Wie heißt die größte Stadt Österreichs? Bitte nur den Namen, ohne Erklärung."
RUSSIAN = "Сегодня хорошая погода, поэтому мы пойдём гулять в парк."
OWN_SETTINGS = {"max_context": 3072, "pool_workers": 1}  # one belongs to the model, and one to the PC
INSTRUCTIONS = "Answer in one short sentence."
# Longer than an NSIS string, and with a variable that must stay one.
OWN_PATH = ";".join(f"%USERPROFILE%\\outils é {number}" for number in range(100))


class Life:
    def __init__(self, pc, installer, older):
        self.pc, self.installer, self.older = pc, installer, older or installer
        self.version = installer.stem.removeprefix("Greenroom-Setup-")
        self.folder = pc.unix(FOLDER)
        self.data = pc.profile / "AppData" / "Local" / "Greenroom"
        self.runtime = self.folder / "engine" / "runtime"

    def install(self, installer, folder=FOLDER):
        # NSIS takes the rest of the line for the folder, and Wine would put a word with spaces in quotes.
        return self.pc.run(installer, "/S", *f"/D={folder}".split(" "), check=False).returncode

    def greenroom(self, *arguments, **options):
        return self.pc.run(f"{FOLDER}\\bin\\greenroom.exe", *arguments, **options)

    @contextmanager
    def server(self, *arguments):
        serve = f"{FOLDER}\\bin\\greenroom.exe", "serve", *arguments, "--port", "0", "--max-context", "1024"
        line, pipes = self.pc.host.command([*serve, "--exit-with-stdin"]), {"stdin": PIPE, "stdout": PIPE}
        with subprocess.Popen(line, env=self.pc.host.env, text=True, stderr=DEVNULL, **pipes) as server:
            client = Client(server.stdout.readline().removeprefix("Listening on ").strip())
            eventually(lambda: client.ask("/health")[0] == 200)
            yield client
        assert server.returncode == 0

    def doctor(self):
        return {check["name"]: check for check in json.loads(self.greenroom("doctor", "--json").stdout)["checks"]}

    def replies(self):
        return self.stored(REPLIES)

    def stored(self, query):
        return [value for (value,) in self.rows(query)]

    def rows(self, query):
        if not (file := self.data / "chats.sqlite3").exists():
            return []
        # From a copy, since Wine's locks are not this system's.
        with closing(sqlite3.connect(shutil.copy(file, self.pc.work))) as chats:
            try:
                return chats.execute(query).fetchall()
            except sqlite3.DatabaseError:
                return []

    def chats(self):
        """All that the first release stored."""
        selects = (f"SELECT {', '.join(columns(listed))} FROM {table}" for table, listed in FIRST_TABLES.items())
        return [set(self.rows(select)) for select in selects]

    def settings(self):
        file = self.data / "settings.json"
        return file.read_text() if file.exists() else ""

    def open_app(self):
        (shortcut,) = self.pc.profile.glob("**/Start Menu/Programs/Greenroom.lnk")
        self.pc.start("start", self.pc.windows(shortcut))
        self.pc.focus("^Greenroom$")

    def press_enter(self):
        self.pc.focus("^Greenroom$")
        self.pc.key("Return")

    def ask(self, question, word):
        before = len(self.replies())
        self.pc.type(question)
        eventually(lambda: len(self.replies()) > before, lambda: self.pc.key("Return"))
        assert word in self.replies()[-1], self.replies()
        return self.replies()[-1]

    def refuse_bad_folders(self):
        (foreign := self.pc.unix("C:\\Other\\Uninstall.exe")).parent.mkdir()
        foreign.write_text("another program's")
        assert self.install(self.installer, "C:\\Other") == 3
        assert self.install(self.installer, "C:\\" + "long" * 30) == 3
        assert [path.read_text() for path in foreign.parent.iterdir()] == ["another program's"]

    def install_silently(self):
        self.pc.set_value("Environment", "Path", OWN_PATH, "REG_EXPAND_SZ")
        assert self.install(self.older) == 0
        assert self.pc.values(APPS_KEY)["InstallLocation"] == FOLDER
        assert self.pc.values("Environment")["Path"] == f"{OWN_PATH};{FOLDER}\\bin"
        assert (self.pc.profile / "Desktop" / "Greenroom.lnk").exists()
        assert "pyside6-essentials" in (self.folder / "licenses" / "NOTICES.txt").read_text()
        headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", self.folder / "Greenroom.exe"])
        assert b"(Windows GUI)" in headers  # so it has no console
        assert [check["status"] for check in self.doctor().values()] == ["ok", "ok", "skipped", "skipped", "skipped"]

    def go_through_the_wizard_and_chat_with_granite(self):
        """The safetensors come from this system's cache, since Wine takes ten minutes to download them."""
        self.pc.host.env["HF_HUB_CACHE"] = self.pc.windows(fetch_safetensors(STARTER.repository).parents[2])
        self.data.mkdir(exist_ok=True)
        (self.data / "settings.json").write_text(json.dumps({"version": 1, "engine": OWN_SETTINGS, "theme": "dark"}))
        self.open_app()
        eventually(lambda: "wizard_done" in self.settings(), self.press_enter)
        reply = self.ask("What is the capital of France?", "Paris")
        self.pc.screenshot("chat")
        return reply

    def leave_chats_and_settings_to_upgrade(self):
        """With keys that every release has."""
        for key in "ctrl+m", "ctrl+n", "ctrl+p":
            self.pc.key(key)
        self.pc.focus("Chat options")
        self.pc.type(f"{INSTRUCTIONS}\t\t0\t")  # and a temperature of 0
        self.pc.key("Return")
        self.pc.focus("^Greenroom$")
        (note := self.pc.drive / "pets.txt").write_text("The otter is Mabel. The heron is Quentin.")
        self.attach(note)
        self.ask("What is the otter called?", "Mabel")
        self.pc.key("ctrl+r")
        eventually(lambda: len(self.replies()) == 3)
        options = json.loads(self.stored("SELECT options FROM chats ORDER BY updated")[-1])
        assert (options["system_prompt"], options["sampling"]) == (INSTRUCTIONS, {"temperature": 0})
        assert json.loads(self.settings())["strip"] is False
        self.pc.screenshot("chats-before-upgrade")

    def attach(self, path):
        self.pc.key("ctrl+o")
        self.pc.focus("Attach .*files")
        self.pc.type(self.pc.windows(path))
        self.pc.key("Return")
        self.pc.focus("^Greenroom$")

    def reopen_app(self, *arguments, **settings):
        self.pc.key("ctrl+q")
        eventually(lambda: not self.pc.processes(FOLDER), seconds=90)
        (self.data / "settings.json").write_text(json.dumps(json.loads(self.settings()) | settings))
        self.pc.start(f"{FOLDER}\\Greenroom.exe", *arguments)

    def attach_files_of_each_kind(self):
        """This takes the compiled modules and the data of their libraries, in the frozen app."""
        (note := self.pc.drive / "note.txt").write_text(RUSSIAN, encoding="cp1251")
        files = {
            note: RUSSIAN,
            write_pdf(self.pc.drive / "a.pdf", "A page with enough words"): "[[page 1]]\nA page with enough words",
            write_word(self.pc.drive / "a.docx", "Größe"): "Größe",
            write_workbook(self.pc.drive / "a.xlsx", Costs=[[1, 2]]): "[[sheet Costs]]\n1,2",
        }
        for path in files:
            self.attach(path)
        self.pc.screenshot("attachments")
        self.ask("Which of these is in Russian? Answer in one line.", "")
        assert self.stored("SELECT text FROM attachments ORDER BY rowid")[-len(files) :] == list(files.values())

    def search_a_long_file_and_call_a_tool(self):
        """The server is run by the Python that the app was frozen from, which has the SDK."""
        python, script = ROOT / "build/windows/python/python.exe", ROOT / "tests/support/mcp_server.py"
        server = {"command": self.pc.windows(python), "args": [self.pc.windows(script), "--one-tool"]}
        options = {"sampling": {"temperature": 0, "max_tokens": 60}}
        self.reopen_app(
            "--max-context",
            "1024",
            mcp_servers={"weather": server | {"env": {"CALLS": "C:\\calls"}}},
            chat_options=options,
        )
        self.pc.focus("^Greenroom$")
        before = len(self.replies())
        self.pc.type("What is the weather in Oslo right now?")
        self.pc.key("Return")
        eventually(lambda: len(self.replies()) > before, lambda: self.pc.key("alt+Return"), seconds=300)
        self.pc.screenshot("tool")
        reply = self.replies()[-1]
        assert (self.pc.drive / "calls").read_text().split() == ["Oslo"] and "17" in reply

        self.reopen_app("--max-context", "1024", mcp_servers=None)
        self.pc.focus("^Greenroom$")
        eventually(lambda: not self.pc.processes("mcp_server"), seconds=20)
        lines = ["Nothing happens on this line."] * 500
        (book := self.pc.drive / "book.txt").write_text("\n".join([*lines, "The walrus is called Bertram.", *lines]))
        self.attach(book)
        self.ask("What is the walrus called?", "Bertram")
        self.pc.key("ctrl+n")
        self.ask("Write the quadratic formula in LaTeX, between $$ signs. Write nothing else.", "")
        self.pc.screenshot("formula")
        return reply

    def see_a_photo_in_the_app(self):
        """HEIC's library must load in the frozen app."""
        self.reopen_app(self.pc.windows(self.vision_model()), chat_options={"sampling": {"temperature": 0}})
        self.pc.focus("^Greenroom$")
        self.attach(Path(shutil.copy(HEIC, self.pc.drive)))
        reply = self.ask("Which colours are in this picture?", "red")
        self.pc.screenshot("image")
        (kept,) = self.stored("SELECT data FROM images")
        assert np.abs(decode_image(kept).pixels.astype(int) - decode_image(HEIC.read_bytes()).pixels).max() <= 2
        return reply

    def start_in_the_tray_and_load_for_a_request_with_an_image(self):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.reopen_app("--tray", port=port, model=self.pc.windows(self.vision_model()))
        eventually(lambda: is_taken("127.0.0.1", port))
        assert not self.pc.processes("--for-chat")

        def ask(file, question):
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(file).decode()}"}}
            body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": question}]}]}
            url, key = f"http://127.0.0.1:{port}/v1/chat/completions", json.loads(self.settings())["api_key"]
            return call(url, key, body | {"temperature": 0, "max_tokens": 12})["choices"][0]["message"]["content"]

        PIL.Image.new("RGB", (512, 64), "red").save(red := io.BytesIO(), "PNG")
        reply = ask(red.getvalue(), "What colour is this?")
        assert "red" in reply.lower(), reply
        self.pc.screenshot("tray")
        self.open_app()  # which raises the window of the app that runs
        return reply

    def write_the_entry_for_starting_at_login(self):
        def call_app_module(name, code):
            module = ROOT / "app" / "greenroom_app" / "state" / name
            line = f"import runpy, sys; globals().update(runpy.run_path(sys.argv[1])); print({code})"
            return self.pc.run(f"{FOLDER}\\engine\\python.exe", "-c", line, module).stdout.strip()

        for wanted in True, False, True:
            assert call_app_module(
                "settings/autostart.py", f"set_start_at_login({wanted}) or starts_at_login()"
            ) == str(wanted)
            assert ("Greenroom" in self.pc.values(RUN_KEY)) == wanted
        assert call_app_module("setup/other_graphics.py", "other_graphics_makers()") == "[]"

    def vision_model(self):
        """Converted on this system, with its projector beside it."""
        return obtain_model(VISION_MODEL, lambda *progress: None)

    def upgrade_over_a_running_app_and_server(self):
        (obsolete := self.folder / "engine" / "obsolete.py").touch()
        with (self.folder / "installed-files.txt").open("a", encoding="utf-16", newline="\r\n") as listing:
            listing.write("engine\\obsolete.py\n")
        (self.folder / "engine" / "my notes.txt").write_text("mine")
        self.pc.start(f"{FOLDER}\\bin\\greenroom.exe", "serve", "demo", "--port", "0")
        eventually(lambda: self.pc.processes("demo"))
        models = {path: path.stat().st_mtime for path in self.data.rglob("*granite*.gguf")}
        self.pc.set_value(RUN_KEY, "Greenroom", "C:\\Elsewhere\\Greenroom.exe --tray", "REG_SZ")

        assert self.pc.run(self.installer, "/S").returncode == 0  # which finds the folder by itself
        assert FOLDER in self.pc.values(RUN_KEY)["Greenroom"]
        assert not self.pc.processes(FOLDER) and not obsolete.exists()
        assert self.pc.values(APPS_KEY)["DisplayVersion"] == self.version
        assert self.greenroom("--version").stdout.strip() == f"greenroom {self.version}"
        assert self.pc.values("Environment")["Path"] == f"{OWN_PATH};{FOLDER}\\bin"
        assert models and all(path.stat().st_mtime == time for path, time in models.items())

    def find_the_chats_and_settings_whole(self):
        chats, settings = self.chats(), json.loads(self.settings())
        (version,) = self.stored("PRAGMA user_version")
        self.open_app()
        self.ask("What is the capital of Italy?", "Rome")
        assert all(old and old <= new for old, new in zip(chats, self.chats(), strict=True))
        assert (self.data / f"chats.backup-v{version}.sqlite3").exists() == (version < VERSION)
        assert json.loads((self.data / "settings.backup.json").read_text())["engine"] == OWN_SETTINGS
        now = json.loads(self.settings())
        assert all(now[key] == value for key, value in settings.items() if key != "engine"), (settings, now)
        stats = call(f"http://127.0.0.1:{settings['port']}/stats", settings["api_key"])
        assert OWN_SETTINGS.items() <= stats["settings"].items()

        self.pc.key("ctrl+f")
        self.pc.type("otter")
        self.pc.screenshot("search-after-upgrade")
        for key in "Return", "ctrl+l":
            self.pc.key(key)
        self.pc.screenshot("chat-after-upgrade")
        reply = self.ask("And what is the heron called?", "Quentin")  # only the old attachment says so
        self.pc.key("ctrl+n")
        return f"from version {version} of the chats' file. {reply}"

    def end_the_engine_with_the_app(self):
        self.pc.run("taskkill", "/F", "/IM", "Greenroom.exe")
        eventually(lambda: not self.pc.processes(FOLDER))
        # A child that does not watch its stdin, as an engine that hangs would not.
        code = (
            "import os, runpy, subprocess, sys;"
            "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(900)'], stdout=-3, stderr=-3);"
            "runpy.run_path(sys.argv[1])['end_with_app'](child.pid);"
            "os._exit(child.poll() is not None)"
        )
        module = ROOT / "app" / "greenroom_app" / "state" / "engine" / "windows_job.py"
        self.pc.run(f"{FOLDER}\\engine\\python.exe", "-c", code, module)
        eventually(lambda: not self.pc.processes(FOLDER), seconds=60)

    def place_threads_and_nap(self):
        program = self.pc.work / "threads.exe"
        source = Path(__file__).with_name("windows_threads.c")
        subprocess.run(["x86_64-w64-mingw32-gcc", "-std=c11", "-o", program, source], check=True)
        return self.pc.run(program).stdout.strip()

    def probe_what_is_left_to_commit(self):
        free = json.loads(self.greenroom("probe", "--json").stdout)["commit_free_bytes"]
        assert 0 < free <= psutil.virtual_memory().total + psutil.swap_memory().total
        return f"{free / 2**30:.1f} GiB"

    def write_a_report_to_share(self):
        lengths = "--prompt-tokens", "16", "--max-tokens", "4", "--long-tokens", "64", "--repeat", "1"
        report = self.greenroom("bench", "demo", *lengths).stdout
        assert "on Windows" in report and "Decode after 64 tokens" in report and USER not in report

    def read_a_chat_from_files(self):
        (granite,) = self.data.rglob("*granite*.gguf")
        chat = "chat", granite, "--max-tokens", "12", "--temperature", "0", "--max-context", "256"
        replies = set()
        for encoding in "utf-8", "utf-16", "cp1252":
            (file := self.pc.work / "question.txt").write_text(f"{GERMAN}\n", encoding=encoding, newline="\r\n")
            done = self.pc.run("cmd", "/c", "call", f"{FOLDER}\\bin\\greenroom.exe", *chat, "<", file)
            assert ("read as Western (Windows-1252)" in done.stderr) == (encoding == "cp1252"), done.stderr
            replies.add(done.stdout.strip())
        (reply,) = replies
        assert reply
        return reply

    def enforce_schemas(self):
        """A child process compiles each first."""
        (granite,) = self.data.rglob("*granite*.gguf")
        city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Zürich"]}}, "required": ["city"]}
        city["additionalProperties"] = False
        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        with self.server(granite) as client:

            def message(**fields):
                status, answer = client.ask("/v1/chat/completions", question | fields)
                assert status == 200, answer
                return answer["choices"][0]["message"]

            text = message(response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": city}})
            tool = {"type": "function", "function": {"name": "visit", "parameters": city}}
            (call,) = message(tools=[tool], tool_choice="required")["tool_calls"]
        assert json.loads(text["content"]) == json.loads(call["function"]["arguments"]) == {"city": "Paris"}

    def serve_several_models_and_resume_from_disk(self):
        cache, bert = self.data / "prompt-cache", self.data / "models" / "tiny-bert.gguf"
        assert any(path.stat().st_size for path in cache.rglob("*") if path.is_file()), "the app's chats left nothing"
        shutil.rmtree(cache)
        with TemporaryDirectory() as folder:
            convert_safetensors(write_bert(Path(folder) / "tiny-bert"), bert, kind=TYPES["F32"])
        text = "Paris lies on the Seine. " * 50 + "What is the capital of France?"
        question = {"model": "granite", "messages": [{"role": "user", "content": text}], "temperature": 0}
        with self.server("--disk-cache", "all") as client:
            status, first = client.ask("/v1/chat/completions", question | {"max_tokens": 12})
            assert status == 200, first
            status, vectors = client.ask("/api/embed", {"model": "tiny-bert", "input": ["a b", "c"]})
            assert status == 200 and np.linalg.norm(vectors["embeddings"], axis=1).round(3).tolist() == [1, 1]
            assert {"granite", "tiny-bert"} <= set(self.greenroom("ps").stdout.split())
            self.greenroom("stop", "granite")
            assert "granite" not in self.greenroom("ps").stdout
            _, again = client.ask("/v1/chat/completions", question | {"max_tokens": 12})
        assert again["choices"] == first["choices"] and again["usage"]["prompt_tokens_details"]["cached_tokens"] > 256
        eventually(lambda: not self.pc.processes(FOLDER))
        bert.unlink()
        return first["choices"][0]["message"]["content"]

    def give_the_same_bits_as_linux(self):
        (granite,) = self.data.rglob("*granite*.gguf")
        folder = self.pc.work / "modèles 模型"
        folder.mkdir()
        # A start under Wine is slow, so each model has several of the types.
        parts, types = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", ""), cycle(TYPES)
        families = *FAMILIES, *OTHER_MOE_FAMILIES
        assert len(families) * len(parts) >= len(TYPES)
        tiny = [
            write_tiny(folder / f"{number}.gguf", family, {part: next(types) for part in parts})
            for number, family in enumerate(families)
        ]
        cache = "--expert-cache", "192", "--ram-mode", "resident", "--pcie-frac", "0.5", "--foresight-slots", "2"
        variants = [*(["--cpu-isa", isa] for isa in supported_isas()), [*cache, "--verify"]]
        for model in tiny:
            self.match_linux(model, [])
        self.match_linux(granite, *variants)
        return f"{len(tiny) + len(variants)} runs, with {', '.join(supported_isas())}"

    def match_linux(self, model, *variants):
        """Returns the counters of the last run."""
        common = "--prompt-ids", "5..74", "--max-tokens", "4", "--temperature", "0", "--device", "cpu", "--json"
        common += "--max-context", "256", "--prefill", "64", "--kv", "f16", "--save-logits", self.pc.work / "logits.npy"
        linux = greenroom("generate", model, *common)
        assert linux.returncode == 0, linux.stderr
        expected = np.load(common[-1])
        assert expected.std() > 0
        for flags in variants:
            common[-1].unlink()
            windows = self.greenroom("generate", model, *flags, *common)
            assert np.load(common[-1]).tobytes() == expected.tobytes(), (model.name, flags)
        return json.loads(windows.stdout)["counters"]

    def read_experts_from_the_disk(self):
        """The small model has an n-gram table, whose rows are read in the same way."""
        (granite,) = self.data.rglob("*granite*.gguf")
        for model, gib in (write_tiny(self.pc.work / "tiny.gguf", "qwen4exp"), "0.001"), (granite, "0.2"):
            counters = self.match_linux(model, ["--ram-mode", "disk", "--ram-cache", gib, "--verify"])
            assert counters["disk_reads"] and counters["verified_ok"] and not counters["verified_bad"], counters
        for mode in "mmap", "disk":
            with self.server(granite, "--ram-mode", mode) as client:
                question = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
                assert client.ask("/v1/chat/completions", question)[0] == 200
                mapped = {each.path for process in self.pc.processes(FOLDER) for each in process.memory_maps()}
                assert any(path.endswith(granite.name) for path in mapped) == (mode == "mmap")
        return f"{counters['disk_reads']} reads"

    def find_download_and_delete_a_model(self):
        """On a local mock of the hub."""
        (folder := self.pc.work / "hub").mkdir()
        with gguf_hub(write_repositories(folder)) as hub:
            mirror = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
            assert "UD-Q4_0" in self.greenroom("search", NEXT, **mirror).stdout
            self.greenroom("pull", f"{NEXT}:Q8_0", **mirror)
        (folder,) = self.data.glob("models/*Q8_0/")
        assert {file.read_bytes() for file in folder.glob("*.gguf")} & set(hub.repositories[NEXT].files.values())
        self.greenroom("generate", f"{NEXT}:Q8_0", "--prompt", "Hello", "--max-tokens", "2")
        self.greenroom("rm", f"{NEXT}:Q8_0")
        assert not folder.exists()

    def survive_bad_downloads_of_torch(self):
        """PyPI's wheel for Windows stands in for the index's CPU build."""
        where = "--platform", "win_amd64", "--python-version", "3.12", "--dest", self.pc.work
        pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"
        subprocess.run([*pip, *where, f"torch==={TORCH_VERSION}"], check=True)
        (wheel,) = self.pc.work.glob("torch-*.whl")
        demo = "generate", "demo", "--prompt", "Hello", "--max-tokens", "4", "--temperature", "0"
        answer = self.greenroom(*demo).stdout
        assert "greenroom runtime --cpu" in self.greenroom(*demo, "--backend", "reference", check=False).stderr

        with local_index(WHEEL.format("cpu"), wheel.read_bytes()) as index:
            mirror = {"GREENROOM_TORCH_INDEX": index.url, "no_proxy": "*"}
            index.faults[index.file] = [(None, None), ("stall", 1000)]
            self.pc.start(f"{FOLDER}\\bin\\greenroom.exe", "runtime", "--cpu", **mirror)
            eventually(lambda: any(part.stat().st_size == 1000 for part in self.runtime.glob("*.part")))
            self.pc.run("taskkill", "/F", "/IM", "greenroom.exe")
            eventually(lambda: not self.pc.processes(FOLDER), seconds=20)  # sooner than the stalled read gives up
            index.faults[index.file] = [(None, None), ("flip", 90_000_000)]
            assert self.greenroom(*demo).stdout == answer
            assert "did not arrive intact" in self.greenroom("runtime", "--cpu", check=False, **mirror).stderr
            assert self.greenroom(*demo).stdout == answer
            self.greenroom("runtime", "--cpu", **mirror)
        assert self.greenroom(*demo, "--backend", "reference").stdout == answer
        checks = self.doctor()
        assert checks["torch"]["status"] == checks["kernels"]["status"] == "ok"
        return checks["torch"]["message"], checks["kernels"]["message"]

    def fetch_the_runtime_in_the_wizard(self):
        """With stand-ins for the GPU and for its torch."""
        (fake_nvml := self.folder / "engine" / "DLLs" / "pynvml.py").write_text(nvml())
        speeds = self.pc.work / "another home" / "speeds.json"
        with local_index(WHEEL.format("cu130"), torch_wheel()) as index:
            home = {"GREENROOM_HOME": self.pc.windows(speeds.parent), "GREENROOM_TORCH_INDEX": index.url}
            self.pc.start(f"{FOLDER}\\bin\\greenroom.exe", no_proxy="*", **home)
            self.pc.focus("^Greenroom$")
            eventually(lambda: index.asked, self.press_enter)
            # Only a probe that has had a CUDA build can have measured PCIe.
            eventually(lambda: speeds.exists() and "RTX 4070" in speeds.read_text())
        self.pc.screenshot("runtime")
        fake_nvml.unlink()

    def uninstall_while_the_app_runs(self):
        replies = self.replies()
        self.pc.run(f"{FOLDER}\\Uninstall.exe", "/S")  # which returns before it is done
        eventually(lambda: not self.pc.values(APPS_KEY))
        assert [path.name for path in sorted(self.folder.rglob("*"))] == ["engine", "my notes.txt"]
        assert not self.pc.processes(FOLDER) and not list(self.pc.profile.rglob("Greenroom.lnk"))
        assert self.pc.values("Environment")["Path"] == OWN_PATH and "Greenroom" not in self.pc.values(RUN_KEY)
        assert self.replies() == replies

    def click_through_the_pages(self):
        usual = self.pc.profile / "AppData" / "Local" / "Programs" / "Greenroom"
        self.pc.start(self.installer)
        self.pc.focus("Greenroom Setup")
        for page in "welcome", "licences", "parts", "folder":
            self.pc.screenshot(f"setup-{page}")
            self.pc.key("Return")
        eventually(lambda: (usual / "bin" / "greenroom.exe").exists())
        self.pc.screenshot("setup-copying")
        eventually(lambda: "Programs" in self.pc.values("Environment")["Path"])
        self.pc.screenshot("setup-finish")
        self.pc.key("Return")
        self.pc.focus("^Greenroom$")  # "Start now"

        self.pc.start(self.pc.windows(usual / "Uninstall.exe"))
        self.pc.focus("Greenroom Uninstall")
        self.pc.screenshot("uninstall-choice")
        self.pc.key("Return")
        self.pc.screenshot("uninstall-running")
        self.pc.key("Return")
        eventually(lambda: not usual.exists() and not self.pc.values(APPS_KEY))
        self.pc.screenshot("uninstall-done")
        self.pc.focus("Greenroom Uninstall")
        self.pc.key("Return")
        assert self.replies()

    def move_to_another_folder_then_remove_the_data_too(self):
        assert self.install(self.installer, "C:\\First") == 0
        (self.pc.unix("C:\\First\\engine\\runtime\\downloaded")).mkdir(parents=True)
        assert self.install(self.installer) == 0
        assert not self.pc.unix("C:\\First").exists() and (self.runtime / "downloaded").exists()
        assert self.pc.values("Environment")["Path"] == f"{OWN_PATH};{FOLDER}\\bin"
        self.pc.run(f"{FOLDER}\\Uninstall.exe", "/S", "/DELETEDATA")
        eventually(lambda: not self.data.exists())


STEPS = (
    Life.refuse_bad_folders,
    Life.install_silently,
    Life.go_through_the_wizard_and_chat_with_granite,
    Life.leave_chats_and_settings_to_upgrade,
    Life.upgrade_over_a_running_app_and_server,
    Life.find_the_chats_and_settings_whole,
    Life.attach_files_of_each_kind,
    Life.search_a_long_file_and_call_a_tool,
    Life.see_a_photo_in_the_app,
    Life.start_in_the_tray_and_load_for_a_request_with_an_image,
    Life.write_the_entry_for_starting_at_login,
    Life.end_the_engine_with_the_app,
    Life.place_threads_and_nap,
    Life.probe_what_is_left_to_commit,
    Life.write_a_report_to_share,
    Life.read_a_chat_from_files,
    Life.enforce_schemas,
    Life.serve_several_models_and_resume_from_disk,
    Life.give_the_same_bits_as_linux,
    Life.read_experts_from_the_disk,
    Life.find_download_and_delete_a_model,
    Life.survive_bad_downloads_of_torch,
    Life.fetch_the_runtime_in_the_wizard,
    Life.uninstall_while_the_app_runs,
    Life.click_through_the_pages,
    Life.move_to_another_folder_then_remove_the_data_too,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("installer", type=Path)
    parser.add_argument("--older", type=Path, help="the installer to upgrade from; by default the same one")
    options = parser.parse_args()
    assert options.installer.stat().st_size < 400e6
    with wine_pc(ROOT / "build" / "wine-run") as pc:
        life = Life(pc, options.installer, options.older)
        print(f"{options.installer.name}, {options.installer.stat().st_size / 1e6:.0f} MB, for {USER}")
        for step in STEPS:
            print(f"{step.__name__.replace('_', ' ')}: ", end="", flush=True)
            try:
                print("ok", step(life) or "", flush=True)
            except BaseException:
                pc.screenshot("failure")
                raise


if __name__ == "__main__":
    main()
