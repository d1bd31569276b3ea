// Draws each row's next token by the rules of generation/sampling.py, so that the logits need not cross the link.
//
// The vocabulary is cut into at most DRAW_THREADS stretches. If k of them have a logit of at least some floor, none of
// the k highest logits is below it, and few others are above.
#pragma once
#include "common.cuh"

constexpr int SURVEY_THREADS = 256, DRAW_THREADS = 1024;

struct Draws {
    float temperature, top_k, top_p, min_p;  // greedy is a temperature of 0 with a top_k of 1
    float uniforms[GR_WINDOW_ROWS];
};

struct Drawn {
    int token;          // -1 if a logit is not finite, or too many are equal: the host then decides
    float probability;  // of the likeliest token, at a temperature of 1
};

template <int VOCAB>
struct Stretches {
    static constexpr int EACH = ceil_div(VOCAB, 32 * DRAW_THREADS), COUNT = ceil_div(VOCAB, 32 * EACH);

    // A warp loads one. Past the vocabulary's end there is the lowest float.
    static GR_FN void load(const float *logits, int stretch, float (&values)[EACH]) {
        GR_UNROLL for (int i = 0; i < EACH; i++) {
            values[i] = token(stretch, i) < VOCAB ? logits[token(stretch, i)] : -3.4028235e38f;
        }
    }
    static GR_FN int token(int stretch, int i) { return (stretch * EACH + i) * 32 + threadIdx.x % 32; }
};

// surveys (rows, DRAW_THREADS): a stretch's highest logit, and the sum of exp(logit - highest) or NaN if one is not
// finite. A warp a stretch. Grid: (DRAW_THREADS / warps, rows).
template <int VOCAB>
__global__ void __launch_bounds__(SURVEY_THREADS) survey_logits(const float *logits, float2 *surveys) {
    using S = Stretches<VOCAB>;
    await_inputs();
    int stretch = (blockIdx.x * SURVEY_THREADS + threadIdx.x) / 32;
    if (stretch >= S::COUNT) return;
    float values[S::EACH], sum = 0.0f;
    S::load(logits + blockIdx.y * VOCAB, stretch, values);
    uint32_t rank = 0;
    GR_UNROLL for (int i = 0; i < S::EACH; i++) rank = max(rank, rank_of(values[i]));
    float highest = of_rank(warp_max(rank));
    GR_UNROLL for (int i = 0; i < S::EACH; i++) sum += expf(values[i] - highest) + values[i] * 0.0f;
    sum = fold<32>(sum);
    if (threadIdx.x % 32 == 0) surveys[blockIdx.y * DRAW_THREADS + stretch] = {highest, sum};
}

// `weights` fall from 1. Top-p and min-p each keep a leading part of them, and the uniform number picks from that.
GR_FN int draw_among(const float *weights, int count, const Draws &draws, float uniform) {
    float total = 0.0f, kept_total = 0.0f;
    for (int i = 0; i < count; i++) total += weights[i];
    int kept = 0, chosen = 0;
    do kept_total += weights[kept++];
    while (kept < count && weights[kept] >= draws.min_p && (draws.top_p >= 1.0f || kept_total < draws.top_p * total));
    for (float sum = weights[0]; chosen + 1 < kept && sum <= uniform * kept_total;) sum += weights[++chosen];
    return chosen;
}

// A block a row.
template <int VOCAB>
__global__ void __launch_bounds__(DRAW_THREADS)
    draw_tokens(const float *logits, const float2 *surveys, const Draws *given, Drawn *drawn) {
    using S = Stretches<VOCAB>;
    __shared__ int stretches[DRAW_THREADS], tokens[DRAW_THREADS], counts[2];
    __shared__ float values[DRAW_THREADS], weights[DRAW_THREADS];
    __shared__ uint32_t of_warp[DRAW_THREADS / 32];
    int row = blockIdx.x, me = threadIdx.x;
    if (me < 2) counts[me] = 0;
    await_inputs();
    const Draws &draws = *given;
    int top_k = draws.top_k;
    float2 survey = me < S::COUNT ? surveys[row * DRAW_THREADS + me] : float2{};
    uint32_t rank = me < S::COUNT ? rank_of(survey.x) : 0, best = warp_max(rank);
    if (me % 32 == 0) of_warp[me / 32] = best;
    bool is_finite = !__syncthreads_or(survey.y != survey.y);
    best = warp_max(of_warp[me % 32]);
    float total = block_sum<DRAW_THREADS>(me < S::COUNT ? survey.y * expf(survey.x - of_rank(best)) : 0.0f);

    uint32_t floor = top_k == 1 ? best : 0;
    for (uint32_t bit = 1u << 31; bit && top_k > 1; bit >>= 1) {
        floor |= __syncthreads_count(rank >= (floor | bit)) >= top_k ? bit : 0;
    }
    if (me < S::COUNT && rank >= floor) stretches[atomicAdd(&counts[0], 1)] = me;
    __syncthreads();
    for (int at = me / 32; at < counts[0]; at += DRAW_THREADS / 32) {
        float loaded[S::EACH];
        S::load(logits + row * VOCAB, stretches[at], loaded);
        GR_UNROLL for (int i = 0; i < S::EACH; i++) {
            int token = S::token(stretches[at], i);
            int found = token < VOCAB && rank_of(loaded[i]) >= floor ? atomicAdd(&counts[1], 1) : DRAW_THREADS;
            if (found < DRAW_THREADS) tokens[found] = token, values[found] = loaded[i];
        }
    }
    __syncthreads();
    int count = counts[1];
    if (!is_finite || count > DRAW_THREADS) {
        if (me == 0) drawn[row] = {-1, 0.0f};
        return;
    }

    // Each candidate finds its place in the order. Any that equal the k-th stay in.
    int higher = 0, ahead = 0, *in_order = stretches;
    for (int other = 0; other < count && me < count; other++) {
        higher += values[other] > values[me];
        ahead += values[other] > values[me] || (values[other] == values[me] && tokens[other] < tokens[me]);
    }
    if (me < count) {
        in_order[ahead] = tokens[me];
        weights[ahead] = expf((values[me] - of_rank(best)) * (1.0f / draws.temperature));
    }
    count = __syncthreads_count(me < count && higher < top_k);
    if (me > 0) return;
    int chosen = draws.temperature > 0.0f ? draw_among(weights, count, draws, draws.uniforms[row]) : 0;
    drawn[row] = {in_order[chosen], 1.0f / total};
}
