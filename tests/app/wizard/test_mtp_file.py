"""The Models page adds the MTP file to a model that is already here, through a real `pull`."""

import pickle

from greenroom.hub import catalogue
from greenroom_app.state.engine.commands import Command
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.models import download
from tests.support.mtp_catalogue import MODEL, MTP_FILE, entry_with_mtp, files_with_mtp
from tests.support.wizard_driver import machine

WITH_ENTRY = """
import pickle, sys
from greenroom import cli
from greenroom.hub import catalogue
catalogue.ENTRIES = (pickle.loads(bytes.fromhex(sys.argv.pop())),)
cli.main()
"""


def test_a_missing_mtp_file_is_offered_and_its_failure_is_told(open_app, hub, tiny_qwen, tmp_path, monkeypatch):
    files = files_with_mtp(tiny_qwen, tmp_path)
    entry = entry_with_mtp(tiny_qwen, files)

    def command(arguments, parent):
        child = Command(arguments, parent)
        child.setArguments(["-c", WITH_ENTRY, *arguments, pickle.dumps(entry).hex()])
        return child

    monkeypatch.setattr(catalogue, "ENTRIES", (entry,))
    monkeypatch.setattr(download, "Command", command)
    (own := tmp_path / "mine" / MODEL).parent.mkdir()
    own.write_bytes(files[MODEL])
    user, offer = open_app(machine("no-gpu-16gb")), "Get the MTP layer of tiny"
    user.wizard.setup.finish()
    user.launcher.release()
    user.library.add(ModelChoice(str(own)))
    user.go("Models")
    user.wait(lambda: user.buttons(offer))
    user.press(offer)
    user.read("The model runs without it")

    hub.files[MTP_FILE] = files[MTP_FILE]
    user.press("Try again")
    user.read("tiny's MTP layer is ready")
    user.wait(lambda: not user.buttons(offer))
    assert (user.library.folder / "tiny-draft" / MTP_FILE).read_bytes() == files[MTP_FILE]
