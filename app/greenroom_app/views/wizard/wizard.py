"""The set-up that fills the window: the list of steps, the present step's page, and its buttons."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QFrame, QPushButton, QStackedWidget, QWidget

from greenroom_app.state.setup.flow import SetupFlow, Step
from greenroom_app.views.common.widgets import action_button, column, frame, label, logo, row, set_tone
from greenroom_app.views.wizard.download_step import DownloadStep
from greenroom_app.views.wizard.load_step import LoadStep
from greenroom_app.views.wizard.model_step import ModelStep
from greenroom_app.views.wizard.pc_step import PcStep
from greenroom_app.views.wizard.plan_step import PlanStep
from greenroom_app.views.wizard.runtime_step import RuntimeStep
from greenroom_app.views.wizard.step_view import Action, StepView


class StepList(QFrame):
    def __init__(self, foot: QWidget) -> None:
        super().__init__()
        self.setProperty("role", "steps")
        self.setFixedWidth(196)
        self._lines = {step: (label(role="number"), label(step.value, "step")) for step in Step}
        for number, _ in self._lines.values():
            number.setFixedSize(24, 24)
            number.setAlignment(Qt.AlignmentFlag.AlignCenter)
        brand = row(logo(28), label("Greenroom", "brand"), None, spacing=10, margins=(0, 0, 0, 18))
        lines = [row(*line, None, spacing=12, margins=(2, 0, 0, 0)) for line in self._lines.values()]
        self.setLayout(column(brand, *lines, None, foot, spacing=16, margins=(22, 26, 22, 14)))

    def show_step(self, step: Step, steps: list[Step]) -> None:
        current = steps.index(step)
        self.setAccessibleName(f"Step {current + 1} of {len(steps)}: {step.value}")
        for each, line in self._lines.items():
            for part in line:
                part.setVisible(each in steps)
        for index, line in enumerate(self._lines[each] for each in steps):
            line[0].setText("✓" if index < current else str(index + 1))
            for part in line:
                set_tone(part, "passed" if index < current else "current" if index == current else "")


class Wizard(QWidget):
    def __init__(self, setup: SetupFlow) -> None:
        super().__init__()
        self.setup = setup
        self.views: dict[Step, StepView] = {
            Step.PC: PcStep(setup),
            Step.RUNTIME: RuntimeStep(setup),
            Step.MODEL: ModelStep(setup),
            Step.DOWNLOAD: DownloadStep(setup),
            Step.PLAN: PlanStep(setup),
            Step.LOAD: LoadStep(setup),
        }
        self._stack = QStackedWidget()
        for view in self.views.values():
            self._stack.addWidget(view)
            view.changed.connect(self._show)
        self.primary, self.secondary, self.back = action_button("", "primary"), action_button(""), action_button("")
        self.primary.setMinimumWidth(130)
        self.leave = action_button("Leave the set-up")
        self.leave.clicked.connect(setup.finish)
        self._steps = StepList(self.leave)
        self._shown: Step | None = None
        self._calls: dict[QPushButton, Callable[[], object] | None] = {}
        for button in self.primary, self.secondary, self.back:
            button.clicked.connect(partial(self._act, button))
        buttons = row(self.back, None, self.secondary, self.primary, spacing=10, margins=(32, 14, 32, 14))
        self.setLayout(row(self._steps, column(self._stack, frame("actions", buttons), spacing=0), spacing=0))
        self.setAccessibleName("Set-up")
        self.leave.setVisible(bool(setup.launcher.store.get("wizard_done")) or setup.launcher.asked)
        setup.changed.connect(self._show)
        self._show()

    @property
    def view(self) -> StepView:
        return self.views[self.setup.step]

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Keys that the focused control has no use for. One that is held down does not run through the steps."""
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and not event.isAutoRepeat():
            self.primary.click()
        elif event.key() == Qt.Key.Key_Escape and not event.isAutoRepeat():
            (self.leave if self.back.isHidden() and self.leave.isVisible() else self.back).click()
        else:
            super().keyPressEvent(event)

    def _act(self, button: QPushButton) -> None:
        if call := self._calls[button]:
            call()

    def _show(self) -> None:
        view = self.view
        self._steps.show_step(self.setup.step, self.setup.steps)
        if self._shown is not self.setup.step:
            self._shown = self.setup.step
            self._stack.setCurrentWidget(view)
            self.setFocusProxy(view)
            view.setFocus()
            view.enter()
        actions = view.refresh()
        back = Action("Back", actions.back) if actions.back else None
        for button, action in (self.primary, actions.primary), (self.secondary, actions.secondary), (self.back, back):
            self._calls[button] = action.call if action else None
            if button.hasFocus() and not self._calls[button]:
                view.setFocus()  # or it would pass to another button, and Enter would press that
            button.setText(action.text if action else "")
            button.setEnabled(bool(self._calls[button]))
            button.setVisible(action is not None)
