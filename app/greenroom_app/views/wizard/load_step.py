"""Step 5: the engine loads the model, after the tuning if that was asked for."""

from greenroom_app.state.engine.supervisor import Phase
from greenroom_app.state.settings.labels import without_flags
from greenroom_app.state.setup.flow import SetupFlow
from greenroom_app.views.common.widgets import busy_bar, card, label, show_progress
from greenroom_app.views.wizard.step_view import Action, Actions, Callout, StepView

LONGEST_MESSAGE = 900


class LoadStep(StepView):
    def __init__(self, setup: SetupFlow) -> None:
        self.callout = Callout()
        self.bar = busy_bar("Loading")
        self.stage = label(role="small", wrap=True)
        self._progress = card(self.stage, self.bar)
        super().__init__(self._progress, self.callout)
        self._setup = setup

    def refresh(self) -> Actions:
        setup, launcher, engine = self._setup, self._setup.launcher, self._setup.launcher.engine
        title, stage = launcher.choice.title, engine.stage
        self._progress.setVisible(engine.phase not in (Phase.READY, Phase.FAILED))
        show_progress(self.bar, stage.done, stage.total)
        self.stage.setText(stage.text if stage.name else "Starting the engine…")
        self.bar.setAccessibleDescription(self.stage.text())
        if engine.failure:
            self.head(f"{title} did not start", "Nothing has been lost.")
            self.callout.tell("What went wrong", without_flags(engine.failure.message[-LONGEST_MESSAGE:]))
            another = Action("Choose another model", setup.stop_loading)
            return Actions(Action("Try again", launcher.restart), another, setup.stop_loading)
        self.callout.tell("Tuning is over" if launcher.tuning_summary else "", launcher.tuning_summary, "plain")
        if engine.tuning:
            self.head("Tuning for this PC", "This takes a minute or two. Heavy use of the PC would skew the timings.")
        elif engine.phase is Phase.READY:
            self.head(f"{title} is ready", "It runs on this PC.")
        else:
            self.head(f"Loading {title}", "A large model can take a few minutes, most of all the first time.")
        return Actions(
            Action("Start chatting", setup.finish if engine.phase is Phase.READY else None),
            Action("Skip the tuning", setup.skip_tuning) if engine.tuning else None,
            setup.stop_loading,
        )
