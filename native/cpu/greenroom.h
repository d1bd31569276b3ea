// Greenroom's CPU library. engine/greenroom/native/library.py mirrors this header.
//
// Types are GGUF's numbers. Arrays are dense, slowest axis first, and every width is a multiple of 32. No result
// depends on the instruction set, on the number of threads or on the number of rows. One thread at a time may call
// into a pool and its services.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define GR_API __declspec(dllexport)
#else
#define GR_API __attribute__((visibility("default")))
#endif

enum { GR_ABI = 13 };  // raise it with every change to this header
enum { GR_SCALAR = 0, GR_AVX2 = 1, GR_AVX512 = 2, GR_AVXVNNI = 4 };
typedef enum { GR_OK, GR_NO_MEMORY, GR_STALLED, GR_BUSY, GR_BAD_REQUEST, GR_READ_FAILED } gr_status;

GR_API int gr_abi(void);
// The flags of all that this processor runs. Ice Lake and Zen 4 have AVX-512 without AVX-VNNI.
GR_API int gr_supported_isas(void);

// Rows `picks` of a matrix of `rows` rows, as floats. If one has to come from disk, the rest are read ahead.
GR_API gr_status gr_dequantize(int type, const uint8_t *matrix, int64_t rows, int columns, const int64_t *picks,
                               int64_t count, float *out);

typedef struct {
    int64_t order, heads, reset_token;
    int64_t constants[];  // `order` multipliers, then each head's size, then each head's offset
} gr_ngram_hash;

// The row that each head reads for `count` tokens: [count][heads]. `tokens` begins with the `order - 1` before them.
GR_API void gr_hash_ngrams(const gr_ngram_hash *hash, const int64_t *tokens, int64_t count, int64_t *rows);

// Copies pieces of (target, source, bytes), whose two ends do not overlap.
GR_API void gr_copy_pieces(const int64_t (*pieces)[3], int64_t count);

// Sets `differs` to 1 for each piece of (target, source, bytes) whose two ends differ, and to 0 for the others.
GR_API void gr_compare_pieces(const int64_t (*pieces)[3], int64_t count, uint8_t *differs);

// Spins until `query(handle)` gives something other than `pending`, or the time is up. Returns its last answer.
GR_API int gr_poll(int (*query)(void *), void *handle, int pending, double seconds);

// Calls `copy` for each piece of (target, source, bytes), until one gives a status other than 0. Returns that.
typedef int (*gr_async_copy)(int64_t target, int64_t source, size_t bytes, void *stream);
GR_API int gr_queue_copies(gr_async_copy copy, const int64_t (*pieces)[3], int count, void *stream);

// Threads. After GR_STALLED they may still use the call's arrays, and the pool is GR_BUSY until they have finished.
typedef struct gr_pool gr_pool;
GR_API gr_pool *gr_pool_open(int workers, int isa, double patience_seconds);
GR_API gr_status gr_pool_close(gr_pool *pool);
// How much of the mapped file it has asked the system to read ahead.
GR_API int64_t gr_pool_read_ahead_bytes(gr_pool *pool);

typedef struct {
    const uint8_t *weights;
    float *out;  // [rows of x][rows]
    int32_t type, rows;
    const float *bias;   // [rows], or null
    const float *scale;  // one, or null
} gr_projection;

// x @ weights.T * scale + bias for each projection.
GR_API gr_status gr_project(gr_pool *pool, const gr_projection *projections, int count, const float *x, int rows,
                            int columns);

// The same with x as [rows][count][columns], of which each projection takes its own part. All have one shape and one
// `out`, [rows of x][count][rows].
GR_API gr_status gr_project_heads(gr_pool *pool, const gr_projection *projections, int count, const float *x, int rows,
                                  int columns);

// Direct reads of mapped files, on threads of their own. Any thread may start one, or wait for one.
typedef struct gr_disk gr_disk;
typedef struct {
    int64_t start, bytes, handle;  // where it is mapped; the system's handle of it
} gr_disk_file;

enum { GR_CUT_SHORT = -1, GR_NO_ANSWER = -2 };  // errors of a read, beside the system's numbers

// The caller sets the first two fields, and keeps all that they name until the read is over.
typedef struct gr_read {
    int64_t (*pieces)[3];  // target, source in a mapped file, bytes
    int32_t count, error, file;
    uint32_t under_way;
    int32_t next, unfinished;  // a piece; the parts being read, and one more while it is queued
    int64_t taken;             // of that piece
    struct gr_read *later;
} gr_read;

