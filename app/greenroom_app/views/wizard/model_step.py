"""Step 2: the choice of a model."""

from functools import partial

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QButtonGroup, QRadioButton

from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.setup.flow import SetupFlow
from greenroom_app.views.common.dialogs import ask_for_model
from greenroom_app.views.common.widgets import action_button, row, set_tone
from greenroom_app.views.models.model_list import ModelCard, ModelList
from greenroom_app.views.wizard.step_view import Action, Actions, StepView

LEAD = "Larger models know more, and write more slowly. A token is about three quarters of a word."


class ModelStep(StepView):
    def __init__(self, setup: SetupFlow) -> None:
        self.list = ModelList(self._add_controls)
        self.add_folder = action_button("Use a folder of models…")
        super().__init__(self.list, row(self.add_folder, None))
        self.radios: dict[ModelChoice, QRadioButton] = {}
        self._setup = setup
        self._group = QButtonGroup(self)
        self._marked: ModelCard | None = None
        self.add_folder.clicked.connect(lambda: ask_for_model(self, True, setup.add))
        self.head("Choose a model", LEAD)

    def enter(self) -> None:
        super().enter()
        self._marked = None

    def refresh(self) -> Actions:
        setup, listing = self._setup, self._setup.listing
        self.list.show_scan(setup.library.last_scan)
        if (chosen := self.list.cards.get(setup.choice)) and chosen is not self._marked:
            self._mark(chosen)
        return Actions(
            Action("Continue", setup.accept_model if listing and listing.usable else None),
            Action("Use my own file…", lambda: ask_for_model(self, False, setup.add)),
            setup.show_pc,
        )

    def _add_controls(self, card: ModelCard) -> None:
        if card.listing.usable or card.listing.added == card.listing.choice:
            radio = self.radios[card.listing.choice] = QRadioButton()
            radio.setAccessibleName(card.accessibleName())
            radio.setAccessibleDescription(card.accessibleDescription())
            radio.clicked.connect(partial(self._pick, card.listing.choice))
            card.clicked.connect(radio.click)
            card.parts.insertWidget(0, radio)
            self._group.addButton(radio)

    def _pick(self, choice: ModelChoice) -> None:
        self._setup.pick(choice)

    def _mark(self, chosen: ModelCard) -> None:
        self._marked = chosen
        for card in self.list.cards.values():
            set_tone(card, "chosen" if card is chosen else "")
        if radio := chosen.findChild(QRadioButton):
            radio.setChecked(True)
            radio.setFocus()
        QTimer.singleShot(0, chosen, lambda: self.area.ensureWidgetVisible(chosen, 0, 40))  # once it is laid out
