// Attention's inputs: norms and RoPE, into the queries' buffers and the caches.
#pragma once
#include "kv_cache.cuh"

struct HeadInputs {
    const float *query, *key, *value, *index_query, *index_key;  // a row a token
};

struct HeadWeights {
    const float *query_norm, *key_norm, *index_query_norm, *index_key_norm;  // null where there is no norm
    const float *frequencies;                                                // (ROPE_DIMS / 2)
    int64_t row_pairs, column_pairs;                                         // M-RoPE's sections
    const float *index_key_bias, *index_positions;                           // if LATENT
    int64_t rope_lead;                                                       // what RoPE adds to a position
};

// What a pair rotates by. M-RoPE's time, row and column take turns, and time has the pairs that are left over.
GR_FN int rope_position(const HeadWeights &weights, const KvCache &cache, int position, int pair) {
    position += weights.rope_lead;
    if (!cache.rope_shifts) return position;
    int axis = pair % 3, section = axis == 1 ? weights.row_pairs : weights.column_pairs;
    return position + cache.rope_shifts[3 * position + (pair < 3 * section ? axis : 0)];
}

// One warp, which is the whole block. Lane i has values i, i + 32 and so on; `head` gets the result.
template <class H, int SIZE>
GR_FN void normalize_and_rotate(float (&values)[SIZE / 32], const float *norm, float epsilon,
                                const HeadWeights &weights, const KvCache &cache, int position, float *head) {
    int lane = threadIdx.x;
    float squares = 0.0f;
    GR_UNROLL for (int j = 0; j < SIZE / 32; j++) squares = fmaf(values[j], values[j], squares);
    float scale = inverse_rms(fold<32>(squares), SIZE, epsilon);
    GR_UNROLL for (int j = 0; j < SIZE / 32; j++) {
        head[32 * j + lane] = norm ? values[j] * scale * norm[32 * j + lane] : values[j];
    }
    __syncthreads();
    for (int pair = lane; pair < H::ROPE_DIMS / 2; pair += 32) {
        int first = H::ADJACENT ? 2 * pair : pair, second = first + (H::ADJACENT ? 1 : H::ROPE_DIMS / 2);
        float sine, cosine, a = head[first], b = head[second];
        sincosf((float)rope_position(weights, cache, position, pair) * weights.frequencies[pair], &sine, &cosine);
        head[first] = a * cosine - b * sine;
        head[second] = b * cosine + a * sine;
    }
    __syncthreads();
}

// A block's key as the mean of its normalised keys, each channel by its own softmax. `raw_key` gives a token's.
template <class H, class RawKey>
GR_FN void weigh_keys(RawKey raw_key, const HeadWeights &weights, float *head) {
    constexpr int SIZE = H::INDEX_SIZE, EACH = SIZE / 32;
    float sums[EACH] = {}, totals[EACH] = {}, tops[EACH];
    for (int token = 0; token < H::BLOCK_TOKENS; token++) {
        const float *raw = raw_key(token) + threadIdx.x;
        float values[EACH], sum = 0.0f, squares = 0.0f;
        GR_UNROLL for (int j = 0; j < EACH; j++) sum += values[j] = raw[32 * j];
        float mean = fold<32>(sum) / SIZE;
        GR_UNROLL for (int j = 0; j < EACH; j++) values[j] -= mean, squares = fmaf(values[j], values[j], squares);
        float scale = inverse_rms(fold<32>(squares), SIZE, GR_KEY_NORM_EPSILON);
        GR_UNROLL for (int j = 0; j < EACH; j++) {
            int d = 32 * j + threadIdx.x;
            float key = fmaf(values[j] * scale, weights.index_key_norm[d], weights.index_key_bias[d]);
            float logit = raw[SIZE + 32 * j] + weights.index_positions[token * SIZE + d];
            float before = token ? tops[j] : logit, top = tops[j] = fmaxf(before, logit);
            float fade = expf(before - top), share = expf(logit - top);
            sums[j] = fmaf(sums[j], fade, share * key), totals[j] = fmaf(totals[j], fade, share);
        }
    }
    GR_UNROLL for (int j = 0; j < EACH; j++) head[32 * j + threadIdx.x] = sums[j] / totals[j];
}