// With a `limit_gb_s` it takes as long as a disk of that speed. Null if it fails: see `failure`, which starts as 0.
GR_API gr_disk *gr_disk_open(const gr_disk_file *files, int count, double limit_gb_s, gr_read *failure);
GR_API gr_status gr_disk_read(gr_disk *disk, gr_read *read);
GR_API gr_status gr_disk_await(gr_read *read, double seconds);
// Windows serialises direct reads while their file is mapped, and for good on a handle that was opened meanwhile.
// There, the first unmaps the files until the disk is closed or their addresses are touched, and the second takes new
// handles. False if the addresses were lost to another thread.
GR_API int gr_disk_unmap(gr_disk *disk);
GR_API void gr_disk_reopen(gr_disk *disk);
// A number that changes while the disk delivers.
GR_API int gr_disk_progress(gr_disk *disk);
// After GR_STALLED a thread may still write to the targets of its read.
GR_API gr_status gr_disk_close(gr_disk *disk);

// Brings a pass the experts that are on disk. Between `begin` and `end` it has the use of the `lent` host copies.
typedef struct gr_misses gr_misses;
typedef struct {
    int64_t sizes[3], offsets[3], size_class;
} gr_expert_layout;
typedef struct {
    int64_t address, expert, is_new;  // the expert is numbered over all layers, or -1. The pass writes the last two
} gr_lent_copy;
typedef struct {
    gr_disk *disk;
    const gr_expert_layout *layouts;                  // by layer
    const int64_t (*in_file)[3], (*host_copies)[3];  // by expert. One is on disk if these agree and it has no slot
    const int64_t *slots;
    gr_lent_copy *lent;    // those to overwrite first come first
    const int32_t *edges;  // [size_classes + 1]: where in `lent` each size starts
    int64_t patience_ns;
    int32_t layers, per_layer, size_classes, most_lent;
} gr_misses_setup;
typedef struct {
    int64_t on_demand, predicted, predicted_used, bytes, wait_ns;  // the first three count experts
    int32_t error, file;
} gr_misses_report;

GR_API gr_misses *gr_misses_open(const gr_misses_setup *setup, gr_misses_report *report);
GR_API void gr_misses_begin(gr_misses *misses);
// This layer will probably want these [rows][used] experts. They are read after those of the next gr_run_experts.
GR_API void gr_misses_predict(gr_misses *misses, int layer, const int32_t *experts, int rows, int used);
// After GR_NO_ANSWER the host copies are lost for good.
GR_API gr_status gr_misses_end(gr_misses *misses);
GR_API void gr_misses_close(gr_misses *misses);

// A layer's experts, and where they lie.
typedef struct {
    const int64_t *host_copies;  // [count][3]: the addresses of gate, up and down
    const int64_t *slots;  // [count]: the address of a copy to use instead, or 0. May be null
    int64_t slot_offsets[3];
    int64_t file_start, file_end;  // the stack of gates in the mapped file: an expert read from there may be on disk
    const float *biases[3];        // [count][the matrix's rows], or null
    const float *scales;           // [count][3], or null
    int32_t types[3], count, hidden, width;
    int32_t gating;     // as gr_gated takes it
    int32_t layer;
    gr_misses *misses;  // null if an expert without a host copy is read through the mapping
} gr_experts;

// out[row][choice] = expert chosen[row][choice] of x[row].
GR_API gr_status gr_run_experts(gr_pool *pool, const gr_experts *experts, const float *x, int rows,
                                const int32_t *chosen, int used, float *out);

// Answers the requests of native/quant/mailbox.h between a watch and a rest. `layers` must outlive it.
typedef struct gr_service gr_service;
GR_API int64_t gr_mailbox_bytes(int hidden, int used);
GR_API gr_service *gr_service_open(gr_pool *pool, const gr_experts *layers, int count, int used, void *mailbox);
GR_API gr_status gr_service_watch(gr_service *service);
GR_API gr_status gr_service_rest(gr_service *service);
GR_API gr_status gr_service_close(gr_service *service);

