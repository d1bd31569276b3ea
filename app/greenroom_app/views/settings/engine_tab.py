"""Starting, stopping, tuning and measuring the engine, and every one of its settings."""

from PySide6.QtWidgets import QWidget

from greenroom.settings import SPECS
from greenroom_app import units
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.pending_settings import PendingSettings
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.state.settings.labels import without_flags
from greenroom_app.state.settings.purposes import GROUP_TITLES
from greenroom_app.views.common.widgets import (
    busy_bar,
    button,
    card,
    column,
    label,
    row,
    ruled,
    section,
    set_tone,
    show_progress,
)
from greenroom_app.views.settings.bench_row import BenchRow
from greenroom_app.views.settings.disk_cache_row import DiskCacheRow
from greenroom_app.views.settings.setting_row import SettingRow

FIRST_GROUPS = ("Machine", "Prompt", "Images", "Disk cache", "Speculative decoding", "Cache", "Foresight")
LAST_GROUP = "Diagnosis"
ABOUT_SCOPE = "Each model keeps its own settings, except those marked “All models”."
ABOUT_TUNING = (
    "Times the alternatives for a minute or two, and keeps those that gain more than 3%. "
    "The model cannot answer meanwhile."
)


class EngineTab(QWidget):
    def __init__(self, launcher: Launcher, pending_settings: PendingSettings) -> None:
        super().__init__()
        self._launcher, self._pending_settings = launcher, pending_settings
        self._shown_for = launcher.choice
        self.title, self.state = label(role="title", wrap=True), label(role="caption", wrap=True)
        self.start = button("Restart")
        self.start.clicked.connect(launcher.restart)
        self.free = button("Free the memory")
        self.free.clicked.connect(launcher.release)
        self.tune = button("Tune for this PC")
        self.tune.clicked.connect(lambda: launcher.restart() if launcher.engine.tuning else launcher.tune())
        self.tuning = label(role="caption", wrap=True)
        self.bar = busy_bar("Tuning")
        self.reset = button("Set everything to Auto")
        self.reset.setToolTip("Forget this model's settings and tuning, and the settings for all models")
        self.reset.clicked.connect(lambda: launcher.clear_overrides(launcher.choice))

        running = row(column(self.title, self.state, spacing=2), self.start, self.free)
        tuning = row(column(label("Tuning", "value"), self.tuning, self.bar, spacing=3), self.tune, spacing=24)
        for each in (running, tuning):
            each.setStretch(0, 1)
        self.rows = {spec.name: SettingRow(spec) for spec in SPECS}
        groups = dict.fromkeys([*FIRST_GROUPS, *(spec.group for spec in SPECS if spec.group != LAST_GROUP), LAST_GROUP])
        cards: dict[str, list[QWidget]] = {
            group: [self.rows[spec.name] for spec in SPECS if spec.group == group] for group in groups
        }
        self.disk_cache = DiskCacheRow(launcher.disk_cache)
        cards["Disk cache"].append(self.disk_cache)
        sections = [section(GROUP_TITLES.get(group, group), card(*ruled(*rows))) for group, rows in cards.items()]
        scope = label(ABOUT_SCOPE, "caption", wrap=True)
        self.bench = BenchRow(launcher)
        actions = card(*ruled(running, tuning, self.bench))
        self.setLayout(column(actions, scope, *sections, row(self.reset, None), spacing=18))

        for setting in self.rows.values():
            setting.edited.connect(launcher.set_override)
        pending_settings.changed.connect(self._show_settings)
        launcher.changed.connect(self._show_engine)
        launcher.engine.changed.connect(self._show_engine)
        self._show_settings()
        self._show_engine()

    def _show_settings(self) -> None:
        other_model, self._shown_for = self._shown_for != self._launcher.choice, self._launcher.choice
        for name, setting in self.rows.items():
            setting.show_status(self._pending_settings.status(name), other_model)
        self.reset.setEnabled(bool(self._launcher.overrides))

    def _show_engine(self) -> None:
        launcher, engine = self._launcher, self._launcher.engine
        self.title.setText(launcher.choice.title)
        self.state.setText(_state(launcher))
        set_tone(self.state, "danger" if engine.failure else "")
        self.start.setText("Restart" if launcher.running else "Start")
        self.free.setEnabled(launcher.running)
        self.tune.setText("Stop tuning" if engine.tuning else "Tune for this PC")
        self.tune.setEnabled(
            engine.tuning or (launcher.on_disk and engine.phase in (Phase.READY, Phase.OFF, Phase.ASLEEP))
        )
        self.tuning.setText(f"{engine.stage.name}…" if engine.tuning else launcher.tuning_summary or ABOUT_TUNING)
        self.bar.setVisible(engine.tuning)
        show_progress(self.bar, engine.stage.done, engine.stage.total)


def _state(launcher: Launcher) -> str:
    engine, plan = launcher.engine, launcher.plan
    if engine.failure:
        return without_flags(engine.failure.message)[-600:]
    if engine.phase is Phase.ASLEEP:
        return "Not loaded. It loads when you type, or another program asks."
    if engine.phase is Phase.OFF:
        return "Stopping…" if engine.stopping else "Stopped. Its memory is free for other programs."
    if engine.timing:
        return "Being tuned." if engine.tuning else "Being measured."
    if engine.phase is not Phase.READY or plan is None:
        return f"{engine.stage.name or 'Starting'}…"
    if launcher.uses_gpu:
        return f"Running on the GPU, planned for {units.size(plan['vram_bytes'])} of VRAM."
    return f"Running on the CPU, planned for {units.size(plan['ram_bytes'])} of RAM."
