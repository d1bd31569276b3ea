"""The models that Greenroom knows by a short name. Sizes and hashes are the published ones, unless said otherwise."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class File:
    path: str  # in its repository
    size: int
    sha256: str | None = None  # None: the file may change, and a download takes its size and hash from the hub

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class Shape:
    """What a model's header says about its sizes."""

    architecture: str
    layers: int
    hidden: int
    vocab: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int  # in a layer
    used: int
    width: int  # of an expert
    shared_width: int = 0
    tied: bool = False  # the embedding is also the head
    attention_interval: int = 1  # the layers between are DeltaNet, with 16 key heads and heads of 128
    value_heads: int = 0
    streams: int = 1
    rank: int = 0  # of the hyper-connections
    sparse: bool = False  # attention has an indexer
    window: int = 0  # of every other layer's attention
    biased: bool = False  # the experts have biases


@dataclass(frozen=True)
class Published:
    """Files that are downloaded together, into a folder of this name."""

    name: str
    title: str
    repository: str
    files: tuple[File, ...]  # a GGUF file's shards in order, or the weights of a checkpoint
    revision: str = "main"
    other_bytes: int = 0  # of a checkpoint: its config and tokenizer

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.files) + self.other_bytes


@dataclass(frozen=True, kw_only=True)
class Entry(Published):
    licence: str
    shape: Shape
    expert_bytes: int  # computed from the experts' types
    types: tuple[str, ...]  # that the engine needs, first that of the experts' gates; the header is checked too
    table_bytes: int = 0  # the n-gram table, which stays on disk
    converted_bytes: int = 0  # of a checkpoint: the GGUF file that is made from it
    mtp: Published | None = None  # its draft layer, where that is a file of its own

    @property
    def mtp_bytes(self) -> int:
        return self.mtp.download_bytes if self.mtp else 0

    @property
    def disk_bytes(self) -> int:
        """The room that getting it takes."""
        return self.download_bytes + self.converted_bytes + self.mtp_bytes

    @property
    def supported(self) -> bool:
        return self.unsupported_reason is None

    @property
    def unsupported_reason(self) -> str | None:
        from greenroom.models import FAMILIES  # brings numpy, which the app's first window does without
        from greenroom.weights.types import TYPES

        lacking = [f"{self.shape.architecture} models"] if self.shape.architecture not in FAMILIES else []
        if types := ", ".join(name for name in self.types if name not in TYPES):
            lacking.append(f"weights of type {types}")
        return f"This version cannot run {' or '.join(lacking)}." if lacking else None


_FLASH_NEXT = Shape(
    "qwen4exp", 48, 2560, 248_320, 262_144, heads=24, kv_heads=2, head_size=256, experts=512, used=10, width=640,
    shared_width=640, attention_interval=4, value_heads=48, streams=4, rank=320, sparse=True,
)  # fmt: skip
_QWEN_3_6 = Shape(
    "qwen35moe", 40, 2048, 248_320, 262_144, heads=16, kv_heads=2, head_size=256, experts=256, used=8, width=512,
    shared_width=512, attention_interval=4, value_heads=32,
)  # fmt: skip
_QWEN_3 = Shape(
    "qwen3moe", 48, 2048, 151_936, 40_960, heads=32, kv_heads=4, head_size=128, experts=128, used=8, width=768
)
_GPT_OSS = Shape(
    "gpt-oss", 24, 2880, 201_088, 131_072, heads=64, kv_heads=8, head_size=64, experts=32, used=4, width=2880,
    window=128, biased=True,
)  # fmt: skip
_GRANITE = Shape(
    "granitemoe", 24, 1024, 49_155, 131_072, heads=16, kv_heads=8, head_size=64, experts=32, used=8, width=512,
    tied=True,
)  # fmt: skip

_GPT_OSS_EXPERT_BYTES = 13_219_200  # without its biases, which count as dense
_ISTA_DENSE_TYPES = "Q2_0 Q3_K Q4_0 Q4_K Q5_0 Q5_K Q6_K Q8_0 IQ4_NL IQ4_XS F16 BF16 F32"
"""Those that Strata's converter handles for the Q2_0 file. The other files draw on the same, and on IQ3_S."""

# The smallest of Unsloth's, since a card holds all of it. It shares the embedding and the head with the model.
_FLASH_NEXT_DRAFT = Published(
    name="flash-next-draft",
    title="Qwen3.8-Flash-Next's draft layer",
    repository="unsloth/Qwen3.8-Flash-Next-GGUF",
    files=(File("MTP/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf", 1_907_151_936),),
)


