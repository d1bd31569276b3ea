// Attention's inner loops, in the vectors of float_kernels.h. The including file supplies load_halves and load_int8s.
#pragma once
#include "float_kernels.h"
#include "floats.h"
#include "kv_tiles.h"
#include "system.h"

enum { CHAINS = 4 };  // independent sums hide the latency of an addition

enum { LINE_HALVES = GR_LINE / sizeof(uint16_t) };

// The place of token i, or of the last one.
GR_TARGET GR_FN size_t place_at(const gr_attending *a, int i) { return a->tokens[gr_min(i, a->count - 1)]; }

GR_TARGET GR_FN const uint16_t *tile_of(const gr_attending *a, const uint16_t *tiles, int i) {
    return tiles + place_at(a, i) / GR_KV_TILE * a->tile_stride;
}

// How many tokens from i on lie side by side in its tile.
GR_TARGET GR_FN int run_from(const gr_attending *a, int i) {
    int most = gr_min(GR_KV_TILE - a->tokens[i] % GR_KV_TILE, a->count - i), run = 1;
    if (a->tokens[i + most - 1] == a->tokens[i] + most - 1) return most;
    while (a->tokens[i + run] == a->tokens[i] + run) run++;
    return run;
}

// The hardware does not prefetch across tiles, and prefetches in a burst stall the core. So for each line of keys that
// this reads, it asks for one of `next`, and for one of `later` unless that is null.
GR_TARGET GR_FN void score_tile(const gr_attending *a, int heads, int int8, const uint16_t *keys, const uint16_t *next,
                                const uint16_t *later, float out[2][GR_KV_TILE]) {
    const int8_t *codes = gr_tile_codes(keys, a->head_size);
    size_t fetched = 0;
    for (int token = 0; token < GR_KV_TILE; token += WIDTH) {
        floats sums[2][CHAINS] = {0};
        for (size_t group = 0; group < (size_t)a->head_size / GR_KV_GROUP; group++) {
            floats scales = load_halves(keys + group * GR_KV_TILE + token);  // unused without int8
            UNROLLED for (int turn = 0; turn < GR_KV_GROUP / CHAINS; turn++) {
                UNROLLED for (int c = 0; c < CHAINS; c++) {
                    size_t d = group * GR_KV_GROUP + turn * CHAINS + c, at = d * GR_KV_TILE + token;
                    if ((turn * CHAINS + c) * WIDTH % (LINE_HALVES << int8) == 0) {
                        __builtin_prefetch(next + fetched);
                        if (later) __builtin_prefetch(later + fetched, 0, 2);
                        fetched += LINE_HALVES;
                    }
                    floats key = int8 ? load_int8s(codes + at) * scales : load_halves(keys + at);
                    UNROLLED for (int h = 0; h < heads; h++) sums[h][c] += key * a->queries[h][d];
                }
            }
        }
        UNROLLED for (int h = 0; h < heads; h++)
            store_floats(out[h] + token, ((sums[h][0] + sums[h][1]) + (sums[h][2] + sums[h][3])) * a->scale);
    }
}

GR_TARGET GR_FN void score(const gr_attending *a, int heads, int int8) {
    for (int i = 0; i < a->count;) {
        int tile = a->tokens[i] / GR_KV_TILE;
        const uint16_t *keys = tile_of(a, a->keys, i), *next = tile_of(a, a->keys, i + 2 * GR_KV_TILE);
        float scores[2][GR_KV_TILE];
        if (a->cold && run_from(a, i) == GR_KV_TILE)
            score_tile(a, heads, int8, keys, next, tile_of(a, a->values, i), scores);
        else score_tile(a, heads, int8, keys, next, NULL, scores);
        if (i + GR_KV_TILE <= a->count && a->tokens[i + GR_KV_TILE - 1] / GR_KV_TILE == tile) {
            UNROLLED for (int h = 0; h < heads; h++) memcpy(a->scores[h] + i, scores[h], sizeof scores[h]);
            i += GR_KV_TILE;
        }
        for (; i < a->count && a->tokens[i] / GR_KV_TILE == tile; i++)
            UNROLLED for (int h = 0; h < heads; h++) a->scores[h][i] = scores[h][a->tokens[i] % GR_KV_TILE];
    }
}

GR_TARGET GR_FN void add_relative_bias(const gr_attending *a, const float *state, float *restrict scores) {
    int count = a->count, reached = count < a->distances ? count : a->distances;
    for (int k = 0; k < GR_RELATIVE; k++) {
        const float *restrict bias = a->bias + (size_t)k * a->distances, factor = state[k];
        for (int distance = 0; distance < reached; distance++) scores[count - 1 - distance] += factor * bias[distance];
    }
}

