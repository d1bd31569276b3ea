"""A backend whose state is checksums, so that long conversations cost nothing and any stale byte shows in the logits.
It holds its caller to the contract in `backends.base`."""

from dataclasses import replace

import numpy as np

from greenroom.backends.base import DraftToken, StepOutput
from greenroom.errors import EngineFault
from greenroom.experts.counters import Counters
from greenroom.experts.slot_memory import RamSlots
from greenroom.generation.engine import Engine
from greenroom.generation.inputs import embed
from greenroom.generation.sampling import Sampling, candidates
from greenroom.kvcache.device_state import PAGE_TOKENS, Region, SequenceMemory
from greenroom.kvcache.sequence import Sequence
from greenroom.models import load_model
from greenroom.settings import MAX_STEP_ROWS, Settings
from greenroom.weights.gguf import GgufFile

PAGE_BYTES, CHECKPOINT_BYTES = 16 * PAGE_TOKENS, 64 * PAGE_TOKENS
WORDS = 12
"""It says only the tokens below this, so that a reply often repeats itself."""


def likeliest(token, position):
    return (5 * token + 1 + (position % 11 == 0)) % WORDS


class ChecksumBackend:
    def __init__(self, model, settings, recurrent, draws):
        self.counters, self.notices, self.calls = Counters(), [], []
        self.reading, self.cache_slots = False, 0
        self.steps_to_fault = None
        self._model, self._settings, self._recurrent, self._draws = model, settings, recurrent, draws
        # A token is known by its embedding's sum.
        sums = embed(model, range(model.vocab), 0, model.vocab).embeddings.sum(1, dtype=np.float64)
        self._order, self._sums = np.argsort(sums), np.sort(sums)
        self._keys, self._draft_keys = np.zeros((2, settings.max_context), np.int64)
        self._running = np.zeros(CHECKPOINT_BYTES // 8, np.int64)  # the first position it serves, the last, their sums
        regions = [Region(keys.ctypes.data, keys.nbytes, PAGE_BYTES // 2) for keys in (self._keys, self._draft_keys)]
        regions += [Region(self._running.ctypes.data, CHECKPOINT_BYTES)] * recurrent
        self._memory = SequenceMemory(regions, RamSlots())
        for name in "checkpoint", "restore", "save_page", "load_page":
            setattr(self._memory, name, self._noted(name, getattr(self._memory, name)))
        self._chain = range(0)
        self._outputs = 0

    def count(self, kind):
        return sum(call[0] == kind for call in self.calls)

    def new_sequence(self):
        return Sequence(self._memory)

    def decode(self, sequence, step, draws=None):
        assert step.rows <= MAX_STEP_ROWS and not self.reading
        sequence.begin_pass(step.position)
        logits = self._step("decode", step, step.rows)
        sequence.end_step(step.rows)
        serial, drawn = self._outputs, [None] * step.rows
        if draws and self._draws:
            assert len(draws.uniforms) == step.rows
            masks = np.full((step.rows, -(-self._model.vocab // 32)), -1, np.int32)
            for row in range(draws.fill_masks(masks) if draws.fill_masks else step.rows):
                if (step.position + row) % 5:  # as a backend may, it leaves some rows to the caller
                    bits = np.unpackbits(masks[row].view(np.uint8), count=self._model.vocab, bitorder="little")
                    allowed = np.flatnonzero(bits)
                    drawn[row] = int(allowed[_drawn(_penalised(logits[row], draws, row)[allowed], draws, row)])

        def fetch():
            assert serial == self._outputs
            self.calls.append(("logits",))
            return logits

        return StepOutput(fetch, drawn)

    def commit(self, sequence, accepted):
        sequence.commit(accepted)

    def prefill(self, sequence, step, after_layer):
        sequence.begin_pass(step.position)
        settings, self.reading = self._settings, True
        assert step.rows <= max(settings.prefill, settings.prefill_span * (settings.device == "cuda"))
        logits = self._step("prefill", step, 1)[0]
        if settings.device == "cuda":
            whole, self._running[:] = self._running.copy(), -1  # as it is between two layers
            after_layer(0.5)
            self._running[:] = whole
        sequence.seek(step.position + step.rows)
        return logits.view

    def end_prefill(self):
        self.reading = False

    def draft(self, sequence, step, short_head=False):
        sequence.check_draft(step.position, step.rows)
        self.calls.append(("draft", step.position, short_head))
        if step.position != self._chain.stop or not self._chain:
            assert self._running[0] <= step.position <= self._running[1]
            self._chain = range(step.position, step.position)
        self._chain, self._outputs = range(self._chain.start, step.position + 1), self._outputs + 1
        assert len(self._chain) < MAX_STEP_ROWS and step.position < self._settings.max_context
        self._draft_keys[step.position - 1] = -1
        wrong = step.position % 4 == 0
        return DraftToken(
            likeliest(self._tokens(step)[0], step.position) + wrong, 0.4 if step.position % 3 == 0 else 1, None
        )

    def expert_map(self):
        return None

    def describe(self):
        return {}

    def close(self):
        self._memory.close()

    def _noted(self, name, method):
        def noted(*arguments):
            self.calls.append((name,))
            return method(*arguments)

        return noted

    def _tokens(self, step):
        return self._order[np.searchsorted(self._sums, step.embeddings.sum(1, dtype=np.float64))]

    def _step(self, kind, step, outputs):
        self.calls.append((kind, step.position, step.rows))
        start, stop, tokens, running = step.position, step.position + step.rows, self._tokens(step), self._running
        assert stop <= self._settings.max_context
        self._chain, self._outputs, before = range(0), self._outputs + 1, 0
        if start and self._recurrent:
            assert running[0] <= start <= running[1]
            before = running[2 + start - running[0]]
        keys = self._keys[start:stop] = (tokens + 1) * 2654435761 * (np.arange(start, stop) + 7) % 1000003
        self._draft_keys[max(start - 1, 0) : stop - 1] = keys[start == 0 :] * 3
        if self.steps_to_fault is not None:
            self.steps_to_fault -= 1
            if self.steps_to_fault < 0:
                self.steps_to_fault, self._keys[:], running[:] = None, -1, -1
                raise EngineFault("The step failed.")
        sums = (before + np.cumsum(keys * 5) * self._recurrent)[-outputs:]
        running[: 2 + outputs] = stop - outputs + 1, stop, *sums
        logits = np.full((outputs, self._model.vocab), -50, np.float32)
        for row, at in enumerate(range(stop - outputs, stop)):
            checksum = int(sums[row] + self._keys[: at + 1].sum() + self._draft_keys[:at].sum())
            logits[row, :WORDS] = checksum * np.arange(7, 7 + WORDS) ** 3 % 10007 / 5000
            logits[row, likeliest(tokens[at - start], at)] += 3
        return logits / np.float32(self._model.logit_scale)


def _penalised(logits, draws, row):
    if given := draws.penalties:
        times = np.bincount(np.intp([*given.reply, *draws.drafts[:row]]), minlength=len(logits))
        is_seen = np.isin(np.arange(len(logits)), given.prompt) | (times > 0)
        logits = logits * np.where(is_seen, given.repetition ** -np.sign(logits), 1)
        logits = np.float32(logits - times * given.frequency - (times > 0) * given.presence)
    return logits


def _drawn(logits, draws, row):
    if not draws.temperature:
        return int(logits.argmax())
    ids, weights = candidates(logits, logits.max(), Sampling(draws.temperature, draws.top_k, draws.top_p, draws.min_p))
    place = np.searchsorted(weights.cumsum(), draws.uniforms[row] * weights.sum(), side="right")
    return int(place if ids is None else ids[place])


def checksum_engine(monkeypatch, path, recurrent=True, layer=False, draws=False, cache_bytes=0, **settings):
    """An engine and its backend. `path` is any model without an n-gram table. A draft `layer` needs `recurrent`."""
    file = GgufFile(path)
    model = replace(load_model(file), mtp=object() if layer else None)
    chosen = Settings(**{"max_context": 4096, "prefill": 512, "prompt_cache": cache_bytes / 2**30} | settings)
    backend = ChecksumBackend(model, chosen, recurrent, draws)
    with monkeypatch.context() as patch:
        patch.setattr("greenroom.generation.engine.load_model", lambda *_: model)
        patch.setattr("greenroom.generation.engine.open_backend", lambda *_: backend)
        return Engine(file, chosen), backend
