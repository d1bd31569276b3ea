"""Starting, stopping and tuning the engine, and every one of its settings."""

from PySide6.QtWidgets import QWidget

from greenroom.settings import SPECS
from greenroom_app import units
from greenroom_app.engine.launcher import Launcher
from greenroom_app.engine.supervisor import Phase
from greenroom_app.settings.outlook import Outlook
from greenroom_app.settings.row import SettingRow
from greenroom_app.settings.wording import without_flags
from greenroom_app.widgets import busy_bar, button, card, column, label, row, ruled, section, set_tone, show_progress

FIRST_GROUPS = ("Machine", "Prompt", "Drafts", "Cache", "Foresight")
LAST_GROUP = "Diagnosis"
ABOUT_TUNING = (
    "Times the alternatives for a minute or two, and keeps those that gain more than 3%. "
    "The model cannot answer meanwhile."
)


class EngineTab(QWidget):
    def __init__(self, session: Launcher, outlook: Outlook) -> None:
        super().__init__()
        self._session, self._outlook = session, outlook
        self.title, self.state = label(role="title", wrap=True), label(role="caption", wrap=True)
        self.start = button("Restart")
        self.start.clicked.connect(session.restart)
        self.free = button("Free the GPU")
        self.free.clicked.connect(session.release)
        self.tune = button("Tune for this PC")
        self.tune.clicked.connect(lambda: session.restart() if session.engine.tuning else session.tune())
        self.tuning = label(role="caption", wrap=True)
        self.bar = busy_bar("Tuning")
        self.reset = button("Set everything to Auto")
        self.reset.setToolTip("Forget your own settings, and what tuning found for this model")
        self.reset.clicked.connect(session.clear_wishes)

        running = row(column(self.title, self.state, spacing=2), self.start, self.free)
        tuning = row(column(label("Tuning", "value"), self.tuning, self.bar, spacing=3), self.tune, spacing=24)
        for each in (running, tuning):
            each.setStretch(0, 1)
        self.rows = {spec.name: SettingRow(spec) for spec in SPECS}
        groups = dict.fromkeys([*FIRST_GROUPS, *(spec.group for spec in SPECS if spec.group != LAST_GROUP), LAST_GROUP])
        sections = [
            section(group, card(*ruled(*(self.rows[spec.name] for spec in SPECS if spec.group == group))))
            for group in groups
        ]
        self.setLayout(column(card(*ruled(running, tuning)), *sections, row(self.reset, None), spacing=18))

        for setting in self.rows.values():
            setting.edited.connect(session.wish)
        outlook.changed.connect(self._show_settings)
        session.changed.connect(self._show_engine)
        session.engine.changed.connect(self._show_engine)
        self._show_settings()
        self._show_engine()

    def _show_settings(self) -> None:
        for name, setting in self.rows.items():
            setting.show_standing(self._outlook.standing(name))
        self.reset.setEnabled(bool(self._session.overrides))

    def _show_engine(self) -> None:
        session, engine = self._session, self._session.engine
        self.title.setText(session.choice.title)
        self.state.setText(_state(session))
        set_tone(self.state, "danger" if engine.failure else "")
        self.start.setText("Restart" if session.running else "Start")
        self.free.setText("Free the GPU" if session.uses_gpu else "Free the memory")
        self.free.setEnabled(session.running)
        self.tune.setText("Stop tuning" if engine.tuning else "Tune for this PC")
        self.tune.setEnabled(engine.tuning or (session.on_disk and engine.phase in (Phase.READY, Phase.OFF)))
        self.tuning.setText(f"{engine.stage.name}…" if engine.tuning else session.tuning_summary or ABOUT_TUNING)
        self.bar.setVisible(engine.tuning)
        show_progress(self.bar, engine.stage.done, engine.stage.total)


def _state(session: Launcher) -> str:
    engine, plan = session.engine, session.plan
    if engine.failure:
        return without_flags(engine.failure.message)[-600:]
    if engine.phase is Phase.OFF:
        return "Stopping…" if engine.stopping else "Stopped. Its memory is free for other programs."
    if engine.phase is not Phase.READY or plan is None:
        return "Being tuned." if engine.tuning else f"{engine.stage.name or 'Starting'}…"
    if session.uses_gpu:
        return f"Running on the GPU, planned for {units.size(plan['vram_bytes'])} of VRAM."
    return f"Running on the CPU, planned for {units.size(plan['ram_bytes'])} of RAM."
