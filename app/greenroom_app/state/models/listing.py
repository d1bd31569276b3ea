"""What the list of models says about each of them."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from greenroom_app.state.engine.model_choice import ModelChoice


class Group(Enum):
    BEST = "Best for this PC"
    LOCAL = "Already on this PC"
    CATALOGUE = "More to download"
    DEMO = "Without a download"
    TOO_BIG = "Too big to run well here"
    UNUSABLE = "Cannot be run"


@dataclass(frozen=True)
class Listing:
    choice: ModelChoice
    group: Group
    origin: str  # its licence, or where it was found
    reason: str
    verdict: str = ""  # "fits", "tight", "too big", or nothing if that is not known
    tok_s: float = 0
    size_bytes: int = 0  # on disk if it is `ready`, otherwise of the download
    supported: bool = True  # by this version, on any PC
    path: Path | None = None  # of its file
    mtp_bytes: int = 0  # of its published MTP file, if that is not on this PC
    added: ModelChoice | None = None  # the file or folder by which the user added it, and can take it off the list

    @property
    def ready(self) -> bool:
        """It needs neither a download nor a conversion."""
        return self.path is not None

    @property
    def usable(self) -> bool:
        return self.group is not Group.UNUSABLE


@dataclass(frozen=True)
class ModelScan:
    listings: tuple[Listing, ...]
    rule: str  # by which the best was chosen

    @property
    def best(self) -> Listing:
        return next(each for each in self.listings if each.group is Group.BEST)

    def find(self, choice: ModelChoice) -> Listing | None:
        """For an added folder of GGUF files, the first of them."""
        return next((each for each in self.listings if choice in (each.choice, each.added)), None)
