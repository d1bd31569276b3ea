// Samples each row's next token by the rules of generation/sampling.py, so that the logits need not cross PCIe.
//
// The vocabulary has at most SAMPLE_THREADS stretches. If k of them have a logit of at least some floor, none of
// the k highest logits is below it, and few others are above. A large top_k takes a radix select instead.
#pragma once
#include "common.cuh"

constexpr int SURVEY_THREADS = 256, SAMPLE_THREADS = 1024;
constexpr float MASKED = -3.4028235e38f;  // the logit of a token that a grammar forbids, or past the vocabulary's end

struct Sampling {
    float temperature, top_k, top_p, min_p;  // greedy is a temperature of 0 with a top_k of 1
    float repetition_penalty, presence_penalty, frequency_penalty;
    float uniforms[GR_DECODE_ROWS];
    float drafts[GR_DECODE_ROWS - 1];  // the tokens of the rows after the first, or -1
};

struct Sampled {
    int token;          // -1 if a logit is not finite, or too many are equal: the host then decides
    float probability;  // of the likeliest token, at a temperature of 1. Only from sample_top_k
};

// The head's output stays as it is: each kernel applies the penalties and the masks to what it loads.
struct Logits {
    const float *raw;       // (rows, VOCAB)
    const int *counts;      // (VOCAB): 0 for an unseen token, else 1 + its times in the reply. Null without penalties
    const uint32_t *masks;  // (rows, a bit a token), or null
    const Sampling *sampling;

    // Of every STRIDE-th token from the `first`. Returns 0, or NaN if one is not finite, masked or not.
    template <int VOCAB, int STRIDE, int EACH>
    GR_FN float load(int row, int first, float (&values)[EACH]) const {
        auto token = [&](int i) { return min(first + i * STRIDE, VOCAB - 1); };
        GR_UNROLL for (int i = 0; i < EACH; i++) values[i] = raw[row * VOCAB + token(i)];
        if (counts) {
            int seen[EACH];
            GR_UNROLL for (int i = 0; i < EACH; i++) seen[i] = counts[token(i)];
            for (int earlier = 0; earlier < row; earlier++) {
                int draft = sampling->drafts[earlier];
                GR_UNROLL for (int i = 0; i < EACH; i++) seen[i] = token(i) == draft ? max(seen[i], 1) + 1 : seen[i];
            }
            GR_UNROLL for (int i = 0; i < EACH; i++) {
                if (seen[i]) values[i] = penalised(values[i], seen[i] - 1);
            }
        }
        float fault = 0.0f;
        GR_UNROLL for (int i = 0; i < EACH; i++) {
            uint32_t allowed = masks ? masks[row * ceil_div(VOCAB, 32) + token(i) / 32] >> token(i) % 32 & 1 : 1;
            fault += values[i] * 0.0f;
            if (!allowed || first + i * STRIDE >= VOCAB) values[i] = MASKED;
        }
        return fault;
    }

    GR_FN float penalised(float logit, int times) const {
        logit = logit < 0.0f ? logit * sampling->repetition_penalty : logit / sampling->repetition_penalty;
        return logit - times * sampling->frequency_penalty - (times ? sampling->presence_penalty : 0.0f);
    }
};

template <int VOCAB>
struct Stretches {
    static constexpr int EACH = ceil_div(VOCAB, 32 * SAMPLE_THREADS), COUNT = ceil_div(VOCAB, 32 * EACH);

    // A warp loads one.
    static GR_FN float load(const Logits &logits, int row, int stretch, float (&values)[EACH]) {
        return logits.load<VOCAB, 32>(row, token(stretch, 0), values);
    }
    static GR_FN int token(int stretch, int i) { return (stretch * EACH + i) * 32 + threadIdx.x % 32; }

