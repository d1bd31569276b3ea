"""What a plan is expected to give at a certain context, and how long it takes to start."""

from dataclasses import replace

from greenroom.experts.layout import cache_bytes
from greenroom.planner import rates, token_work
from greenroom.planner.cost_model import prompt_tok_s
from greenroom.planner.cuda_memory import kv_loan_bytes, record_bytes, resident_tokens
from greenroom.planner.decode_cost import draft_counts, step_s, tokens_per_step
from greenroom.planner.hit_rates import expected_hit_rate
from greenroom.planner.memory import attended_bytes, dense_bytes, expert_bytes, mtp_bytes
from greenroom.planner.placement import Part, Placement

# Fitted to the Flash-Next stand-in on data-centre GPUs.
IMPORT_SECONDS = 0.44  # Python's start and Greenroom's own imports, on the host of these figures
RUNTIME_SECONDS = 2.0  # importing torch, while RAM is filled
GPU_SECONDS = 0.2  # opening one
GRAPH_LAYER_SECONDS, WARM_UP_LAYER_SECONDS = 0.039, 0.009
PIN_GB_S = 29
FILL_CORE_GB_S = 1.2  # with the page faults of both ends
FILL_PASSES = 3  # the system zeroes a host copy's pages, and the copy reads and writes
CPU_SECONDS = 0.1
MAP_GB_S = 8  # page faults in a file that is in RAM, on a few threads
MAPPED_COPY_GB_S = 5  # from there to VRAM, through pinned RAM


def decode_tok_s_after(placed: Placement, disk_bytes: int, tokens: int) -> float:
    """With this many tokens in the context, whose KV cache each step reads, and which take slots from the cache."""
    placed = _after(placed, tokens)
    context_s = sum(attended_bytes(part.model, part.settings, tokens) / _read_rate(part) for part in placed.parts)
    row_s = sum(_row_s(part, tokens) for part in placed.parts)
    return max(
        tokens_per_step(drafts) / (step_s(placed, disk_bytes, 1 + drafts, drafts) + context_s + (1 + drafts) * row_s)
        for drafts in draft_counts(placed)
    )


def reply_speeds(placed: Placement, disk_bytes: int, prompt: int, reply: int) -> dict[str, float]:
    """Of a prompt's prefill, and of decoding half way through its reply. Both lengths are in tokens."""
    return {
        "prompt_tok_s": prompt_tok_s(placed, disk_bytes, prompt),
        "decode_tok_s": decode_tok_s_after(placed, disk_bytes, prompt + reply // 2),
    }


def cache_hit_rate_after(placed: Placement, tokens: int) -> float:
    """Of steps without draft tokens. Foresight's hits come on top."""
    parts = _after(placed, tokens).parts
    hits = sum(expected_hit_rate(part.model, part.settings) * len(part.model.routed_layers) for part in parts)
    return hits / len(placed.model.routed_layers)


def first_token_s(placed: Placement, disk_bytes: int, tokens: int, import_s: float = IMPORT_SECONDS) -> float:
    """From opening the file, with a prompt of `tokens`. The model has run before: its kernels are compiled, and as much
    of its file is in RAM as has room beside the host copies.

    On a GPU most of it is torch's import, which takes as much longer on this PC as its `import_s` does, and recording
    the CUDA graphs. That reads no files, and so follows Python's own timing where there is one.
    """
    hardware, model, settings = placed.hardware, placed.model, placed.settings
    copies, dense = placed.host_copy_bytes, dense_bytes(model) + mtp_bytes(model, placed.parts[0].settings.device)
    cached = sum(cache_bytes(part.model, part.settings.expert_cache) for part in placed.parts)
    read = dense + min(copies + cached, expert_bytes(model))
    in_ram = 0 if placed.in_mode("disk") else max(0, hardware.ram_free_bytes - copies)
    fill_gb_s = min(hardware.ram_gb_s / FILL_PASSES, FILL_CORE_GB_S * min(hardware.physical_cores, 12))
    filling_s = max(copies / fill_gb_s, max(0, read - in_ram) / placed.disk.read_gb_s) / 1e9
    prompt_s = tokens / prompt_tok_s(placed, disk_bytes, tokens)
    if not settings.gpus:
        asked = 1 - (1 - model.experts_used / model.experts_per_layer) ** tokens  # of the experts
        mapping_s = (dense + asked * (expert_bytes(model) - disk_bytes)) / (MAP_GB_S * 1e9)
        return CPU_SECONDS + filling_s + mapping_s + prompt_s
    pcie_gb_s = min(part.pcie_gb_s for part in placed.parts)
    staged_gb_s = min(pcie_gb_s, MAPPED_COPY_GB_S)
    pinning_s = max(copies * placed.pinned_share(copies) / PIN_GB_S, dense / staged_gb_s) / 1e9
    first_fill_s = cached / (pcie_gb_s if settings.ram_mode == "pinned" else staged_gb_s) / 1e9
    import_slowdown, layers = import_s / IMPORT_SECONDS, len(model.layers)
    slowdown = rates.host_slowdown(hardware) if hardware.python_us else import_slowdown
    opening_s = import_slowdown * (RUNTIME_SECONDS + GPU_SECONDS * len(settings.gpus))
    loading_s = max(opening_s + max(pinning_s, slowdown * GRAPH_LAYER_SECONDS * layers), filling_s) + first_fill_s
    return loading_s + slowdown * WARM_UP_LAYER_SECONDS * layers + prompt_s


def _after(placed: Placement, tokens: int) -> Placement:
    def with_slots_left(part: Part) -> Part:
        _, model, settings = part
        if not (loan := kv_loan_bytes(model, settings) * tokens // settings.max_context):
            return part
        slots = settings.expert_cache
        return part._replace(settings=replace(settings, expert_cache=slots - slots * loan // cache_bytes(model, slots)))

    return replace(placed, parts=list(map(with_slots_left, placed.parts)))


def _row_s(part: Part, tokens: int) -> float:
    """What the context costs each row of a step. A GPU's arithmetic hides behind its reads, and a CPU's does not."""
    if part.settings.device == "cuda":
        return _offloaded_bytes(part, tokens) / (part.pcie_gb_s * 1e9)
    return token_work.attention_flops(part.model, tokens) / rates.pool_flops(part, rates.ATTENTION_GFLOPS)


def _offloaded_bytes(part: Part, tokens: int) -> float:
    """The keys and values that a row selects and VRAM lacks. Its choice is taken to be unrelated to other rows'."""
    _, model, settings = part
    return sum(
        block.attended_tokens(tokens) * record_bytes(block, settings) * (1 - resident / tokens)
        for block in model.attentions
        if block.indexer and (resident := resident_tokens(block, settings)) < tokens
    )


def _read_rate(part: Part) -> float:
    on_gpu = part.settings.device == "cuda"
    return (rates.VRAM_EFFICIENCY * rates.vram_gb_s(part.gpu) if on_gpu else rates.pool_read_gb_s(part)) * 1e9
