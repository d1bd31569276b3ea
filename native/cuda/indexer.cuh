// Sparse attention's choice of blocks. Both kernels do nothing for a query that can keep every block.
#pragma once
#include "kv_cache.cuh"

constexpr int SCORE_THREADS = 128, SCORE_ROWS = 8, SELECT_THREADS = 1024, DIGIT_BITS = 10;

// A warp scores 16 blocks for 8 rows at a time on tensor cores, laid out as in attend_spans. A score is stored as the
// upper 30 bits of its magnitude, which sort as it does. Only the order matters, so it is not divided by anything.
// If LATENT, the heads are weighed as `whole_queries` say, so a score keeps its sign. They are too many for registers.
// Grid: (any, a decode step's sequences or enough for a prefill's rows from `first_row` to `end_row`). `scores` has
// `stride` words for each of those rows.
template <class H>
__global__ void __launch_bounds__(SCORE_THREADS)
    score_blocks(const uint4 *queries, const uint4 *block_keys, Places places, int first_row, int end_row,
                 uint32_t *scores, int stride, const float *whole_queries) {
    constexpr int HELD = H::LATENT ? 1 : H::INDEX_HEADS, QUADS = H::INDEX_SIZE / 8, STEPS = QUADS / 4;
    Place place = places.nth(blockIdx.y * places.by_row, end_row);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    int row = places.by_row ? place.first_row : first_row + blockIdx.y * SCORE_ROWS;
    end_row = min(end_row, place.first_row + place.rows), block_keys = places.own(block_keys, place);
    int blocks = place.position_of(min(row + SCORE_ROWS, end_row)) / H::BLOCK_TOKENS;
    int first = (blockIdx.x * SCORE_THREADS + threadIdx.x) / 32 * 16;
    await_inputs();
    if (blocks <= H::KEPT_BLOCKS || first >= blocks) return;
    uint4 query[HELD][STEPS];
    queries += (int64_t)min(row + g, end_row - 1) * H::INDEX_HEADS * QUADS + t;
    GR_UNROLL for (int i = 0; i < HELD * STEPS; i++) query[i / STEPS][i % STEPS] = queries[4 * i];
    const float *weights[2];
    GR_UNROLL for (int i = 0; i < 2; i++) {
        weights[i] = whole_queries + (min(row + 2 * t + i, end_row - 1) + 1LL) * H::INDEX_QUERY_WIDTH - H::INDEX_HEADS;
    }

    for (; first < blocks; first += gridDim.x * SCORE_THREADS / 2) {
        uint4 upper[STEPS], lower[STEPS];
        GR_UNROLL for (int j = 0; j < STEPS; j++) {
            upper[j] = block_keys[min(first + g, blocks - 1) * QUADS + 4 * j + t];
            lower[j] = block_keys[min(first + g + 8, blocks - 1) * QUADS + 4 * j + t];
        }
        float score[4] = {};
#pragma unroll HELD
        for (int head = 0; head < H::INDEX_HEADS; head++) {
            float match[4] = {};
            GR_UNROLL for (int j = 0; j < STEPS; j++) {
                uint4 q = H::LATENT ? queries[4 * (head * STEPS + j)] : query[head % HELD][j];
                multiply_tiles(match, {upper[j].x, lower[j].x, upper[j].y, lower[j].y}, {q.x, q.y});
                multiply_tiles(match, {upper[j].z, lower[j].z, upper[j].w, lower[j].w}, {q.z, q.w});
            }
            GR_UNROLL for (int i = 0; i < 4; i++) {
                score[i] += fmaxf(match[i], 0.0f) * (H::LATENT ? weights[i % 2][head] : 1.0f);
            }
        }
        GR_UNROLL for (int i = 0; i < 4; i++) {
            int block = first + g + i / 2 * 8, mine = row + 2 * t + i % 2;
            if (block < blocks && mine < end_row) {
                uint32_t stored = H::LATENT ? rank_of(score[i]) >> 2 : gr_magnitude(score[i]) >> 1;
                scores[(mine - first_row) * stride + block] = stored;
            }
        }
    }
}