    // That of the stretch with this thread's number, and the rank of the row's highest logit. A block calls it, once.
    static GR_FN float2 survey(const float2 *surveys, int row, uint32_t &best) {
        __shared__ uint32_t of_warp[SAMPLE_THREADS / 32];
        int me = threadIdx.x;
        float2 mine = me < COUNT ? surveys[row * SAMPLE_THREADS + me] : float2{MASKED, 0.0f};
        best = warp_max(rank_of(mine.x));
        if (me % 32 == 0) of_warp[me / 32] = best;
        __syncthreads();
        best = warp_max(of_warp[me % 32]);
        return mine;
    }
};

// surveys (rows, SAMPLE_THREADS): a stretch's highest logit, and the sum of exp(logit - highest) or NaN if one is not
// finite. A warp a stretch. Grid: (SAMPLE_THREADS / warps, rows).
template <int VOCAB>
__global__ void __launch_bounds__(SURVEY_THREADS) survey_logits(Logits logits, float2 *surveys) {
    using S = Stretches<VOCAB>;
    await_inputs();
    int stretch = (blockIdx.x * SURVEY_THREADS + threadIdx.x) / 32;
    if (stretch >= S::COUNT) return;
    float values[S::EACH], sum = S::load(logits, blockIdx.y, stretch, values);
    uint32_t rank = 0;
    GR_UNROLL for (int i = 0; i < S::EACH; i++) rank = max(rank, rank_of(values[i]));
    float highest = of_rank(warp_max(rank));
    GR_UNROLL for (int i = 0; i < S::EACH; i++) sum += expf(values[i] - highest);
    sum = fold<32>(sum);
    if (threadIdx.x % 32 == 0) surveys[blockIdx.y * SAMPLE_THREADS + stretch] = {highest, sum};
}

// `weights` fall from 1. Top-p and min-p each keep a leading part of them, and the uniform number picks from that.
GR_FN int sample_among(const float *weights, int count, const Sampling &sampling, float uniform) {
    float total = 0.0f, kept_total = 0.0f;
    for (int i = 0; i < count; i++) total += weights[i];
    int kept = 0, chosen = 0;
    do kept_total += weights[kept++];
    while (kept < count && weights[kept] >= sampling.min_p &&
           (sampling.top_p >= 1.0f || kept_total < sampling.top_p * total));
    for (float sum = weights[0]; chosen + 1 < kept && sum <= uniform * kept_total;) sum += weights[++chosen];
    return chosen;
}

// For a top_k well below SAMPLE_THREADS. A block a row.
template <int VOCAB>
__global__ void __launch_bounds__(SAMPLE_THREADS) sample_top_k(Logits logits, const float2 *surveys, Sampled *sampled) {
    using S = Stretches<VOCAB>;
    __shared__ int stretches[SAMPLE_THREADS], tokens[SAMPLE_THREADS], counts[2];
    __shared__ float values[SAMPLE_THREADS], weights[SAMPLE_THREADS];
    int row = blockIdx.x, me = threadIdx.x;
    if (me < 2) counts[me] = 0;
    await_inputs();
    const Sampling &sampling = *logits.sampling;
    int top_k = sampling.top_k;
    uint32_t best;
    float2 survey = S::survey(surveys, row, best);
    uint32_t rank = rank_of(survey.x);
    bool is_finite = !__syncthreads_or(survey.y != survey.y);
    float total = block_sum<SAMPLE_THREADS>(survey.y * expf(survey.x - of_rank(best)));

    uint32_t floor = top_k == 1 ? best : 0;
    for (uint32_t bit = 1u << 31; bit && top_k > 1; bit >>= 1) {
        floor |= __syncthreads_count(rank >= (floor | bit)) >= top_k ? bit : 0;
    }
    floor = max(floor, rank_of(MASKED) + 1);
    if (rank >= floor) stretches[atomicAdd(&counts[0], 1)] = me;
    __syncthreads();
    for (int at = me / 32; at < counts[0]; at += SAMPLE_THREADS / 32) {
        float loaded[S::EACH];
        S::load(logits, row, stretches[at], loaded);
        GR_UNROLL for (int i = 0; i < S::EACH; i++) {
            int found = rank_of(loaded[i]) >= floor ? atomicAdd(&counts[1], 1) : SAMPLE_THREADS;
            if (found < SAMPLE_THREADS) tokens[found] = S::token(stretches[at], i), values[found] = loaded[i];
        }
    }
    __syncthreads();
    int count = counts[1];
    if (!is_finite || count == 0 || count > SAMPLE_THREADS) {
        if (me == 0) sampled[row] = {-1, 0.0f};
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
        weights[ahead] = expf((values[me] - of_rank(best)) * (1.0f / sampling.temperature));
    }
    count = __syncthreads_count(me < count && higher < top_k);
    if (me > 0) return;
    int chosen = sampling.temperature > 0.0f ? sample_among(weights, count, sampling, sampling.uniforms[row]) : 0;
    sampled[row] = {in_order[chosen], 1.0f / total};
}

