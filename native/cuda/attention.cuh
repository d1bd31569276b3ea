// Attention on tensor cores: dense, sliding or over the indexer's blocks. A query's keys are cut into SPLITS spans
// whose length depends on its position alone; one kernel attends within each span, and a second joins the spans.
#pragma once
#include "kv_cache.cuh"

constexpr int KEYS_AT_ONCE = 16, STAGE_THREADS = 256, WIDEST = 256, ATTEND_LINES = 64;
constexpr float UNSEEN = -3.0e38f;

// The tokens that one query attends to, as a list.
template <class H, int SPLITS>
struct Visible {
    static constexpr int KEPT_TOKENS = H::KEPT_BLOCKS * H::BLOCK_TOKENS;
    int count, span, skipped;  // `skipped` tokens lie in blocks that the indexer left out, or before the window

    GR_FN Visible(int position) {
        skipped = H::INDEX_HEADS ? max((position + 1) / H::BLOCK_TOKENS * H::BLOCK_TOKENS - KEPT_TOKENS, 0) : 0;
        if constexpr (H::WINDOW > 0) skipped = max(position + 1 - H::WINDOW, 0);
        count = position + 1 - skipped;
        span = ceil_div(count, SPLITS * KEYS_AT_ONCE) * KEYS_AT_ONCE;
    }

    // Entries past the end repeat the last token, so that they can be loaded and then masked.
    GR_FN int token(int entry, const int *selected) const {
        entry = min(entry, count - 1);
        if (skipped == 0 || entry >= KEPT_TOKENS) return entry + skipped;
        return selected[entry / H::BLOCK_TOKENS] * H::BLOCK_TOKENS + entry % H::BLOCK_TOKENS;
    }
};

// Copies the blocks that a step's rows will read from RAM to their places in VRAM, unless they are there. Of those
// that want one place, the first to claim it gets it, and the others are read from RAM.
// Grid: (KEPT_BLOCKS + 1, rows).
template <class H>
__global__ void __launch_bounds__(STAGE_THREADS) stage_blocks(KvCache caches, const int *selected, Places places) {
    constexpr int QUADS = H::BLOCK_TOKENS * H::RECORD_BYTES / 16;
    await_inputs();
    Place place = places[blockIdx.y];
    KvCache cache = caches.of(places, place);
    Visible<H, 1> visible(place.position_of(blockIdx.y));
    int entry = blockIdx.x * H::BLOCK_TOKENS;
    if (entry >= visible.count) return;
    int block = visible.token(entry, selected + blockIdx.y * H::KEPT_BLOCKS) / H::BLOCK_TOKENS;
    int spot = spot_of<H>(cache, block);
    bool copies = threadIdx.x == 0 && atomicExch(cache.claims + spot, place.serial) != place.serial &&
                  cache.tags[spot] != block;
    if (!__syncthreads_or(copies)) return;
    if (threadIdx.x == 0) cache.tags[spot] = block;
    const uint4 *source = (const uint4 *)cache.host + (int64_t)block * QUADS;
    uint4 *target = (uint4 *)cache.records + (int64_t)spot * QUADS;
    for (int i = threadIdx.x; i < QUADS; i += STAGE_THREADS) target[i] = __ldcv(source + i);
}

// How the product of a query and a key becomes a score.
struct Scoring {
    const float4 *whole_queries, *bias;  // with a relative position bias: each query's state, and each distance's bias
    float scale;

    template <class H>
    GR_FN float of(float product, int64_t head, int distance) const {
        if (H::DISTANCES == 0 || distance >= H::DISTANCES) return product * scale;
        const float4 *state = whole_queries + (head * H::QUERY_STRIDE + 2 * H::SIZE) / 4;
        float sum = 0.0f;
        GR_UNROLL for (int i = 0; i < GR_RELATIVE / 4; i++) sum += dot(state[i], bias[distance * (GR_RELATIVE / 4) + i]);
        return product * scale + sum;
    }
};

struct Spans {
    float4 *partials;  // (rows, HEADS, SPLITS, SIZE), not yet divided
    float2 *totals;    // (rows, HEADS, SPLITS): the highest score, and the sum of exp(score - highest)
};

