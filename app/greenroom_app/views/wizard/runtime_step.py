"""The step between the PC and the model, where the GPU's software has yet to be downloaded."""

from greenroom_app.state.models.download import DownloadState
from greenroom_app.state.setup.flow import SetupFlow
from greenroom_app.views.common.widgets import busy_bar, card, label, set_role, show_progress
from greenroom_app.views.models import descriptions
from greenroom_app.views.wizard.hardware_summary import conclusion
from greenroom_app.views.wizard.step_view import Action, Actions, Callout, StepView

LEAD = (
    "To use your graphics card, Greenroom needs PyTorch and NVIDIA's CUDA libraries. This happens once. You can pause, "
    "or close Greenroom: it goes on where it stopped."
)
OFFER = "About 2 GB from pytorch.org. It needs about 5 GB of disk while it is set up."
HEADLINES = {
    DownloadState.OFFLINE: "The download site cannot be reached",
    DownloadState.NO_ROOM: "There is no room for it",
    DownloadState.FAILED: "The graphics card could not be set up",
}
MEANWHILE = "Greenroom still works on the processor, and you can run this set-up again later."


class RuntimeStep(StepView):
    def __init__(self, setup: SetupFlow) -> None:
        self.bar = busy_bar("Download of the graphics card's software")
        self.status = label(role="small", wrap=True)
        self.callout = Callout()
        self._card = card(label("Software for the graphics card", "title"), self.bar, self.status)
        super().__init__(self._card, self.callout)
        self._setup = setup
        self.head("Get the graphics card ready", LEAD)

    def refresh(self) -> Actions:
        setup, runtime = self._setup, self._setup.runtime
        if runtime.state is DownloadState.DONE:
            self._show("Measuring this PC again…", 0, 0, moving=True)
            self._card.setVisible(runtime.measuring)
            self.callout.tell(*(("",) if runtime.measuring else conclusion(setup.launcher.hardware)))
            return Actions(Action("Continue", None if runtime.measuring else setup.show_models), back=setup.show_pc)

        begun, running = bool(runtime.stage.name), runtime.state is DownloadState.RUNNING
        self._show(descriptions.status(runtime) if begun else OFFER, *descriptions.progress(runtime), moving=running)
        self.bar.setVisible(begun)
        self.callout.tell(HEADLINES.get(runtime.state, ""), f"{runtime.message}\n\n{MEANWHILE}")
        if running:
            return Actions(Action("Continue", None), Action("Pause", runtime.pause))
        start = "Try again" if runtime.state in HEADLINES else "Resume" if begun else "Download"
        return Actions(
            Action(start, runtime.resume), Action("Use the processor for now", setup.decline_runtime), setup.show_pc
        )

    def _show(self, status: str, done: int, total: int, moving: bool) -> None:
        self.status.setText(status)
        self.bar.setAccessibleDescription(status)
        show_progress(self.bar, done, total)
        set_role(self.bar, "" if moving else "stopped")