// Turns scores into weights, and returns their sum, with the sink's weight if there is one.
GR_TARGET GR_FN float exponentiate(float *scores, int count, const float *sink) {
    int padded = (count + GR_LANES - 1) / GR_LANES * GR_LANES;
    int32_t best = sink ? gr_rank(*sink) : INT32_MIN;
    float sums[GR_LANES] = {0};
    for (int i = count; i < padded; i++) scores[i] = scores[0];
    for (int i = 0; i < padded; i++) best = gr_rank(scores[i]) > best ? gr_rank(scores[i]) : best;
    float largest = gr_unrank(best);
    for (int i = 0; i < padded; i++) scores[i] = gr_weight(scores[i] - largest);
    for (int i = count; i < padded; i++) scores[i] = 0;
    for (int i = 0; i < padded; i += GR_LANES)
        for (int lane = 0; lane < GR_LANES; lane++) sums[lane] += scores[i + lane];
    return gr_fold(sums) + (sink ? gr_weight(*sink - largest) : 0.0f);
}

// A token's values from dimension d + further on, d being a multiple of CHAINS * WIDTH. The scale is converted fastest
// as part of a whole vector, which stays within the tile.
GR_TARGET GR_FN floats load_values(const uint16_t *tile, size_t size, int int8, size_t token, size_t d,
                                   size_t further) {
    size_t at = token * size + d + further, group = d / GR_KV_GROUP + further / GR_KV_GROUP;
    if (!int8) return load_halves(tile + at);
    return load_int8s(gr_tile_codes(tile, size) + at) * load_halves(tile + group * GR_KV_TILE + token)[0];
}

// Where token i's values from dimension d on are, or as far into a tile of keys.
GR_TARGET GR_FN const uint16_t *share_of(const gr_attending *a, int int8, const uint16_t *tiles, int i, size_t d) {
    const uint16_t *tile = tile_of(a, tiles, i);
    size_t at = place_at(a, i) % GR_KV_TILE * a->head_size + d;
    return int8 ? (const uint16_t *)(gr_tile_codes(tile, a->head_size) + at) : tile + at;
}

// CHAINS vectors of each head's output, from dimension d on.
GR_TARGET GR_FN void weigh_values(const gr_attending *a, int heads, int int8, size_t d, const float totals[2]) {
    floats sums[2][CHAINS] = {0};
    size_t size = a->head_size;
    for (int i = 0; i < a->count;) {
        const uint16_t *tile = tile_of(a, a->values, i), *next = share_of(a, int8, a->values, i + GR_KV_TILE, d);
        const uint16_t *later = a->next_keys ? share_of(a, int8, a->next_keys, i, d) : NULL;
        size_t token = place_at(a, i) % GR_KV_TILE, fetched = 0;
        for (int end = i + run_from(a, i); i < end; i++, token++, fetched += size >> int8) {
            UNROLLED for (int line = 0; line < CHAINS * WIDTH >> int8; line += LINE_HALVES) {
                __builtin_prefetch(next + fetched + line);
                if (later) __builtin_prefetch(later + fetched + line, 0, 2);
            }
            UNROLLED for (int c = 0; c < CHAINS; c++) {
                floats value = load_values(tile, size, int8, token, d, c * WIDTH);
                UNROLLED for (int h = 0; h < heads; h++) sums[h][c] += value * a->scores[h][i];
            }
        }
    }
    UNROLLED for (int h = 0; h < heads; h++)
        UNROLLED for (int c = 0; c < CHAINS; c++) store_floats(a->out[h] + d + c * WIDTH, sums[h][c] / totals[h]);
}

GR_TARGET GR_FN void attend_with(const gr_attending *a, int heads, int int8) {
    float totals[2];
    score(a, heads, int8);
    UNROLLED for (int h = 0; h < heads; h++) {
        const float *sink = a->sinks ? a->sinks + h : NULL;
        if (a->distances) {
            add_relative_bias(a, a->queries[h] + 2 * a->head_size, a->scores[h]);
            sink = a->queries[h] + 2 * a->head_size + GR_RELATIVE;
        }
        totals[h] = exponentiate(a->scores[h], a->count, sink);
    }
    for (int d = 0; d < a->head_size; d += CHAINS * WIDTH) weigh_values(a, heads, int8, d, totals);
}

GR_TARGET static void attend(const gr_attending *a) {
    if (a->int8 && a->heads == 2) attend_with(a, 2, 1);
    else if (a->int8) attend_with(a, 1, 1);
    else if (a->heads == 2) attend_with(a, 2, 0);
    else attend_with(a, 1, 0);
}