// Which key of a tile a lane's score i belongs to.
GR_FN int own_key(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// The softmax so far of a warp's 16 lines, each a query head of some row, and its weighed sum of values. With g and t
// as in multiply_tiles, a lane has lines g and g + 8, which are h = 0 and 1.
// A sum does not mind which dimension sits in which column of a tile, so a lane always loads 16 contiguous bytes.
// Registers hold the sums of WIDEST dimensions, so a wider head takes several warps, which all compute its scores.
template <class H>
struct RunningSoftmax {
    static constexpr int PARTS = ceil_div(H::SIZE, WIDEST), WIDTH = H::SIZE / PARTS;
    float mixed[WIDTH / 64][8][4] = {}, highest[2] = {UNSEEN, UNSEEN}, total[2] = {};

    // Takes in KEYS more. These load eight halves: `query(h, j)` quad 4j + t, `key(tile, quad)` of key 8 * tile + g, and
    // `value(i, quad)` of own_key(i). `score(h, key, product)` is UNSEEN where the line does not see that key.
    template <int KEYS, class Query, class Key, class Value, class Score>
    GR_FN void add(Query query, Key key, Value value, Score score) {
        int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float scores[KEYS / 8][4] = {};
        constexpr int IN_FLIGHT = FEWER_LOADS && H::SIZE > 128 ? 8 >> FEWER_LOADS : H::SIZE / 32;
#pragma unroll IN_FLIGHT
        for (int j = 0; j < H::SIZE / 32; j++) {
            uint4 upper = query(0, j), lower = query(1, j);
            GR_UNROLL for (int tile = 0; tile < KEYS / 8; tile++) {
                uint4 k = key(tile, 4 * j + t);
                multiply_tiles(scores[tile], {upper.x, lower.x, upper.y, lower.y}, {k.x, k.y});
                multiply_tiles(scores[tile], {upper.z, lower.z, upper.w, lower.w}, {k.z, k.w});
            }
        }

        uint32_t shares[KEYS / 16][4];
        float fade[2];
        GR_UNROLL for (int h = 0; h < 2; h++) {
            float mine[KEYS / 4], top = highest[h];
            GR_UNROLL for (int i = 0; i < KEYS / 4; i++) {
                top = fmaxf(top, mine[i] = score(h, own_key(i), scores[i / 2][2 * h + i % 2]));
            }
            top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
            top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
            fade[h] = __expf(highest[h] - top), highest[h] = top;
            total[h] *= fade[h];
            GR_UNROLL for (int i = 0; i < KEYS / 4; i++) total[h] += mine[i] = __expf(mine[i] - top);
            GR_UNROLL for (int i = 0; i < KEYS / 8; i++) {
                shares[i / 2][h + i % 2 * 2] = to_halves(mine[2 * i], mine[2 * i + 1]);
            }
        }
        GR_UNROLL for (int i = 0; i < WIDTH / 2; i++) mixed[i / 32][i / 4 % 8][i % 4] *= fade[i % 4 / 2];

        // Column n of tile (j, i) is dimension 64j + 8n + i.
        GR_UNROLL for (int step = 0; step < KEYS / 16 * (WIDTH / 64); step++) {
            int sixteen = step / (WIDTH / 64), j = step % (WIDTH / 64);
            uint4 v[4];
            GR_UNROLL for (int i = 0; i < 4; i++) v[i] = value(4 * sixteen + i, 8 * j + g);
            GR_UNROLL for (int i = 0; i < 8; i++) {
                uint32_t picks = i % 2 ? 0x7632 : 0x5410;
                multiply_tiles(mixed[j][i], shares[sixteen],
                               {gr_pick_bytes(word_of(v[0], i / 2), word_of(v[1], i / 2), picks),
                                gr_pick_bytes(word_of(v[2], i / 2), word_of(v[3], i / 2), picks)});
            }
        }
    }

    // The whole warp calls this. `at` counts the spans of all heads and rows, and is -1 for a line that is idle.
    GR_FN void store(int h, int64_t at, int part, const Spans &spans) const {
        int t = threadIdx.x % 4;
        float sum = fold<4>(total[h]);
        if (at < 0) return;
        if (t == 0 && part == 0) spans.totals[at] = {highest[h], sum};
        GR_UNROLL for (int quad = 0; quad < WIDTH / 16; quad++) {
            int j = quad / 4, c = 2 * h + quad / 2 % 2, i = quad % 2 * 4;
            spans.partials[(at * PARTS + part) * (WIDTH / 4) + 16 * j + 4 * t + quad % 4] = {
                mixed[j][i][c], mixed[j][i + 1][c], mixed[j][i + 2][c], mixed[j][i + 3][c]};
        }
    }
};

// For a decode step, or where an indexer gives each row its own keys. One warp takes up to 16 query heads of one row
// and KV head, and nothing passes through shared memory. Grid: (SPLITS, KV_HEADS times their warps, rows).
template <class H, int SPLITS>
__global__ void __launch_bounds__(32)
    attend_spans(const uint4 *queries, KvCache caches, const int *selected, Places places, Scoring scoring,
                 Spans spans) {
    using Softmax = RunningSoftmax<H>;
    constexpr int TEAMS = ceil_div(H::HEADS / H::KV_HEADS, 16), GROUP = H::HEADS / H::KV_HEADS / TEAMS;
    constexpr int QUADS = H::SIZE / 8;
    int team = blockIdx.y / Softmax::PARTS, kv_head = team / TEAMS, part = blockIdx.y % Softmax::PARTS;
    int g = threadIdx.x / 4, t = threadIdx.x % 4, split = blockIdx.x, row = blockIdx.z;
    Place place = places[row];
    KvCache cache = caches.of(places, place);
    Visible<H, SPLITS> visible(place.position_of(row));
    int begin = split * visible.span, end = min(begin + visible.span, visible.count);
    selected += (int64_t)row * H::KEPT_BLOCKS;
    int keys = kv_head * QUADS, values = keys + !H::LATENT * H::KV_HEADS * QUADS + part * Softmax::WIDTH / 8;
    // A step has too few warps to hide the latency of VRAM. Half of the lanes ask for keys, and half for values.
    auto prefetch_turn = [&](int first) {
        constexpr int OCTET_BYTES = H::INT8 ? 8 : 16;
        if (H::STREAMED || !places.by_row || first >= end) return;
        const uint8_t *record = record_of<H>(cache, visible.token(first + threadIdx.x % KEYS_AT_ONCE, selected));
        bool has_key = threadIdx.x < KEYS_AT_ONCE;
        GR_UNROLL for (int octet = 0; octet < QUADS; octet += 64 / OCTET_BYTES) {
            const uint8_t *line = record + ((has_key ? keys : values) + octet) * OCTET_BYTES;
            if (has_key || 8 * octet < Softmax::WIDTH) prefetch_line(line);
        }
    };
    if (H::INDEX_HEADS) await_inputs();  // only then is it known which tokens
    prefetch_turn(begin), prefetch_turn(begin + KEYS_AT_ONCE);
    if (!H::INDEX_HEADS) await_inputs();
    if (begin >= end) return;
    int64_t head[2];  // over all rows
    GR_UNROLL for (int h = 0; h < 2; h++) head[h] = (int64_t)row * H::HEADS + team * GROUP + min(g + 8 * h, GROUP - 1);

    Softmax softmax;
    for (int first = begin; first < end; first += KEYS_AT_ONCE) {
        prefetch_turn(first + 2 * KEYS_AT_ONCE);
        const uint8_t *key[2], *value[4];
        GR_UNROLL for (int i = 0; i < 2; i++) key[i] = record_of<H>(cache, visible.token(first + 8 * i + g, selected));
        GR_UNROLL for (int i = 0; i < 4; i++) value[i] = record_of<H>(cache, visible.token(first + own_key(i), selected));
        softmax.template add<KEYS_AT_ONCE>(
            [&](int h, int j) { return queries[head[h] * QUADS + 4 * j + t]; },
            [&](int tile, int quad) { return load_halves<H>(key[tile], keys + quad); },
            [&](int i, int quad) { return load_halves<H>(value[i], values + quad); },
            [&](int h, int number, float product) {
                int distance = visible.count - 1 - first - number;
                return first + number < end ? scoring.of<H>(product, head[h], distance) : UNSEEN;
            });
    }
    GR_UNROLL for (int h = 0; h < 2; h++) softmax.store(h, g + 8 * h < GROUP ? head[h] * SPLITS + split : -1, part, spans);
}

// FlashAttention, for a prefill whose rows share their keys. The query heads of one KV head are counted row by row, and
// a block takes ATTEND_LINES of them in a single span. Keys and values pass through shared memory in tiles that begin
// at multiples of their length, so a line's bits do not depend on its neighbours.
// Grid: (enough for the rows from `first_row` up to `end_row`, KV_HEADS times their warps).
//   ahead: (rows), or null: with a window, how many later rows each sees too
template <class H>
__global__ void __launch_bounds__(2 * ATTEND_LINES, 2)
    attend_tiles(const uint4 *queries, KvCache cache, const Place *place, int first_row, int end_row, Scoring scoring,
                 Spans spans, const int *ahead) {
    using Softmax = RunningSoftmax<H>;
    constexpr int THREADS = 2 * ATTEND_LINES, GROUP = H::HEADS / H::KV_HEADS;
    constexpr int QUADS = H::SIZE / 8, VALUE_QUADS = Softmax::WIDTH / 8, KEYS = H::SIZE > 128 ? 16 : 4096 / H::SIZE;
    constexpr bool HOLDS_QUERIES = H::SIZE <= 128 && H::DISTANCES == 0 && FEWER_LOADS < 2;
    constexpr bool LOADS_AHEAD = H::SIZE <= (H::INT8 ? 128 : 256) && !FEWER_LOADS;  // where registers allow
    __shared__ uint4 key_tile[KEYS][QUADS + 4], value_tile[KEYS][VALUE_QUADS + 1];  // the padding spreads the banks
    int kv_head = blockIdx.y / Softmax::PARTS, part = blockIdx.y % Softmax::PARTS;
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, start = place->position, last_line = end_row * GROUP - 1;
    int first_line = first_row * GROUP + (gridDim.x - 1 - blockIdx.x) * ATTEND_LINES;  // those with most keys go first
    int own_line = first_line + threadIdx.x / 32 * 16 + g;
    auto begin_of = [&](int row) { return H::WINDOW ? max(start + row + 1 - H::WINDOW, 0) : 0; };
    auto end_of = [&](int row) { return start + row + 1 + (H::WINDOW && ahead ? ahead[row] : 0); };
    int begin = begin_of(first_line / GROUP), end = end_of(min(first_line + ATTEND_LINES - 1, last_line) / GROUP);

    int head[2], own_begin[2], own_end[2];
    uint4 held[2][HOLDS_QUERIES ? QUADS / 4 : 1];
    auto load_query = [&](int h, int j) { return queries[(int64_t)head[h] * QUADS + 4 * j + t]; };
    GR_UNROLL for (int h = 0; h < 2; h++) {
        int line = min(own_line + 8 * h, last_line), row = line / GROUP;
        head[h] = row * H::HEADS + kv_head * GROUP + line % GROUP, own_begin[h] = begin_of(row), own_end[h] = end_of(row);
        GR_UNROLL for (int j = 0; j < QUADS / 4 && HOLDS_QUERIES; j++) held[h][j] = load_query(h, j);
    }

    // Neighbouring threads share a token. With LOADS_AHEAD, the next tile is on its way while this one is worked on.
    constexpr int SHARING = THREADS / KEYS;
    int token = threadIdx.x / SHARING, quad = threadIdx.x % SHARING;
    uint4 next_keys[QUADS / SHARING], next_values[VALUE_QUADS / SHARING];
    auto load_tile = [&](int first) {
        const uint8_t *record = record_of<H>(cache, min(max(first + token, begin), end - 1));
        int keys = kv_head * QUADS + quad, values = keys + !H::LATENT * H::KV_HEADS * QUADS + part * VALUE_QUADS;
        GR_UNROLL for (int i = 0; i < QUADS / SHARING; i++) next_keys[i] = load_halves<H>(record, keys + i * SHARING);
        GR_UNROLL for (int i = 0; i < VALUE_QUADS / SHARING; i++) {
            next_values[i] = load_halves<H>(record, values + i * SHARING);
        }
    };

    Softmax softmax;
    if (LOADS_AHEAD) load_tile(begin / KEYS * KEYS);
    for (int first = begin / KEYS * KEYS; first < end; first += KEYS) {
        if (!LOADS_AHEAD) load_tile(first);
        __syncthreads();
        GR_UNROLL for (int i = 0; i < QUADS / SHARING; i++) key_tile[token][quad + i * SHARING] = next_keys[i];
        GR_UNROLL for (int i = 0; i < VALUE_QUADS / SHARING; i++) value_tile[token][quad + i * SHARING] = next_values[i];
        __syncthreads();
        if (LOADS_AHEAD) load_tile(first + KEYS);
        softmax.template add<KEYS>(
            [&](int h, int j) { return HOLDS_QUERIES ? held[h][HOLDS_QUERIES * j] : load_query(h, j); },
            [&](int tile, int at) { return key_tile[8 * tile + g][at]; },
            [&](int i, int at) { return value_tile[own_key(i)][at]; },
            [&](int h, int number, float product) {
                bool is_seen = first + number < own_end[h] && (!H::WINDOW || first + number >= own_begin[h]);
                return is_seen ? scoring.of<H>(product, head[h], own_end[h] - 1 - first - number) : UNSEEN;
            });
    }
    GR_UNROLL for (int h = 0; h < 2; h++) softmax.store(h, own_line + 8 * h <= last_line ? head[h] : -1, part, spans);
}

// Joins a head's spans and its sink, and applies its gate. A thread a dimension.
// Grid: (HEADS, rows, enough for SIZE).
template <class H, int SPLITS>
__global__ void __launch_bounds__(H::SIZE) join_spans(const float *partials, const float2 *totals, const float *query,
                                                      Places places, Activation out, const float *sinks) {
    __shared__ float shares[SPLITS];
    int64_t head = (int64_t)blockIdx.y * H::HEADS + blockIdx.x;
    Visible<H, SPLITS> visible(places[blockIdx.y].position_of(blockIdx.y));
    int spans = ceil_div(visible.count, visible.span), lane = threadIdx.x % 32;
    int dimension = blockIdx.z * blockDim.x + threadIdx.x;
    await_inputs();
    float2 mine[ceil_div(SPLITS, 32)];
    GR_UNROLL for (int i = 0; i < ceil_div(SPLITS, 32); i++) {
        mine[i] = totals[head * SPLITS + min(32 * i + lane, spans - 1)];
    }
    float gate_logit = H::GATED ? query[head * H::QUERY_STRIDE + H::SIZE + dimension] : 0.0f, parts[SPLITS];
    GR_UNROLL for (int span = 0; span < SPLITS; span++) {
        parts[span] = span < spans ? partials[(head * SPLITS + span) * H::SIZE + dimension] : 0.0f;
    }
    finish_loading();

    float highest = UNSEEN, total = 0.0f, sum = 0.0f;
    const float *sink = H::DISTANCES ? query + head * H::QUERY_STRIDE + 2 * H::SIZE + GR_RELATIVE : sinks + blockIdx.x;
    if constexpr (H::SINKS) highest = fmaxf(highest, *sink);
    GR_UNROLL for (int i = 0; i < ceil_div(SPLITS, 32); i++) highest = fmaxf(highest, mine[i].x);
    GR_UNROLL for (int step = 16; step; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, step));
    GR_UNROLL for (int i = 0; i < ceil_div(SPLITS, 32); i++) {
        if (32 * i + lane >= spans) continue;
        float share = expf(mine[i].x - highest);
        total = fmaf(share, mine[i].y, total);
        if (threadIdx.x < 32) shares[32 * i + lane] = share;
    }
    total = fold<32>(total);
    if constexpr (H::SINKS) total += expf(*sink - highest);
    __syncthreads();
    GR_UNROLL for (int span = 0; span < SPLITS; span++) sum = span < spans ? fmaf(shares[span], parts[span], sum) : sum;
    float gate = H::GATED ? sigmoid(gate_logit) : 1.0f;
    store_activation(out, head * H::SIZE + dimension, __fdividef(sum, total) * gate);
}