// The sum of `value` over the threads before this one.
GR_FN int sum_before(int value) {
    __shared__ int of_warp[SELECT_THREADS / 32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, through = value;
    GR_UNROLL for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(WHOLE_WARP, through, step);
        if (lane >= step) through += earlier;
    }
    __syncthreads();  // an earlier call may still be reading
    if (lane == 31) of_warp[warp] = through;
    __syncthreads();
    return through - value + warp_sum(lane < warp ? of_warp[lane] : 0);
}

// Calls `visit(block, score)` for this thread's share of the blocks.
template <class Visit>
GR_FN void visit_scores(const uint4 *scores, int blocks, Visit visit) {
    constexpr int AT_ONCE = 4;
    for (int first = threadIdx.x; 4 * first < blocks; first += AT_ONCE * SELECT_THREADS) {
        uint4 loaded[AT_ONCE];
        GR_UNROLL for (int i = 0; i < AT_ONCE; i++) {
            loaded[i] = scores[min(first + i * SELECT_THREADS, (blocks - 1) / 4)];
        }
        GR_UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int block = 4 * (first + i * SELECT_THREADS);
            if (block >= blocks) break;
            GR_UNROLL for (int j = 0; j < 4; j++) {
                if (block + j < blocks) visit(block + j, word_of(loaded[i], j));
            }
        }
    }
}

// Finds, a digit at a time, the lowest of the `wanted` highest 30-bit numbers that `number(block, score)` gives; one of
// 2^30 or more takes no part. Leaves in `wanted` how many of its equals are among them, or 0 if all are.
template <class Number>
GR_FN uint32_t find_lowest(const uint4 *scores, int blocks, int &wanted, Number number) {
    __shared__ int histogram[SELECT_THREADS], found_digit, found_wanted;
    uint32_t lowest = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0 && wanted; shift -= DIGIT_BITS) {
        histogram[threadIdx.x] = 0;
        __syncthreads();
        visit_scores(scores, blocks, [&](int block, uint32_t score) {
            uint32_t digit = (number(block, score) ^ lowest) >> shift;
            if (digit < SELECT_THREADS) atomicAdd(&histogram[digit], 1);
        });
        __syncthreads();
        int digit = SELECT_THREADS - 1 - threadIdx.x, count = histogram[digit], left = wanted - sum_before(count);
        if (0 < left && left <= count) found_digit = digit, found_wanted = left == count ? 0 : left;
        __syncthreads();
        lowest |= found_digit << shift, wanted = found_wanted;
    }
    return lowest;
}

// Lists a query's best KEPT_BLOCKS blocks; of equal scores, the earlier blocks. Their order in the list follows from
// their numbers alone. A block of threads a query. `stride` is a multiple of 4.
template <class H>
__global__ void __launch_bounds__(SELECT_THREADS)
    select_blocks(const uint4 *scores, int stride, Places places, int first_row, int *selected) {
    int row = first_row + blockIdx.x, wanted = H::KEPT_BLOCKS;
    int blocks = (places[row].position_of(row) + 1) / H::BLOCK_TOKENS;
    await_inputs();
    if (blocks <= H::KEPT_BLOCKS) return;
    scores += blockIdx.x * (stride / 4);
    uint32_t lowest = find_lowest(scores, blocks, wanted, [](int, uint32_t score) { return score; });
    int last_equal = blocks - find_lowest(scores, blocks, wanted, [&](int block, uint32_t score) {
        return score == lowest ? (uint32_t)(blocks - block) : ~0u;
    });
    auto is_kept = [&](int block, uint32_t score) { return score >= lowest + (block > last_equal); };
    int kept = 0;
    visit_scores(scores, blocks, [&](int block, uint32_t score) { kept += is_kept(block, score); });
    selected += (int64_t)row * H::KEPT_BLOCKS + sum_before(kept);
    if (kept == 0) return;
    visit_scores(scores, blocks, [&](int block, uint32_t score) {
        if (is_kept(block, score)) *selected++ = block;
    });
}
