"""From a first launch to a real reply, with the real engine in its own process."""

from PySide6.QtWidgets import QTextBrowser

from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.setup.flow import Step
from tests.support.window_driver import shown


def test_from_the_wizard_to_granites_reply_and_moving_figures(open_window, granite):
    user = open_window(None, "--device", "cpu", "--expert-cache", "200")  # on the CPU, a cache has to be asked for
    window, wizard = user.window, user.window.wizard
    window.begin()
    assert wizard.isVisible() and not window.chat.isVisible()

    def go_on_from(step):
        user.wait(lambda: wizard.setup.step is step and wizard.primary.isVisible() and wizard.primary.isEnabled())
        user.press(wizard.primary.text(), wizard)

    user.wait(lambda: user.launcher.hardware)
    go_on_from(Step.PC)
    wizard.setup.add(ModelChoice(str(granite)))  # what the file dialog does
    user.wait(lambda: wizard.setup.listing)
    go_on_from(Step.MODEL)
    assert user.engine.process_id is None
    go_on_from(Step.PLAN)
    user.wait_until_ready()
    user.wait(window.chat.isVisible)

    figures, rates, swaps = window.side_panel.figures, set(), set()
    assert figures.swaps.value.text() == "0"

    def note():
        if user.status == "Working":
            rates.add(figures.rate.value.text())
            swaps.add(figures.swaps.value.text())

    def replies():
        return " ".join(each.toPlainText() for each in window.chat.transcript.findChildren(QTextBrowser))

    user.launcher.history.changed.connect(note)
    editor = window.chat.composer.editor
    user.qtbot.keyClicks(editor, "Name the capital of France, and then tell its history at length.\r")
    user.wait(lambda: ("Paris" in replies() and min(len(rates), len(swaps)) >= 4) or not window.chat.session.replying)
    assert "Paris" in replies()
    assert len(rates) >= 4 and len(swaps) >= 4
    assert len(set(window.side_panel.plot.series[0])) >= 3
    assert "200 of 768 experts" in shown(window.side_panel)

    user.state.close()
    again = open_window(None)
    assert again.window.wizard is None
    assert again.launcher.choice == ModelChoice(str(granite))