// The key of the block that this row opens, if the step completes it. Row 0 stands in for a block that began in an
// earlier step; since only it reads the earlier raw keys, it can also add this step's.
template <class H>
GR_FN void pool_block_key(const float *raw, const HeadWeights &weights, const KvCache &cache, int start, int row,
                          int rows, float epsilon, float *head) {
    constexpr int SIZE = H::INDEX_SIZE, TOKENS = H::BLOCK_TOKENS, RING = H::RAW_KEYS, WIDTH = H::RAW_WIDTH;
    int lane = threadIdx.x, block = (start + row) / TOKENS, end = start + rows;
    if ((row == 0 || (start + row) % TOKENS == 0) && (block + 1) * TOKENS <= end) {
        auto raw_key = [&](int token) -> const float * {
            int position = block * TOKENS + token;
            return position >= start ? raw + (position - start) * WIDTH : cache.raw_keys + position % RING * WIDTH;
        };
        if constexpr (H::LATENT) {
            weigh_keys<H>(raw_key, weights, head);
        } else {
            float values[SIZE / 32] = {};
            GR_UNROLL for (int token = 0; token < TOKENS; token++) {
                GR_UNROLL for (int j = 0; j < SIZE / 32; j++) values[j] += raw_key(token)[32 * j + lane] / TOKENS;
            }
            const float *norm = weights.index_key_norm;
            normalize_and_rotate<H, SIZE>(values, norm, epsilon, weights, cache, block * TOKENS, head);
        }
        for (int i = lane; i < SIZE; i += 32) cache.block_keys[(int64_t)block * SIZE + i] = to_half(head[i]);
    }
    if (row > 0) return;
    for (int position = max(start, end - RING); position < end; position++) {
        float key[WIDTH / 32];
        GR_UNROLL for (int j = 0; j < WIDTH / 32; j++) key[j] = raw[(position - start) * WIDTH + 32 * j + lane];
        GR_UNROLL for (int j = 0; j < WIDTH / 32; j++) cache.raw_keys[position % RING * WIDTH + 32 * j + lane] = key[j];
    }
}

// The other layers have pushed them out of L2 since the last step, and each would be waited for in turn.
template <class H>
GR_FN void prefetch_weights(const HeadWeights &weights) {
    auto ask_for = [](const float *vector, int size) {
        if (vector && 16 * threadIdx.x < size) prefetch_line(vector + 16 * threadIdx.x);
    };
    ask_for(weights.query_norm, H::SIZE), ask_for(weights.key_norm, H::SIZE);
    ask_for(weights.index_query_norm, H::INDEX_SIZE), ask_for(weights.index_key_norm, H::INDEX_SIZE);
    ask_for(weights.frequencies, H::ROPE_DIMS / 2);
}

// A warp a head. Grid: (query heads, KV heads, and with an indexer its query heads and one for its key; rows).
// Without `in.query` it only fills the caches, and the grid leaves out both kinds of query head.
template <class H>
__global__ void __launch_bounds__(32)
    prepare_heads(HeadInputs in, HeadWeights weights, KvCache caches, Places places, float epsilon,
                  uint16_t *queries, uint16_t *index_queries) {
    constexpr int SIZE = H::SIZE;
    __shared__ float head[SIZE > H::INDEX_SIZE ? SIZE : H::INDEX_SIZE];
    Place place = places[blockIdx.y];
    KvCache cache = caches.of(places, place);
    int lane = threadIdx.x, task = blockIdx.x, position = place.position_of(blockIdx.y);
    if (places.by_row) prefetch_weights<H>(weights);
    await_inputs();
    int64_t row = blockIdx.y;
    if (!in.query) task += H::HEADS + (task < H::KV_HEADS ? 0 : H::INDEX_HEADS);
    if (task < H::HEADS + H::KV_HEADS) {
        bool is_query = task < H::HEADS;
        int kv_head = task - H::HEADS;
        int64_t kv_row = (row * H::KV_HEADS + kv_head) * SIZE;
        const float *source = is_query ? in.query + (row * H::HEADS + task) * H::QUERY_STRIDE : in.key + kv_row;
        float values[SIZE / 32], carried[SIZE / 32];
        GR_UNROLL for (int j = 0; j < SIZE / 32; j++) {
            values[j] = source[32 * j + lane];
            carried[j] = is_query ? 0.0f : in.value[kv_row + 32 * j + lane];
        }
        const float *norm = is_query ? weights.query_norm : weights.key_norm;
        normalize_and_rotate<H, SIZE>(values, norm, epsilon, weights, cache, position, head);
        if (is_query) {
            for (int i = lane; i < SIZE; i += 32) queries[(row * H::HEADS + task) * SIZE + i] = to_half(head[i]);
            return;
        }
        uint8_t *record = record_to_write<H>(cache, position);
        GR_UNROLL for (int j = 0; j < SIZE / 32; j++) {
            store_in_record<H>(record, kv_head * SIZE + 32 * j + lane, head[32 * j + lane]);
            if (!H::LATENT) store_in_record<H>(record, (H::KV_HEADS + kv_head) * SIZE + 32 * j + lane, carried[j]);
        }
    } else if constexpr (H::INDEX_HEADS > 0) {
        task -= H::HEADS + H::KV_HEADS;
        if (task == H::INDEX_HEADS) {
            const float *raw = in.index_key + place.first_row * H::RAW_WIDTH;
            pool_block_key<H>(raw, weights, cache, place.position, row - place.first_row, place.rows, epsilon, head);
            return;
        }
        int64_t at = (row * H::INDEX_HEADS + task) * H::INDEX_SIZE + lane;
        float values[H::INDEX_SIZE / 32];
        const float *source = in.index_query + row * H::INDEX_QUERY_WIDTH + task * H::INDEX_SIZE + lane;
        GR_UNROLL for (int j = 0; j < H::INDEX_SIZE / 32; j++) values[j] = source[32 * j];
        normalize_and_rotate<H, H::INDEX_SIZE>(values, weights.index_query_norm, epsilon, weights, cache, position,
                                               head);
        GR_UNROLL for (int j = 0; j < H::INDEX_SIZE / 32; j++) {
            index_queries[at + 32 * j] = to_half(head[32 * j + lane]);
        }
    }
}
