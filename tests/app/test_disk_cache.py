"""The app's chats on disk: through a restart, a deletion, and the Settings page."""

from greenroom.cache_folders import cache_folders, cache_root, chat_folder, make_folder, shared_folder, used_bytes
from greenroom_app.state.chat.conversation import Draft
from tests.support.window_driver import shown


def test_a_chat_resumes_after_a_restart_and_deleting_it_needs_no_engine(open_window, tiny_qwen):
    user = open_window(tiny_qwen, "--device", "cpu", "--max-context", "512").start()
    session, root = user.state.chat, cache_root()

    def say(text):
        # Greedy: a reply that happened to be empty would join this message to the next.
        session.set_options(session.conversation.options.from_json({"sampling": {"max_tokens": 3, "temperature": 0}}))
        session.send(Draft(text))
        user.wait(lambda: session.conversation.last and not session.replying)
        assert session.conversation.last.reply and not session.replies.errors
        recent = user.get("/stats")["recent_requests"]  # the app asks for titles too
        return [each for each in recent if (each["completion_tokens"], each["finish"]) == (3, "length")][-1]

    say("Another chat")
    other = chat_folder(root, session.conversation.id)
    session.clear()
    first, chat = say("Remember this. " * 10), session.conversation.id
    api = user.engine.api
    api.post("/v1/completions", {"prompt": "Of another client", "max_tokens": 1}, "")
    user.wait(lambda: "/v1/completions" in {each["route"] for each in user.get("/stats")["recent_requests"]})
    user.start()
    assert set(cache_folders(root)) == {other, chat_folder(root, chat)}
    assert say("And?")["cached_tokens"] >= first["prompt_tokens"] > 100

    user.launcher.release()
    user.wait(lambda: not user.engine.stopping)
    session.delete(chat)
    user.wait(lambda: not session.chats.busy)
    assert cache_folders(root) == [other] and used_bytes(root) == used_bytes(other) > 0


def test_the_settings_turn_it_on_for_all_clients_show_its_size_and_clear_it(open_window, tiny_qwen):
    user = open_window(tiny_qwen)
    for folder in shared_folder(cache_root()), chat_folder(cache_root(), "a"):
        make_folder(folder)
        (folder / "0.state").write_bytes(bytes(3 << 20))
    user.go("Settings")
    tab = user.settings.engine
    choice = tab.rows["disk_cache"].editor
    choice.setCurrentText("those of all clients")
    choice.activated.emit(choice.currentIndex())
    assert user.launcher.flags == ["--disk-cache", "all"]
    user.wait(lambda: "6 MiB" in shown(tab.disk_cache))
    user.press("Clear the disk cache")
    user.wait(lambda: "Empty" in shown(tab.disk_cache))
    assert list(cache_root().iterdir()) == []