// The rest of a forward pass, for an engine without a GPU. `position` is that of the first row; rows follow each
// other without gaps, and position 0 starts a block's state afresh. x is [rows][streams][width] where it has streams.
// A ring has position p at p % ring. The caller makes it long enough for a later call to go back over rejected rows.

// rms(x) * weight, each stream by itself. `weight` is [streams][width].
GR_API gr_status gr_rms_norm(gr_pool *pool, const float *x, const float *weight, int rows, int streams, int width,
                             float epsilon, float *out);
// x = silu(x / divisor).
GR_API gr_status gr_silu_in_place(float *x, int count, float divisor);
// gate = gelu(gate) * up. The rows of `up` start `stride` values apart.
GR_API gr_status gr_geglu_in_place(gr_pool *pool, float *gate, const float *up, int rows, int width, int stride);
// x = cap * tanh(x / cap).
GR_API gr_status gr_cap_in_place(gr_pool *pool, float *x, int count, float cap);
// The mean over streams of sigmoid(gates) * x.
GR_API gr_status gr_read_streams(gr_pool *pool, const float *x, const float *gates, int rows, int streams, int width,
                                 float *out);
// x[stream] += output * 2 sigmoid(inject[stream] / streams), or `output * scale` if `inject` is null.
GR_API gr_status gr_write_streams(gr_pool *pool, float *x, const float *output, const float *inject, float scale,
                                  int rows, int streams, int width);
// out[stream] = value, gated by how well the stream's key and query match.
GR_API gr_status gr_gate_ngram(gr_pool *pool, const float *keys, const float *queries, const float *value, int rows,
                               int streams, int width, float *out);

// mHC, as SinkhornMixer in models/blocks.py. It mixes x in place, and leaves `inject` for gr_write_streams. If `logits`
// is null, `out` is the streams' mean and nothing else is written.
GR_API gr_status gr_sinkhorn_mix(gr_pool *pool, float *x, const float *logits, const float *scales, const float *base,
                                 int iterations, float epsilon, int rows, int width, float *inject, float *out);

// Attention over the streams that `mask` names, as DepthMix in models/depth_blocks.py.
// The rows of `out` are `stride` apart.
GR_API gr_status gr_mix_depth(gr_pool *pool, const float *x, int mask, const float *query, float epsilon, int rows,
                              int streams, int width, float *out, int stride);
// Each row of `pairs` is an input and then a message.
GR_API gr_status gr_add_message(gr_pool *pool, const float *pairs, const float *gain, const float *forget, int rows,
                                int width, float *out);

// The best `used` of `count` logits, best first, and their softmax, or their shares of the sum of their `sigmoid`s.
GR_API gr_status gr_route(gr_pool *pool, const float *logits, int rows, int count, int used, int sigmoid,
                          int32_t *chosen, float *weights);
// Leaves only the logits of the `used` highest sigmoid(logit) + bias. The others become minus infinity.
GR_API gr_status gr_choose_with_bias(gr_pool *pool, float *logits, const float *bias, int rows, int count, int used);
// Adds the outputs in order, by `weights * scale`, then `shared * sigmoid(shared_gate)`. Those may be null.
GR_API gr_status gr_weigh_experts(gr_pool *pool, const float *outputs, const float *weights, const float *shared,
                                  const float *shared_gate, float scale, int rows, int used, int width, float *out);

typedef struct {
    const float *taps;  // [tap_count][channels]; the last is the current row's
    float *history;     // [ring][channels], at least (tap_count - 1) * dilation
    int32_t channels, tap_count, dilation, ring;
} gr_convolution;

// (x + its convolution) * scale, stored in or added to `out`, whose rows are `stride` apart. `dynamic`, which may be
// null, has more taps for each of `heads` runs of channels, the current row's first.
GR_API gr_status gr_short_conv(gr_pool *pool, const gr_convolution *block, int position, int rows, const float *x,
                               const float *dynamic, int heads, float scale, float *out, int stride, int adds);

// silu of a causal depthwise convolution.
GR_API gr_status gr_convolve(gr_pool *pool, const gr_convolution *block, int position, int rows, const float *x,
                             float *out);

typedef struct {
    const float *decay_rate, *time_bias, *norm;
    float *memory;   // [value_heads][key dimension][value dimension]
    float *journal;  // [rows][value_heads][key, value, decay, rate, KDA's decays]: rows yet to be taken in
    int32_t key_heads, value_heads, head_size;
    int32_t silu_gate;  // instead of the sigmoid
    int32_t grouped;    // as in models/mixer_blocks.py
    float epsilon;
    float floor;  // KDA's, or 0. Alpha and its bias then have a value for each channel
} gr_delta_net;