// The radix select. A token's depth is how far its logit lies below the highest, over the temperature, in fixed point.
// Its key, the depth and then the token, sorts as the host's candidates do. Weights are integers, so no sum depends
// on its order. At a depth of 32 they are down to 0, and such tokens are left out.
constexpr int RADIX_BITS = 10, DEPTH_BITS = 28, TOKEN_BITS = 22, BIN_SHIFT = DEPTH_BITS + TOKEN_BITS - RADIX_BITS;
constexpr int OFFSET_BITS = 32 - (DEPTH_BITS - RADIX_BITS);
constexpr uint32_t DEPTHS = 1 << DEPTH_BITS;
constexpr float DEPTH_UNIT = DEPTHS / 32;

GR_FN uint32_t to_depth(float below) { return below < 32.0f ? (uint32_t)(below * DEPTH_UNIT) : DEPTHS; }
GR_FN uint64_t weight_at(uint32_t depth) { return (uint64_t)(expf(depth * (-1.0f / DEPTH_UNIT)) * 0x1p44f); }

// `total` times a `share` from 0 to 1.
GR_FN uint64_t share_of(uint64_t total, float share) {
    uint64_t factor = (uint32_t)(share * 0x1p24f);
    return (total >> 24) * factor + ((total & 0xffffff) * factor >> 24);
}

// In shared memory, where an atomic of 64 bits would be a loop.
GR_FN void add_in_halves(uint2 &sum, uint64_t value) {
    uint32_t low = value, high = (value >> 32) + (atomicAdd(&sum.x, low) + low < low);
    if (high) atomicAdd(&sum.y, high);
}
GR_FN uint64_t from_halves(uint2 sum) { return (uint64_t)sum.y << 32 | sum.x; }

struct PrefixSum {
    uint64_t before, total;  // over the threads before this one, and over the block
};