def _flash_next(quant: str, size: int, sha256: str, expert_bytes: int, more_types: str) -> Entry:
    """ISTA's files. Their second shard, the n-gram table, is the same in all of them."""
    stem = f"{quant}/Qwen3.8-Flash-Next-GSQ-RCO-{quant}"
    table_sha256 = "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113"
    return Entry(
        name=f"flash-next-{quant.lower()}",
        title=f"Qwen3.8-Flash-Next {quant}",
        licence="Qwen Community License 1.0",
        repository="ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF",
        revision="ed59f92082b1e93c0e96d60a8b11aab089b52f09",
        files=(
            File(f"{stem}-00001-of-00002.gguf", size, sha256),
            File(f"{stem}-00002-of-00002.gguf", 28_800_138_432, table_sha256),
        ),
        shape=_FLASH_NEXT,
        expert_bytes=expert_bytes,
        table_bytes=28_800_138_240,
        types=(*more_types.split(), *_ISTA_DENSE_TYPES.split()),
        mtp=_FLASH_NEXT_DRAFT,
    )


STARTER = Entry(
    name="granite",
    title="Granite 3.1 1B-A400M Instruct",
    licence="Apache-2.0",
    repository="ibm-granite/granite-3.1-1b-a400m-instruct",
    files=(
        File("model.safetensors", 2_669_283_096, "ac02591061f1344027a7e7b11dbb4143f75f166c47dc09b742f5de3ab1dde1d1"),
    ),
    other_bytes=3_484_767,
    converted_bytes=1_422_239_264,
    shape=_GRANITE,
    expert_bytes=24 * 32 * 1_671_168,
    types=("Q8_0", "F32"),
)

ENTRIES = (
    _flash_next(
        "IQ3_S",
        54_817_524_224,
        "4c1eb2ceb4915e1192f4f386021897bde56a97f40a0bb78bb86465e0f7d2aca3",
        50_292_326_400,
        "IQ2_S IQ3_XXS IQ3_S",
    ),
    _flash_next(
        "IQ3_XXS",
        47_039_860_096,
        "219ea929900dfa9ef091f3aa473fdba6874b65fcb36526d7d851ac9e95856d15",
        42_912_972_800,
        "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
    ),
    _flash_next(
        "IQ2_XS",
        39_225_954_592,
        "92cee27ae5bbadcd732416a0f7a7f0acc092399dbbe8f5a5efa707c2ec0a49d7",
        35_454_976_000,
        "IQ1_M IQ2_XXS IQ2_S IQ3_S",
    ),
    _flash_next(
        "Q2_0",
        37_623_740_192,
        "69820c02ec7d0b45ef2ebb19d6620299db749fe2aded7f39f93c6b88b199b720",
        33_973_862_400,
        "",
    ),
    Entry(
        name="qwen3.6-35b",
        title="Qwen3.6-35B-A3B Q4_K_M",
        licence="Apache-2.0",
        repository="unsloth/Qwen3.6-35B-A3B-GGUF",
        files=(File("Qwen3.6-35B-A3B-UD-Q4_K_M.gguf", 22_134_528_992),),
        shape=_QWEN_3_6,
        expert_bytes=256 * (37 * 1_900_544 + 3 * 2_039_808),
        types=("Q4_K", "Q5_K", "Q6_K", "Q8_0", "F32"),
    ),
    Entry(
        name="gpt-oss-120b",
        title="gpt-oss-120b",
        licence="Apache-2.0",
        repository="ggml-org/gpt-oss-120b-GGUF",
        files=(File("gpt-oss-120b-MXFP4.gguf", 63_387_346_208),),
        shape=replace(_GPT_OSS, layers=36, experts=128),
        expert_bytes=36 * 128 * _GPT_OSS_EXPERT_BYTES,
        types=("MXFP4", "Q8_0", "F32"),
    ),
    Entry(
        name="qwen3-30b",
        title="Qwen3-30B-A3B Q4_K_M",
        licence="Apache-2.0",
        repository="Qwen/Qwen3-30B-A3B-GGUF",
        files=(File("Qwen3-30B-A3B-Q4_K_M.gguf", 18_556_685_824),),
        shape=_QWEN_3,
        expert_bytes=128 * 24 * (2_654_208 + 3_059_712),
        types=("Q4_K", "Q6_K", "F32"),
    ),
    Entry(
        name="gpt-oss-20b",
        title="gpt-oss-20b",
        licence="Apache-2.0",
        repository="ggml-org/gpt-oss-20b-GGUF",
        files=(File("gpt-oss-20b-MXFP4.gguf", 12_109_566_624),),
        shape=_GPT_OSS,
        expert_bytes=24 * 32 * _GPT_OSS_EXPERT_BYTES,
        types=("MXFP4", "Q8_0", "F32"),
    ),
    STARTER,
)
"""In order of preference: the newer family first, then the larger model, then the file with more bits."""

DEMO = "demo"
"""The name of the synthetic model, which is made on the spot."""


def find(name: str) -> Entry | None:
    return next((entry for entry in ENTRIES if entry.name == name), None)
