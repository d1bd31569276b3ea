// Attention over an f16 or int8 KV cache. A prefill chunk stores all its rows first; then each row attends by itself.
#include "floats.h"
#include "kv_tiles.h"
#include "pool.h"
#include "rope.h"

typedef struct {
    gr_attention block;
    const gr_kernels *kernels;
    int position, rows;
    float *query, *key, *out;
    const float *value;
    const int32_t *kept, *ahead;
} attending;

static float *query_of(const attending *job, int row, int head) {
    int width = job->block.head_size * (1 + job->block.gated) + (job->block.distances ? 2 * GR_RELATIVE : 0);
    return job->query + ((size_t)row * job->block.heads + head) * width;
}

static size_t tile_halves(const gr_attention *block) {
    return (size_t)gr_token_halves(block->head_size, block->int8) * GR_KV_TILE;
}

static int place_of(const gr_attention *block, int position) {
    return block->window ? position % block->ring : position;
}

static void prepare_head(const gr_attention *block, const float *norm, const float *turns, float *head) {
    if (norm) gr_normalize(head, norm, block->head_size, block->epsilon, head);
    gr_rope_apply(&block->rope, turns, head);
}

// Codes are rounded against the scale as it is stored. A NaN lives on in its group's scale.
static uint16_t quantize_group(const float *x, int8_t *codes) {
    uint32_t largest = 0;
    for (int d = 0; d < GR_KV_GROUP; d++) largest = gr_magnitude(x[d]) > largest ? gr_magnitude(x[d]) : largest;
    uint16_t scale = gr_to_half(gr_float(largest) / 127.0f);
    float inverse = scale ? 1.0f / gr_half(scale) : 0.0f;
    for (int d = 0; d < GR_KV_GROUP; d++) {
        float code = (x[d] * inverse + GR_ROUNDER) - GR_ROUNDER;
        codes[d] = (int8_t)(code > 127.0f ? 127.0f : code > -127.0f ? code : -127.0f);
    }
    return scale;
}

// One token's key or value, whose dimension d goes to element `first + d * step` of the tile.
static void store_head(const gr_attention *block, const float *x, uint16_t *tile, int token, int first, int step) {
    int8_t *stored = gr_tile_codes(tile, block->head_size), codes[GR_KV_GROUP];
    uint16_t halves[GR_KV_GROUP];
    for (int group = 0; group < block->head_size / GR_KV_GROUP; group++, x += GR_KV_GROUP) {
        int at = first + group * GR_KV_GROUP * step;
        if (block->int8) {
            tile[group * GR_KV_TILE + token] = quantize_group(x, codes);
            for (int d = 0; d < GR_KV_GROUP; d++) stored[at + d * step] = codes[d];
        } else {
            for (int d = 0; d < GR_KV_GROUP; d++) halves[d] = gr_to_half(x[d]);
            for (int d = 0; d < GR_KV_GROUP; d++) tile[at + d * step] = halves[d];
        }
    }
}

static void store_row(void *argument, gr_worker *worker, int row) {
    const attending *job = argument;
    const gr_attention *block = &job->block;
    int position = job->position + row, place = place_of(block, position);
    int size = block->head_size, token = place % GR_KV_TILE;
    float *turns = worker->scratch;
    gr_rope_turns(&block->rope, position + block->rope_lead, turns);
    for (int head = 0; job->query && head < block->heads; head++)
        prepare_head(block, block->query_norm, turns, query_of(job, row, head));
    for (int head = 0; job->key && head < block->kv_heads; head++) {
        size_t from = ((size_t)row * block->kv_heads + head) * size;
        size_t tile = ((size_t)(place / GR_KV_TILE) * block->kv_heads + head) * tile_halves(block);
        prepare_head(block, block->key_norm, turns, job->key + from);
        store_head(block, job->key + from, block->keys + tile, token, token, GR_KV_TILE);
        store_head(block, job->value + from, block->values + tile, token, token * size, 1);
    }
}

static int list_tokens(const attending *job, int row, int32_t *tokens) {
    int end = job->position + row + 1, span = job->block.block_tokens, count = 0, rest = 0;
    if (job->kept) {
        const int32_t *kept = job->kept + (size_t)row * job->block.kept_blocks;
        for (int i = 0; i < gr_min(end / span, job->block.kept_blocks); i++)
            for (int within = 0; within < span; within++) tokens[count++] = kept[i] * span + within;
        rest = end / span * span;
    } else if (job->block.window) {
        int first = gr_max(end - job->block.window, 0);
        if (job->ahead) end += job->ahead[row];
        for (int at = first; at < end; at++) tokens[count++] = place_of(&job->block, at);
        rest = end;
    }
    while (rest < end) tokens[count++] = rest++;
    return count;
}

static size_t most_tokens(const attending *job) { return gr_round_up(job->position + job->rows, GR_LANES); }
static int pairs_in_group(const gr_attention *block) { return gr_parts(block->heads / block->kv_heads, 2); }

// Adjacent items are the same heads of adjacent rows, which read the same keys and values.
static void attend_pair(void *argument, gr_worker *worker, int item) {
    const attending *job = argument;
    const gr_attention *block = &job->block;
    int row = item % job->rows, pair = item / job->rows, group = block->heads / block->kv_heads;
    int kv_head = pair / pairs_in_group(block), first = pair % pairs_in_group(block) * 2;
    int next_head = worker->next == GR_NO_ITEM ? kv_head : worker->next / job->rows / pairs_in_group(block);
    int32_t *tokens = worker->scratch;
    gr_attending heads = {
        .heads = gr_min(2, group - first),
        .head_size = block->head_size,
        .scale = block->scale,
        .sinks = block->sinks ? block->sinks + kv_head * group + first : NULL,
        .bias = block->bias,
        .distances = block->distances,
        .keys = block->keys + kv_head * tile_halves(block),
        .values = block->values + kv_head * tile_halves(block),
        .tile_stride = block->kv_heads * tile_halves(block),
        .int8 = block->int8,
        .tokens = tokens,
        .count = list_tokens(job, row, tokens),
        .cold = row == 0 && (first == 0 || worker->cold),
        .next_keys = next_head == kv_head ? NULL : block->keys + next_head * tile_halves(block),
    };
    for (int h = 0, head = kv_head * group + first; h < heads.heads; h++, head++) {
        heads.queries[h] = query_of(job, row, head);
        heads.scores[h] = (float *)worker->scratch + (1 + h) * most_tokens(job);
        heads.out[h] = job->out + ((size_t)row * block->heads + head) * block->head_size;
    }
    job->kernels->attend(&heads);
    for (int h = 0; block->gated && h < heads.heads; h++)
        for (int d = 0; d < block->head_size; d++)
            heads.out[h][d] *= gr_sigmoid(heads.queries[h][block->head_size + d]);
}

gr_status gr_attend(gr_pool *pool, const gr_attention *block, int position, int rows, float *query, float *key,
                    const float *value, const int32_t *kept, const int32_t *ahead, float *out) {
    attending job = {*block, gr_pool_kernels(pool), position, rows, query, key, out, value, kept, ahead};
    gr_phase store = {&job, rows, store_row, NULL};
    gr_phase attend = {&job, rows * block->kv_heads * pairs_in_group(block), attend_pair, NULL};
    gr_status status = gr_pool_each(pool, store, sizeof job, block->head_size * sizeof(float));
    if (status != GR_OK || !query) return status;
    return gr_pool_each(pool, attend, sizeof job, 3 * most_tokens(&job) * sizeof(float));
}
