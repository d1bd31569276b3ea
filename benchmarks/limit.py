"""The computed limit of a model's decode speed: a step's bytes, with every memory at its full speed and nothing else.

    python -m benchmarks.limit standin.gguf --pc 5070 --hits 0.75

A step reads the dense weights and the KV cache from VRAM, and reads and writes the recurrent state. Its cached experts
come from VRAM while the others come from RAM, to the CPU or over PCIe. In a dense model those two take turns. Each
draft token also reads the MTP layer and its short head. RAM is taken to hold every expert, and a hit to cost no RAM
traffic even if it was prefetched. Nothing here is fitted to a measurement of Greenroom.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.acted.pcs import PCS
from greenroom.models import load_model
from greenroom.models.blocks import Layer, Model
from greenroom.models.mixer_blocks import Attention, DeltaNet
from greenroom.planner.cuda_memory import MTP_VOCAB, record_bytes
from greenroom.planner.hit_rates import EXPERTS_BY_ROWS
from greenroom.planner.memory import mtp_bytes
from greenroom.settings import Settings
from greenroom.weights.gguf import GgufFile


class Bandwidths(NamedTuple):
    vram_gb_s: float
    ram_gb_s: float  # to the CPU's threads and over PCIe together


H100 = Bandwidths(3100, 60 + 52)
"""As measured on its host, for six threads and for one copy."""
H200 = H100._replace(vram_gb_s=4800)  # as rated
MACHINES = {"h100": H100, "h200": H200} | {name: Bandwidths(pc.vram_gb_s, pc.ram_gb_s) for name, pc in PCS.items()}


def state_bytes(block: DeltaNet) -> int:
    """Read and written."""
    return 2 * 4 * block.state_values


def index_bytes(block: Attention) -> int:
    """Of the indexer's keys, for each token of the context."""
    return 4 * block.indexer.head_size // block.indexer.block_tokens if block.indexer else 0


def context_bytes(block: Attention | DeltaNet, settings: Settings, tokens: int) -> int:
    if isinstance(block, DeltaNet):
        return state_bytes(block)
    return block.attended_tokens(tokens) * record_bytes(block, settings) + tokens * index_bytes(block)


def dense_bytes(model: Model) -> int:
    """A loop reads its layers in each pass. The biases of experts are left out, as few are read."""

    def of(*layers: Layer) -> int:
        return sum(tensor.nbytes for tensor in replace(model, layers=layers, repeats=()).dense_tensors())

    first = model.layers[0]
    return of(*model.layers) + sum(of(first, again) - of(first) for again in model.repeats) - model.expert_bias_bytes


def step_ms(
    model: Model, settings: Settings, machine: Bandwidths, hits: float, tokens: int, rows: float = 1
) -> dict[str, float]:
    """By part, after `tokens` of context. Of its `rows`, all but the first are draft tokens."""
    vram, ram = (gb_s * 1e6 for gb_s in machine)
    routed = sum(
        layer.moe.used * matrix.matrix_bytes for layer in model.routed_layers for matrix in layer.moe.experts.matrices
    )
    if not model.is_dense:
        routed *= float(np.interp(rows - 1, range(len(EXPERTS_BY_ROWS)), EXPERTS_BY_ROWS))
    sides = routed * hits / vram, routed * (1 - hits) / ram
    return {
        "dense": dense_bytes(model) / vram,
        "context": sum(context_bytes(layer.mixer, settings, tokens) for layer in model.all_layers) / vram,
        "experts": sum(sides) if model.is_dense else max(sides),
        "drafts": (rows - 1) * draft_bytes(model) / vram,
    }


def draft_bytes(model: Model) -> float:
    if not model.mtp:
        return 0
    head = model.draft_head
    dense = sum(tensor.nbytes for tensor in model.mtp.dense_tensors() if tensor is not head)
    whole = sum(tensor.nbytes for tensor in model.mtp.dense_tensors())
    routed = (mtp_bytes(model, "cuda") - whole) * model.experts_used / model.experts_per_layer
    return dense + routed + head.nbytes * min(MTP_VOCAB / head.rows, 1)


def limit_tok_s(
    model: Model,
    settings: Settings,
    machine: Bandwidths,
    hits: float,
    tokens: int,
    rows: float = 1,
    tokens_a_step: float = 1,
) -> float:
    return 1000 * tokens_a_step / sum(step_ms(model, settings, machine, hits, tokens, rows).values())


def beside(tok_s: float, limit: float) -> dict[str, float]:
    return {"limit_tok_s": round(limit, 1), "of_limit": round(tok_s / limit, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a hollow stand-in will do")
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--pc", choices=MACHINES, default="h100", help="an acted PC, or a whole card")
    parser.add_argument("--hits", type=float, default=1.0, help="the measured hit rate")
    parser.add_argument("--tokens", type=int, default=640, help="of context")
    parser.add_argument("--rows", type=float, default=1, help="a step, with its draft tokens")
    parser.add_argument("--tokens-a-step", type=float, default=1)
    parser.add_argument("--kv", choices=["f16", "int8"], default=Settings().kv)
    args = parser.parse_args()
    model = load_model(GgufFile(args.model), GgufFile(args.draft) if args.draft else None)
    step = model, Settings(device="cuda", kv=args.kv), MACHINES[args.pc], args.hits, args.tokens, args.rows
    parts = {f"{part}_ms": round(ms, 2) for part, ms in step_ms(*step).items()}
    print(json.dumps({"limit_tok_s": round(limit_tok_s(*step, args.tokens_a_step), 1), **parts}))


if __name__ == "__main__":
    main()
