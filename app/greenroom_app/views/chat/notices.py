"""What to tell the user about the engine and the chat, and what to offer next."""

from dataclasses import dataclass
from enum import Enum

from greenroom.hub import STARTER
from greenroom_app import units
from greenroom_app.state.chat.chat_store import ADVICE
from greenroom_app.state.chat.conversation import Conversation, Draft, Ending
from greenroom_app.state.chat.session import ChatSession
from greenroom_app.state.engine.exit_reasons import Failure
from greenroom_app.state.engine.launcher import Launcher
from greenroom_app.state.engine.model_choice import ModelChoice
from greenroom_app.state.engine.supervisor import Phase, Stage
from greenroom_app.state.settings.labels import without_flags


class Offer(Enum):
    START = "Start the engine"
    RESTART = "Restart the engine"
    RETRY = "Try again"
    AUTOMATIC = "Use automatic settings"
    MODELS = "Choose another model"
    DEMO = "Try the demo"
    COPY_LOG = "Copy the log"
    SHORTEN = "Leave out older messages"
    NEW_CHAT = "New chat"
    EDIT = "Edit the message"
    MORE_CONTEXT = "Set a larger context"
    REMOVE_IMAGES = "Remove the images"
    DISMISS = "Dismiss"


@dataclass(frozen=True)
class Notice:
    title: str
    text: str = ""
    tone: str = ""
    stage: Stage | None = None
    offers: tuple[Offer, ...] = ()  # the best first


def current_notice(launcher: Launcher, session: ChatSession) -> Notice | None:
    engine = launcher.engine
    if engine.failure:
        return _failure(engine.failure, launcher)
    if engine.phase is Phase.OFF:
        return Notice("The engine is off", "Its memory is free for other programs.", offers=(Offer.START,))
    if engine.phase is Phase.ASLEEP:
        return None
    if engine.phase is not Phase.READY:
        return _loading(launcher)
    chat = session.conversation
    return _problem(chat, session.replies.errors.get(chat.leaf or "", ""), session.replies.context_limit)


def image_notice(title: str, session: ChatSession, written: Draft) -> Notice | None:
    """For the model of this `title`, if it has no vision tower. `written` is in the message box."""
    if session.cannot_see(written):
        text = "Choose a model that can, or remove the images. Your message stays in the box."
        return Notice(f"{title} cannot see images", text, "warning", offers=(Offer.MODELS, Offer.REMOVE_IMAGES))
    if any(session.cannot_see(each.message) for each in session.conversation.sent()):
        return Notice(f"{title} cannot see images", "It gets only the names of those in this chat.")
    return None


def storage_notice(failure: str, remarks: list[str]) -> Notice | None:
    if failure:
        return Notice("Chats cannot be saved", f"{failure} {ADVICE} Greenroom keeps trying.", "danger")
    title = "About your saved chats"
    return Notice(title, "\n".join(remarks), "warning", offers=(Offer.DISMISS,)) if remarks else None


def welcome(choice: ModelChoice, synthetic: bool, phase: Phase) -> Notice:
    if synthetic:
        text = "Its weights are generated, not trained: it cannot answer questions, but the live figures are real."
        return Notice("This is a synthetic model", text)
    remark = " It is a small starter model, so check what it tells you." if choice.is_starter else ""
    state = "loads when you start to type" if phase is Phase.ASLEEP else "is running on this PC"
    return Notice("Ready when you are", f"{choice.title} {state}.{remark}")


def _loading(launcher: Launcher) -> Notice:
    stage = launcher.engine.stage
    if launcher.engine.timing:
        title = f"{'Tuning' if launcher.engine.tuning else 'Measuring'} {launcher.choice.title}"
        return Notice(title, "The model answers again when this ends, or when you stop it in Settings.", stage=stage)
    if launcher.engine.phase is Phase.IDLE:
        stage = Stage("Looking at this PC" if launcher.probing else "Starting the engine")
    text = "This happens only the first time." if stage.name in ("Downloading", "Converting") else ""
    if launcher.choice.is_starter and stage.name == "Downloading":
        text += f" The download is {units.file_size(STARTER.download_bytes)}."
    return Notice(f"Getting {launcher.choice.title} ready", text, stage=stage)


def _failure(failure: Failure, launcher: Launcher) -> Notice:
    given = [word.partition("=")[0] for word in launcher.flags if word.startswith("--")]
    by_setting = failure.refused and any(flag in failure.message for flag in given)
    by_model = failure.refused and not by_setting
    offers = {
        Offer.AUTOMATIC: by_setting,
        Offer.RETRY if failure.refused else Offer.RESTART: True,
        Offer.MODELS: by_model,
        Offer.DEMO: by_model and not launcher.choice.is_demo,
        Offer.COPY_LOG: bool(failure.log),
    }
    title = "The engine could not start" if failure.refused else "The engine has stopped"
    return Notice(title, without_flags(failure.message), "danger", offers=tuple(filter(offers.get, offers)))


def _problem(chat: Conversation, error: str, limit: int) -> Notice | None:
    last = chat.last
    if last and last.ending is Ending.INTERRUPTED and error:
        title = "The reply was interrupted" if last.answered else "There was no reply"
        return Notice(title, error, "danger", offers=(Offer.RESTART,))
    # A reply that was cut off is no problem once older messages are left out, or the context is larger.
    if not (last and last.ending is Ending.CONTEXT_FULL and (error or last.context_tokens > 0.9 * limit)):
        return None
    if chat.can_shorten:
        text = "The model has no room to read more. Go on without the older messages, or start afresh."
        return Notice(
            "The context is full", text, "warning", offers=(Offer.SHORTEN, Offer.NEW_CHAT, Offer.MORE_CONTEXT)
        )
    return Notice("This message is too long", error, "warning", offers=(Offer.EDIT, Offer.MORE_CONTEXT))
