"""Step 3: where the model goes, and its way there."""

from functools import partial

from greenroom.hub import STARTER
from greenroom_app import units
from greenroom_app.state.engine.model_choice import DEMO_CHOICE, STARTER_CHOICE
from greenroom_app.state.models.download import Download, DownloadState
from greenroom_app.state.setup.flow import SetupFlow
from greenroom_app.views.common.widgets import column, discard, section
from greenroom_app.views.models.descriptions import TOO_BIG, too_big
from greenroom_app.views.models.download_card import DownloadCard
from greenroom_app.views.models.folder_card import FolderCard
from greenroom_app.views.models.model_list import ModelCard
from greenroom_app.views.wizard.step_view import Action, Actions, Callout, StepView

RESUMABLE = "You can pause, or close Greenroom: it goes on where it stopped. At the end its checksum is verified."
DEMO_OFFER = (
    "The demo needs no download. It is a synthetic model that recites one text and cannot answer questions, but it "
    "shows how everything works."
)


class DownloadStep(StepView):
    def __init__(self, setup: SetupFlow) -> None:
        self.folder_card = FolderCard(setup.library)
        self.offer = Callout()
        self._slot = column()
        self._where = section("Keep it in", self.folder_card)
        super().__init__(self._slot, self._where, self.offer)
        self.card: DownloadCard | ModelCard | None = None
        self._setup = setup
        self.folder_card.checked.connect(self.changed)

    def enter(self) -> None:
        super().enter()
        self._show_card(ModelCard(self._setup.listing) if self._setup.listing else None)
        self._check()

    def refresh(self) -> Actions:
        setup, download = self._setup, self._setup.download
        self._where.setVisible(download is None)
        if download is None:
            self.head("Download the model", f"This happens once. {RESUMABLE}")
            warning = too_big(setup.listing) if setup.listing and setup.listing.verdict == "too big" else ""
            self.offer.tell(TOO_BIG * bool(warning), warning)
            if self.folder_card.missing_bytes:
                again = Action("Check again", self._check)
                return Actions(Action("Choose another folder…", self.folder_card.ask), again, setup.show_models)
            return Actions(Action("Download anyway" if warning else "Download", setup.fetch), back=setup.show_models)
        if not (isinstance(self.card, DownloadCard) and self.card.download is download):
            self._show_card(DownloadCard(download, setup.library, discardable=False))
        if download.choice.from_hub:
            self.head("Getting the model", RESUMABLE)
        else:
            self.head("Preparing the model", "This happens once, and needs no internet connection.")
        return Actions(self._next_action(download), back=setup.show_models)

    def _next_action(self, download: Download) -> Action:
        setup, scan = self._setup, self._setup.library.last_scan
        starter = scan and scan.find(STARTER_CHOICE)
        at_hand = bool(starter and starter.ready)
        large = download.choice.from_hub and not download.choice.is_starter
        promise = (
            ""
            if download.state is DownloadState.FAILED
            else f" Greenroom tells you when {download.choice.title} is ready."
        )
        if large and (
            download.state in (DownloadState.RUNNING, DownloadState.FAILED)
            or (download.state is DownloadState.OFFLINE and at_hand)
        ):
            cost = "is already here" if at_hand else f"is a {units.file_size(STARTER.download_bytes)} download"
            text = f"{STARTER.title} is a small model: quick, but often wrong. It {cost}.{promise}"
            self.offer.tell("No need to wait", text, "good")
            return Action("Chat with the small model meanwhile", partial(setup.use_meanwhile, STARTER_CHOICE))
        if download.choice.from_hub and download.state in (DownloadState.OFFLINE, DownloadState.FAILED):
            self.offer.tell("Look around meanwhile", DEMO_OFFER + promise, "plain")
            return Action("Try the demo", partial(setup.use_meanwhile, DEMO_CHOICE))
        self.offer.tell("")
        if download.state is DownloadState.FAILED:
            return Action("Choose another model", setup.show_models)
        if download.state is DownloadState.RUNNING:
            return Action("Continue", None)
        return Action("Resume", download.resume)

    def _check(self) -> None:
        entry = self._setup.choice.entry
        self.folder_card.check(entry.disk_bytes if entry else 0)

    def _show_card(self, card: DownloadCard | ModelCard | None) -> None:
        if self.card:
            discard(self.card)
        self.card = card
        if card:
            self._slot.addWidget(card)
