"""The bar along the top of the window: the model, the engine's state, and the switch that starts or stops it."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame

from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.views.common.widgets import button, label, row, set_tone

STATUS = {
    Phase.OFF: ("Off", ""),
    Phase.IDLE: ("Starting", ""),
    Phase.LOADING: ("Loading", ""),
    Phase.READY: ("Ready", "good"),
    Phase.FAILED: ("Stopped", "danger"),
}
WIDEST_TITLE = 260


class Header(QFrame):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher = launcher
        self.setProperty("role", "header")
        self.model = button("")
        self.model.setToolTip("Choose another model (Ctrl+2)")
        self.model.clicked.connect(lambda: launcher.page_requested.emit("models"))
        self.status = label(role="pill")
        self.synthetic = label("Synthetic model: not real answers", "pill")
        set_tone(self.synthetic, "warning")
        self.power = button("")
        self.power.clicked.connect(lambda: launcher.release() if launcher.running else launcher.restart())
        self.live_figures = button("Live figures", "toggle")
        self.live_figures.setCheckable(True)
        self.live_figures.setToolTip("Show or hide the live figures beside the chat (Ctrl+M)")
        pills = row(self.status, self.synthetic, margins=(0, 5, 0, 5))
        self.setLayout(
            row(self.model, pills, None, self.live_figures, self.power, spacing=10, margins=(16, 10, 16, 10))
        )
        for signal in (launcher.changed, launcher.engine.changed, launcher.history.changed):
            signal.connect(self._show)
        self._show()

    def _show(self) -> None:
        launcher = self._launcher
        title = self.fontMetrics().elidedText(launcher.choice.title, Qt.TextElideMode.ElideMiddle, WIDEST_TITLE)
        self.model.setText(title.replace("&", "&&"))
        self.model.setAccessibleName(f"Model: {launcher.choice.title}")
        text, tone = STATUS[launcher.engine.phase]
        if launcher.engine.phase is Phase.OFF and launcher.engine.stopping:
            text = "Stopping"
        elif launcher.engine.tuning:
            text = "Tuning"
        elif launcher.history.live and launcher.history.stats and launcher.history.stats["busy"]:
            text = "Working"
        self.status.setText(text)
        self.status.setAccessibleName(f"Engine: {text}")
        set_tone(self.status, tone)
        self.synthetic.setVisible(launcher.choice.is_demo or launcher.history.synthetic)
        stop = "Free the GPU" if launcher.uses_gpu else "Free the memory"
        self.power.setText(stop if launcher.running else "Start the engine")
        self.power.setToolTip("Stop the engine, so that other programs can have its memory" * launcher.running)
