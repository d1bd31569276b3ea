"""llama.cpp on the CPU, in this process."""

import llama_cpp as llama

QUIET = llama.llama_log_callback(lambda *_: None)


def instruction_set():
    """What its CPU backend was built for, by our names."""
    features = llama.llama_print_system_info().decode()
    names = {"AVX512": "avx512", "AVX_VNNI": "avxvnni", "AVX2": "avx2"}
    return next((name for feature, name in names.items() if f" {feature} = 1" in features), "scalar")


class Peer:
    def __init__(self, path, threads, context, repacks=True, flash_attention=False):
        llama.llama_log_set(QUIET, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = repacks
        self._model = llama.llama_model_load_from_file(bytes(path), loading)
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        setup = llama.llama_context_default_params()
        setup.n_ctx, setup.n_threads, setup.n_threads_batch = context, threads, threads
        setup.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = llama.llama_init_from_model(self._model, setup)

    def tokenize(self, text, count):
        ids = (llama.llama_token * len(text))()
        llama.llama_tokenize(llama.llama_model_get_vocab(self._model), text, len(text), ids, len(ids), False, False)
        return ids[:count]

    def feed(self, tokens, start, stop):
        if not start:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        ids = (llama.llama_token * (stop - start))(*tokens[start:stop])
        if status := llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(ids))):
            raise SystemExit(f"llama_decode returned {status}")
        llama.llama_get_logits_ith(self._context, -1)

    def close(self):
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)
