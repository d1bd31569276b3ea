"""A catalogue entry for the tiny qwen4exp, with a draft file, for a local hub to serve."""

from dataclasses import replace

from greenroom.hub import catalogue
from tests.support.feeding import load
from tests.support.hub import REPOSITORY
from tests.support.tiny import write_tiny_mtp

MODEL, DRAFT = "tiny.gguf", "mtp-tiny.gguf"


def drafted_files(tiny_qwen, folder):
    return {MODEL: tiny_qwen.read_bytes(), DRAFT: write_tiny_mtp(folder / DRAFT).read_bytes()}


def drafted_entry(tiny_qwen, files):
    model, real = load(tiny_qwen), catalogue.find("flash-next-q2_0")
    main, draft = ((catalogue.File(name, len(files[name])),) for name in (MODEL, DRAFT))
    sizes = {"block_count": len(model.layers), "embedding_length": model.hidden, "vocab_size": model.vocab}
    return replace(
        real,
        name="tiny",
        repository=REPOSITORY,
        revision="main",
        files=main,
        keys=real.keys | sizes | {"expert_count": model.experts_per_layer},
        mtp=replace(real.mtp, name="tiny-draft", repository=REPOSITORY, files=draft),
    )
