"""What comes before loading weights: finding the file, reading its header and choosing a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from greenroom.chat.prompt import ChatFormat
from greenroom.chat.tokenizer import Tokenizer
from greenroom.errors import PromptTooLong, UserError
from greenroom.generation.sampling import Sampling, default_sampling
from greenroom.generation.self_check import checked_plan
from greenroom.hardware.description import Hardware
from greenroom.hardware.probe import probe
from greenroom.hub.pull import load_complete, obtain_model
from greenroom.models.blocks import Model
from greenroom.planner.fallbacks import with_gpu_warnings
from greenroom.planner.overrides import checked_values, chosen_tower
from greenroom.planner.quantisations import best_quantisation
from greenroom.planner.search import Plan, plan
from greenroom.progress import Progress, silent
from greenroom.settings import IMAGE_TOKENS
from greenroom.vision.projector import Projector, projector_for
from greenroom.weights.gguf import GgufFile

Overrides = Mapping[str, object]
"""The settings that the user gave, by name. The others are the planner's."""

AGENT_CONTEXT = 65536
"""What a server aims for: a coding agent's instructions and tools alone take 10,000 to 20,000 tokens."""

_AGENT_SPEED = 0.7  # the least share of the usual plan's expected speed that must be left with that context
_USUAL_REPLY = 1024  # tokens of room that a reply gets when its own limit is unknown or too much for the memory


@dataclass(frozen=True)
class OpenedModel:
    """All that a model's header gives."""

    file: GgufFile
    model: Model  # with its MTP layer, if one is available. The plan decides on its use
    tokenizer: Tokenizer
    chat: ChatFormat
    sampling: Sampling  # for the template's usual reply
    synthetic: bool
    projector: Projector | None = None  # None: it takes no images


def open_model(name: str, progress: Progress, overrides: Overrides | None = None) -> OpenedModel:
    """Downloads, converts or generates the file first, if `name` calls for that."""
    path = obtain_model(best_quantisation(name, progress, overrides), progress)
    return open_file(GgufFile(path), progress, overrides)


def open_file(file: GgufFile, progress: Progress, overrides: Overrides | None = None) -> OpenedModel:
    """Of the `overrides`, those for images count here, since they decide a prompt's tokens."""
    model, tokenizer = load_complete(file, progress), Tokenizer(file.metadata)
    given = checked_values(overrides or {})
    tower, most = chosen_tower(file, given), cast(int, given.get("image_max_tokens", IMAGE_TOKENS))
    prefill = cast(int | None, given.get("prefill"))
    projector = projector_for(model, tower, tokenizer.encode, most, prefill) if tower else None
    chat = ChatFormat(file.metadata, tokenizer, projector)
    sampling = default_sampling(file.metadata, chat.dialect.reasons)
    return OpenedModel(file, model, tokenizer, chat, sampling, "greenroom.synthetic" in file.metadata, projector)


def check_prompt(model: Model, prompt_ids: Sequence[int], context: int) -> None:
    """Refuses a prompt that the model cannot continue within `context` tokens. Needs no weights."""
    length = len(prompt_ids)
    if not length:
        raise UserError("The prompt is empty. Give at least one token.")
    if length >= context:
        remedy = (
            f"Shorten it, or raise --max-context (this model allows {model.context})."
            if length < model.context
            else f"Shorten it: this model allows no more than {model.context}."
        )
        raise PromptTooLong(
            f"The prompt has {length} tokens, and the context holds {context}, the reply included. {remedy}",
            length,
            context,
        )
    for token in (min(prompt_ids), max(prompt_ids)):
        if not 0 <= token < model.vocab:
            raise UserError(f"Token id {token} is outside this model's vocabulary. Use ids 0 to {model.vocab - 1}.")


def fitting_plan(
    model: Model, overrides: Overrides, hardware: Hardware | None = None, progress: Progress = silent
) -> Plan:
    """The plan for this PC as it is now, or UserError. Without `hardware`, the plan's GPUs are checked first."""
    return _planned(lambda pc: plan(pc, model, overrides), model, hardware, progress)


def serving_plan(
    model: Model, overrides: Overrides, hardware: Hardware | None = None, progress: Progress = silent
) -> Plan:
    """Like `fitting_plan`, but a context left to the planner is long enough for agents, if the memory allows."""
    return _planned(lambda pc: _with_agent_context(pc, model, overrides), model, hardware, progress)


def _with_agent_context(hardware: Hardware, model: Model, overrides: Overrides) -> Plan:
    usual = _insist(plan(hardware, model, overrides))
    for context in (min(tokens, model.context) for tokens in (AGENT_CONTEXT, AGENT_CONTEXT // 2)):
        if overrides.get("max_context") is not None or usual.settings.max_context >= context:
            break
        longer = plan(hardware, model, {**overrides, "max_context": context})
        decodes = longer.expected_decode_tok_s >= _AGENT_SPEED * usual.expected_decode_tok_s
        prefills = longer.expected_prompt_tok_s >= _AGENT_SPEED * usual.expected_prompt_tok_s
        if longer.fits and decodes and prefills and bool(longer.settings.gpus) == bool(usual.settings.gpus):
            reason = "The model's own limit." if context == model.context else "Room for a coding agent's conversation."
            return replace(longer, reasons={**longer.reasons, "max_context": reason})
    return usual


def plan_for_prompt(
    model: Model, overrides: Overrides, prompt_ids: Sequence[int], max_tokens: int | None, progress: Progress = silent
) -> Plan:
    """Like `fitting_plan`, but a context left to the planner grows to hold this prompt and its reply."""
    given = overrides.get("max_context")
    check_prompt(model, prompt_ids, min(given, model.context) if isinstance(given, int) else model.context)
    return _planned(lambda pc: _with_room(pc, model, overrides, len(prompt_ids), max_tokens), model, None, progress)


def _with_room(
    hardware: Hardware, model: Model, overrides: Overrides, prompt_tokens: int, max_tokens: int | None
) -> Plan:
    chosen = usual = plan(hardware, model, overrides)
    if overrides.get("max_context") is None:
        reply = max_tokens or _USUAL_REPLY
        for room in (reply, min(reply, _USUAL_REPLY)):
            context = min(prompt_tokens + room, model.context)
            enough = context <= usual.settings.max_context
            chosen = usual if enough else plan(hardware, model, {**overrides, "max_context": context})
            if chosen.fits:
                break
    return chosen


def _planned(plan_for: Callable[[Hardware], Plan], model: Model, hardware: Hardware | None, progress: Progress) -> Plan:
    if hardware:
        return with_gpu_warnings(_insist(plan_for(hardware)), hardware)
    return checked_plan(lambda pc: _insist(plan_for(pc)), probe(model.file.path if model.file else None), progress)


def _insist(chosen: Plan) -> Plan:
    if not chosen.fits:
        raise UserError(chosen.problem)
    return chosen