// The recurrence and the gated norm. `qkv` has been through its convolution. The memory takes in the journal's first
// `accepted` rows, then the first `certain` of these. The others become the journal.
GR_API gr_status gr_run_delta_net(gr_pool *pool, const gr_delta_net *block, int position, int rows, int accepted,
                                  int certain, const float *qkv, const float *gate, const float *alpha,
                                  const float *beta, float *out);

typedef struct {
    const double *frequencies;  // [pairs], in radians a position
    int32_t pairs, adjacent;
    const int32_t *axes;    // M-RoPE: [pairs], each below 3. Null without it
    const int32_t *shifts;  // [positions][3]: what each axis adds to a position
} gr_rope;

typedef struct {
    gr_rope rope;
    const float *query_norm, *key_norm;
    float *keys;    // [whole blocks][head_size]
    float *recent;  // [ring][head_size], at least block_tokens: the raw keys of single tokens
    int32_t heads, head_size, block_tokens, kept_blocks, ring;
    float epsilon;
    // KeyPooling's, or null. With them a raw key is followed by its gate, and a query by its heads' weights.
    const float *key_bias, *positions;
} gr_indexer;

// kept[row] is the best `kept_blocks` of the row's whole blocks, or all of them, ascending. Overwrites `query`.
// If that is null it only stores the keys.
GR_API gr_status gr_select_blocks(gr_pool *pool, const gr_indexer *block, int position, int rows, float *query,
                                  const float *key, int32_t *kept);

// A tile has one head's keys, [head_size][GR_KV_TILE], or its values, [GR_KV_TILE][head_size]. They are halves, or int8
// codes, which come after their scales: halves, [head_size / GR_KV_GROUP][GR_KV_TILE].
enum { GR_KV_TILE = 16, GR_KV_GROUP = 32 };  // tokens, and dimensions

typedef struct {
    gr_rope rope;
    const float *query_norm, *key_norm;  // may be null
    const float *sinks;                  // [heads]: one more score in each softmax. May be null
    uint16_t *keys, *values;             // [tiles][kv_heads][a tile]
    int32_t heads, kv_heads, head_size;  // the size is a multiple of 64
    int32_t gated;                       // each head of the query is followed by its output gate
    int32_t block_tokens, kept_blocks;   // the indexer's
    int32_t window, ring;                // with a window, the tiles are a ring of this many tokens
    int32_t int8;
    float scale, epsilon;
    const float *bias;  // [GR_RELATIVE][distances], for queries from gr_relative_query
    int32_t distances;  // or 0
    int32_t rope_lead;  // what RoPE adds to a position
} gr_attention;

// Joins each head's query, gate, state and sink in `out`, and shrinks `key` in place. `relative` is a gr_relative.
GR_API gr_status gr_relative_query(gr_pool *pool, const gr_attention *block, int position, int rows,
                                   const void *relative, const float *query, const float *gate, const float *states,
                                   const float *sinks, float *key, float *out);

// A row sees its `kept` blocks and what follows its last whole block. If `kept` is null it sees its last `window`
// tokens, or all if that is 0. Overwrites `query` and `key`. If `query` is null it only fills the KV cache,
// and if `key` is null it only reads it. With a window, a row also sees the next ahead[row] rows, unless that is null.
GR_API gr_status gr_attend(gr_pool *pool, const gr_attention *block, int position, int rows, float *query, float *key,
                           const float *value, const int32_t *kept, const int32_t *ahead, float *out);

// A vision tower's operations, whose widths may be any. The first is activation(x @ weights.T + bias).
enum { GR_NO_ACTIVATION, GR_TANH_GELU, GR_EXACT_GELU };
GR_API gr_status gr_tower_linear(gr_pool *pool, const float *weights, const float *bias, int outputs, const float *x,
                                 int rows, int columns, int activation, float *out);

// Every row sees every other. Queries and keys are [heads][rows][head_size], values [heads][head_size][rows], and
// `out` [rows][heads][head_size].
GR_API gr_status gr_tower_attend(gr_pool *pool, const float *queries, const float *keys, const float *values, int heads,
                                 int rows, int head_size, float *out);
