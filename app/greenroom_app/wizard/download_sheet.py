"""Step 3: where the model goes, and its way there."""

from functools import partial

from greenroom.hub import STARTER
from greenroom_app.models.choice import DEMO_CHOICE, STARTER_CHOICE
from greenroom_app.models.download import Download, State
from greenroom_app.models.download_view import DownloadCard
from greenroom_app.models.list_view import ModelCard
from greenroom_app.models.place import Place
from greenroom_app.models.words import TOO_BIG, file_size, too_big
from greenroom_app.widgets import column, discard, section
from greenroom_app.wizard.setup import Setup
from greenroom_app.wizard.sheet import Action, Actions, Sheet, Verdict

RESUMABLE = "You can pause, or close Greenroom: it goes on where it stopped. At the end its checksum is verified."
DEMO_OFFER = (
    "The demo needs no download. It is a synthetic model that recites one text and cannot answer questions, but it "
    "shows how everything works."
)


class DownloadSheet(Sheet):
    def __init__(self, setup: Setup) -> None:
        self.place = Place(setup.library)
        self.offer = Verdict()
        self._slot = column()
        self._where = section("Keep it in", self.place)
        super().__init__(self._slot, self._where, self.offer)
        self.card: DownloadCard | ModelCard | None = None
        self._setup = setup
        self.place.checked.connect(self.changed)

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
            if self.place.missing_bytes:
                again = Action("Check again", self._check)
                return Actions(Action("Choose another folder…", self.place.ask), again, setup.show_models)
            return Actions(Action("Download anyway" if warning else "Download", setup.fetch), back=setup.show_models)
        if not (isinstance(self.card, DownloadCard) and self.card.download is download):
            self._show_card(DownloadCard(download, setup.library, discardable=False))
        if download.choice.from_hub:
            self.head("Getting the model", RESUMABLE)
        else:
            self.head("Preparing the model", "This happens once, and needs no internet connection.")
        return Actions(self._way_on(download), back=setup.show_models)

    def _way_on(self, download: Download) -> Action:
        setup, survey = self._setup, self._setup.library.survey
        starter = survey and survey.find(STARTER_CHOICE)
        at_hand = bool(starter and starter.ready)
        large = download.choice.from_hub and not download.choice.is_starter
        promise = (
            "" if download.state is State.FAILED else f" Greenroom tells you when {download.choice.title} is ready."
        )
        if large and (download.state in (State.RUNNING, State.FAILED) or (download.state is State.OFFLINE and at_hand)):
            cost = "is already here" if at_hand else f"is a {file_size(STARTER.download_bytes)} download"
            text = f"{STARTER.title} is a small model: quick, but often wrong. It {cost}.{promise}"
            self.offer.tell("No need to wait", text, "good")
            return Action("Chat with the small model meanwhile", partial(setup.use_meanwhile, STARTER_CHOICE))
        if download.choice.from_hub and download.state in (State.OFFLINE, State.FAILED):
            self.offer.tell("Look around meanwhile", DEMO_OFFER + promise, "plain")
            return Action("Try the demo", partial(setup.use_meanwhile, DEMO_CHOICE))
        self.offer.tell("")
        if download.state is State.FAILED:
            return Action("Choose another model", setup.show_models)
        if download.state is State.RUNNING:
            return Action("Continue", None)
        return Action("Resume", download.resume)

    def _check(self) -> None:
        entry = self._setup.choice.entry
        self.place.check(entry.disk_bytes if entry else 0)

    def _show_card(self, card: DownloadCard | ModelCard | None) -> None:
        if self.card:
            discard(self.card)
        self.card = card
        if card:
            self._slot.addWidget(card)
