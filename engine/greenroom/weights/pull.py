"""Gets a model onto this PC together with its draft file."""

from dataclasses import dataclass
from pathlib import Path

from greenroom.errors import UserError
from greenroom.models import with_draft
from greenroom.models.blocks import Model
from greenroom.progress import Progress
from greenroom.weights import catalogue, folders
from greenroom.weights.drafts import load_with_draft, published_draft
from greenroom.weights.gguf import GgufFile
from greenroom.weights.resolve import Recipe, is_ready, make_once, resolve_model

DRAFT_STAGE = "Draft layer"
"""Stands before the name of each stage of a draft file's download."""

_PAGE = 4096


@dataclass(frozen=True)
class Pulled:
    path: Path
    draft: Path | None = None  # the file with its draft layer, which may be its own
    draft_problem: str | None = None  # why a published draft file is not here


def pull_model(name: str, progress: Progress, folder: Path | None = None) -> Pulled:
    """A model that is here already only gets the draft file that it lacks. A failure of that leaves it usable.
    A file that cannot be run is kept, and refused with the reason."""
    path = resolve_model(name, progress, folder)
    model = load_complete(GgufFile(path))
    if model.draft or not (draft := published_draft(model)):
        return Pulled(path, model.draft.path if model.draft else None)
    try:
        chosen = folder.expanduser().absolute() if folder else folders.folder_of(name)
        return Pulled(path, _fetch_draft(draft, model, chosen, progress))
    except UserError as error:
        problem = f"The model is ready, and runs without its draft layer, which is still missing. {error}"
        return Pulled(path, None, problem)


def obtain_model(name: str, progress: Progress) -> Path:
    """For commands that run a model: only a first download brings the draft file along, so no start waits for it."""
    return resolve_model(name, progress) if is_ready(name) else pull_model(name, progress).path


def load_complete(file: GgufFile) -> Model:
    """The model with its draft layer, unless its download is unfinished.

    Some downloaders make the file at its full length first. Routers lie all through it, and none is ever zero.
    """
    model = load_with_draft(file)
    for layer in reversed(model.layers):
        data = layer.moe.router.data
        if not (data[:_PAGE].any() or data.any()):  # of a sound file, this reads one page a layer
            raise UserError(
                f"The model's download is not complete: its tensor {layer.moe.router.name} is all zeros. "
                "Let the download finish, or download the file again."
            )
    return model


def _fetch_draft(draft: catalogue.Published, model: Model, folder: Path, progress: Progress) -> Path:
    from greenroom.weights.shards import fetch_shards  # the hub's client is slow to import

    def make(target: Path, report: Progress) -> Path:
        fetch_shards(draft, folder, report)
        return target

    target = folder / draft.name / draft.files[0].name
    make_once(Recipe(target, make), lambda stage, done, total: progress(f"{DRAFT_STAGE}: {stage}", done, total))
    with_draft(model, GgufFile(target))  # says so, should the file not fit the model
    return target