GR_FN PrefixSum prefix_sum(uint64_t value) {
    __shared__ uint64_t of_warp[SAMPLE_THREADS / 32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    auto through_lane = [&](uint64_t sum) {
        GR_UNROLL for (int step = 1; step < 32; step *= 2) {
            uint64_t earlier = __shfl_up_sync(WHOLE_WARP, sum, step);
            if (lane >= step) sum += earlier;
        }
        return sum;
    };
    uint64_t through = through_lane(value);
    __syncthreads();  // an earlier call may still be reading
    if (lane == 31) of_warp[warp] = through;
    __syncthreads();
    uint64_t warps = through_lane(of_warp[lane]), through_warp = __shfl_sync(WHOLE_WARP, warps, warp);
    return {through_warp - of_warp[warp] + through - value, __shfl_sync(WHOLE_WARP, warps, 31)};
}

// The tokens of one segment whose keys have the same first digit.
struct alignas(16) Bin {
    uint64_t weight;
    int first, count;  // of the segment's entries
};

// The vocabulary in at most 32 segments, each with its tokens grouped into bins.
template <int VOCAB>
struct Segments {
    static constexpr int EACH = Stretches<VOCAB>::EACH, SIZE = EACH * SAMPLE_THREADS, COUNT = ceil_div(VOCAB, SIZE);
    static_assert(SIZE <= 1 << OFFSET_BITS && SAMPLE_THREADS == 1 << RADIX_BITS);
    Bin *bins;          // (rows, 32, SAMPLE_THREADS)
    uint32_t *entries;  // (rows, VOCAB): the rest of a depth, and the token's offset in its segment

    GR_FN Bin &bin(int row, int segment, int digit) const {
        return bins[(row * 32 + segment) * SAMPLE_THREADS + digit];
    }

    // Calls `visit(key)` for this thread's share of the tokens with this first digit. A warp takes a segment.
    template <class Visit>
    GR_FN void visit_bin(int row, int digit, Visit visit) const {
        constexpr int AT_ONCE = 4;
        int segment = threadIdx.x / 32;
        if (segment >= COUNT) return;
        Bin mine = bin(row, segment, digit);
        const uint32_t *listed = entries + row * VOCAB + segment * SIZE + mine.first;
        for (int at = threadIdx.x % 32; at < mine.count; at += 32 * AT_ONCE) {
            uint32_t loaded[AT_ONCE];
            GR_UNROLL for (int i = 0; i < AT_ONCE; i++) loaded[i] = listed[min(at + 32 * i, mine.count - 1)];
            GR_UNROLL for (int i = 0; i < AT_ONCE; i++) {
                uint64_t rest = loaded[i] >> OFFSET_BITS, token = segment * SIZE + loaded[i] % (1 << OFFSET_BITS);
                if (at + 32 * i < mine.count) visit((uint64_t)digit << BIN_SHIFT | rest << TOKEN_BITS | token);
            }
        }
    }
};

// Grid: (segments, rows).
template <int VOCAB>
__global__ void __launch_bounds__(SAMPLE_THREADS)
    bin_logits(Logits logits, const float2 *surveys, Segments<VOCAB> out) {
    using S = Segments<VOCAB>;
    __shared__ uint2 weights[SAMPLE_THREADS];
    __shared__ int counts[SAMPLE_THREADS];
    int segment = blockIdx.x, row = blockIdx.y, me = threadIdx.x, places[S::EACH];
    weights[me] = {0, 0}, counts[me] = 0;
    await_inputs();
    float values[S::EACH], inverse = 1.0f / logits.sampling->temperature;
    logits.load<VOCAB, SAMPLE_THREADS>(row, segment * S::SIZE + me, values);
    uint32_t best, depths[S::EACH];
    Stretches<VOCAB>::survey(surveys, row, best);  // also the barrier after the zeros
    GR_UNROLL for (int i = 0; i < S::EACH; i++) {
        depths[i] = values[i] > MASKED ? to_depth((of_rank(best) - values[i]) * inverse) : DEPTHS;
        if (depths[i] == DEPTHS) continue;
        int digit = depths[i] >> (DEPTH_BITS - RADIX_BITS);
        places[i] = atomicAdd(&counts[digit], 1);
        add_in_halves(weights[digit], weight_at(depths[i]));
    }
    __syncthreads();
    int count = counts[me], first = prefix_sum(count).before;
    out.bin(row, segment, me) = {from_halves(weights[me]), first, count};
    counts[me] = first;
    __syncthreads();
    GR_UNROLL for (int i = 0; i < S::EACH; i++) {
        if (depths[i] == DEPTHS) continue;
        int place = counts[depths[i] >> (DEPTH_BITS - RADIX_BITS)] + places[i];
        out.entries[row * VOCAB + segment * S::SIZE + place] = depths[i] << OFFSET_BITS | (i * SAMPLE_THREADS + me);
    }
}

struct Selected {
    uint64_t key, through;  // and the running sum, this token included
};

// The token at which the running sum of the weights, or the count of the tokens, passes `target`, which is below the
// total. `mine` is that sum over the tokens whose first digit is this thread's number.
template <int VOCAB>
GR_FN Selected radix_select(const Segments<VOCAB> &segments, int row, bool weighs, uint64_t mine, uint64_t target) {
    __shared__ uint2 histogram[SAMPLE_THREADS];
    __shared__ uint64_t found_digit, found_before, found_through;
    uint64_t leading = 0, passed = 0;
    for (int shift = BIN_SHIFT;; shift -= RADIX_BITS) {
        uint64_t before = passed + prefix_sum(mine).before;
        if (before <= target && target < before + mine) {
            found_digit = threadIdx.x, found_before = before, found_through = before + mine;
        }
        histogram[threadIdx.x] = {0, 0};
        __syncthreads();
        leading |= found_digit << shift, passed = found_before;
        if (shift == 0) return {leading, found_through};
        segments.visit_bin(row, leading >> BIN_SHIFT, [&](uint64_t key) {
            uint64_t digit = (key ^ leading) >> (shift - RADIX_BITS);
            if (digit < SAMPLE_THREADS) add_in_halves(histogram[digit], weighs ? weight_at(key >> TOKEN_BITS) : 1);
        });
        __syncthreads();
        mine = from_halves(histogram[threadIdx.x]);
    }
}

// For any top_k, where 0 is off, and a temperature above 0. Each filter keeps a leading part of the order, so it is
// enough to know the weight of that part. A block a row.
template <int VOCAB>
__global__ void __launch_bounds__(SAMPLE_THREADS, 1)
    sample_from_bins(const Sampling *given, const float2 *surveys, Segments<VOCAB> segments, Sampled *sampled) {
    int row = blockIdx.x, me = threadIdx.x;
    await_inputs();
    const Sampling &sampling = *given;
    uint64_t weight = 0, count = 0, top_k = (uint32_t)sampling.top_k;
#pragma unroll 8  // all at once would spill registers
    for (int segment = 0; segment < Segments<VOCAB>::COUNT; segment++) {
        Bin bin = segments.bin(row, segment, me);
        weight += bin.weight, count += bin.count;
    }
    float sum = me < Stretches<VOCAB>::COUNT ? surveys[row * SAMPLE_THREADS + me].y : 0.0f;
    uint64_t kept = prefix_sum(weight).total;
    if (__syncthreads_or(sum != sum) || kept == 0) {
        if (me == 0) sampled[row].token = -1;
        return;
    }

    auto weight_down_to = [&](uint32_t depth) {
        int digit = depth >> (DEPTH_BITS - RADIX_BITS);
        uint64_t mine = me < digit ? weight : 0;
        segments.visit_bin(row, digit, [&](uint64_t key) {
            if (key >> TOKEN_BITS <= depth) mine += weight_at(key >> TOKEN_BITS);
        });
        return prefix_sum(mine).total;
    };
    if (top_k && top_k < prefix_sum(count).total) {  // any that equal the k-th stay in
        kept = weight_down_to(radix_select(segments, row, false, count, top_k - 1).key >> TOKEN_BITS);
    }
    if (sampling.top_p < 1.0f) {
        uint64_t wanted = share_of(kept, sampling.top_p);
        kept = radix_select(segments, row, true, weight, wanted ? wanted - 1 : 0).through;
    }
    if (sampling.min_p > 0.0f) kept = min(kept, weight_down_to(min(to_depth(-logf(sampling.min_p)), DEPTHS - 1)));
    uint64_t target = min(share_of(kept, sampling.uniforms[row]), kept - 1);  // as a float, the number may be 1
    int token = radix_select(segments, row, true, weight, target).key % (1 << TOKEN_BITS);
    if (me == 0) sampled[row].token = token;
}
