// A decode step's routing: sorts a layer's experts into hits, fetches and CPU work, and predicts the next layer's.
// The rules, and the arrays of Dispatch, are those of experts/dispatch.py.
#pragma once
#include "fetch.cuh"
#include "routing.cuh"

constexpr int DISPATCH_THREADS = 2 * ROUTE_THREADS;

enum { ON_CPU, IN_SLOT, FETCHED };
enum { STAMP_ROUTED, STAMPS = 5 };

struct SlotRange {
    int start, count;
};

struct FetchRule {
    float share, balanced, carry, reuse, reads_ahead;
};

struct Dispatch {
    int64_t *table;
    const int64_t *sources;  // null if this step copies nothing
    const int64_t *reserved;
    const SlotRange (*slot_ranges)[2];  // by layer: the staging slots, and the prefetch slots
    FetchRule *rule;
    int *placement, *filled, *fetches;
    int64_t *timeline;
    int *staged;  // fetches so far to this layer's staging slots
};

// Added to the table's entry of a prefetched expert, whose copy may still be running when its layer is routed.
constexpr int64_t IN_FLIGHT = 1;

// Routing's slots in two parts, each with 0 for the other's pairs: those that were there when the step began, and
// those that it fetches or prefetches. Null where the experts run in one pass.
struct SplitSlots {
    int64_t *cached, *fetched;
};

// The block puts `count` activations back in their plain order.
template <class Value>
GR_FN void join_units(Value *target, const Units<Value> &source, int count) {
    for (int i = threadIdx.x; i < count / source.HALF; i += DISPATCH_THREADS) {
        ((uint4 *)target)[i] = (i % 2 ? source.high : source.low)[i / 2];
    }
}

// The whole block calls this once `mailbox->experts` is written. `x` has only the forms that the experts read.
template <int HIDDEN>
GR_FN void ring_for_pool(const Activation &x, int layer, int rows, uint32_t number, Doorbell *doorbell,
                         gr_mailbox *mailbox) {
    gr_mailbox_arrays arrays = gr_mailbox_arrays_of(mailbox, HIDDEN);
    if (threadIdx.x == 0) mailbox->layer = layer, mailbox->rows = rows;
    if (x.runs.low) join_units(arrays.values, x.runs, rows * HIDDEN);
    if (x.scales) {
        join_units(arrays.codes, x.codes, rows * HIDDEN);
        for (int i = threadIdx.x; i < rows * HIDDEN / GR_GROUP; i += DISPATCH_THREADS) {
            ((uint2 *)arrays.scales)[i] = ((const uint2 *)x.scales)[i];
        }
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) *(volatile uint32_t *)&mailbox->bell = doorbell->rung = number;
}

// Where a pair's expert stands among the distinct experts that a table lacks.
struct Standing {
    bool is_first;   // of the pairs that name it
    int rank;        // among those that have a source
    int distinct, with_source;
};

// The whole block calls this. Each half has its own `pairs` pairs, one for each thread whose `pair` is not -1;
// `missing` is that pair's expert, or -1 for a hit.
GR_FN Standing stand_in_line(int pair, int pairs, int missing, bool has_source) {
    __shared__ int lacking[2][MAX_PAIRS], kinds[2][MAX_PAIRS];  // a first pair's kind is 1, or 3 with a source
    int half = threadIdx.x / ROUTE_THREADS, first = pair;
    if (pair >= 0) lacking[half][pair] = missing;
    __syncthreads();
    for (int other = pair - 1; other >= 0 && missing >= 0; other--) {
        first = lacking[half][other] == missing ? other : first;
    }
    Standing standing = {missing >= 0 && first == pair, 0, 0, 0};
    if (pair >= 0) kinds[half][pair] = standing.is_first ? 1 + 2 * has_source : 0;
    __syncthreads();
    for (int other = 0; other < pairs && pair >= 0; other++) {
        int kind = kinds[half][other];
        standing.distinct += kind & 1, standing.with_source += kind >> 1,
            standing.rank += other < first ? kind >> 1 : 0;
    }
    return standing;
}

// One block. In its first half a warp routes each row. In its second, if `next_logits` is not null, a warp does the
// same with the next layer's router. `fetch` and `ahead` get the copies that this calls for.
template <int EXPERTS, int USED, int HIDDEN, int SIGMOID = 0>
__global__ void __launch_bounds__(DISPATCH_THREADS)
    dispatch_experts(const float *logits, const float *next_logits, int rows, int layer, Routing routing,
                     Dispatch dispatch, CopyList *fetch, CopyList *ahead, Activation x, Doorbell *doorbell,
                     gr_mailbox *mailbox, SplitSlots split) {
    int predicts = threadIdx.x / ROUTE_THREADS, row = threadIdx.x % ROUTE_THREADS / 32, lane = threadIdx.x % 32;
    bool has_row = row < rows && (!predicts || next_logits);
    int pair = has_row && lane < USED ? row * USED + lane : -1;
    if (has_row && row == 0 && lane < 2 && (lane == 0 || dispatch.sources)) {
        prefetch((lane ? dispatch.sources : dispatch.table) + (layer + predicts) * EXPERTS, EXPERTS * 8);
    }
    await_inputs();
    // All is read before the first barrier, since one thread writes some of it after.
    Doorbell bell = *doorbell;
    FetchRule rule = dispatch.sources ? *dispatch.rule : FetchRule{};
    SlotRange range = dispatch.sources && has_row ? dispatch.slot_ranges[layer + predicts][predicts] : SlotRange{};
    int staged = dispatch.sources ? *dispatch.staged : 0;

    Choice choice = has_row ? choose_experts<EXPERTS, USED, SIGMOID>(predicts ? next_logits : logits, row) : Choice{};
    int number = (layer + predicts) * EXPERTS + choice.expert, placement = IN_SLOT;
    int64_t entry = pair >= 0 ? dispatch.table[number] : 0, slot = entry & ~IN_FLIGHT;
    bool misses = pair >= 0 && slot == 0, reads_ahead = rule.reads_ahead != 0.0f, may_be_on_disk = false;

    if (dispatch.sources) {
        int64_t host = pair >= 0 ? dispatch.sources[number] : 0;
        may_be_on_disk = reads_ahead && misses && host == 0;
        int turn = predicts && pair >= 0 ? lane * rows + row : pair;  // a row's best choices are the likeliest to hold
        Standing standing = stand_in_line(turn, rows * USED, misses ? choice.expert : -1, host != 0);
        float due = rule.balanced != 0.0f ? rule.share * (float)(standing.distinct + 1)
                                           : rule.share * (float)standing.distinct + rule.carry;
        int room = predicts || rule.reuse != 0.0f ? range.count : max(range.count - staged, 0);
        int count = min(standing.with_source, predicts ? room : min((int)due, room));
        CopyList *list = predicts ? ahead : fetch;
        if (misses && host != 0 && standing.rank < count) {
            int index = range.start + (predicts ? standing.rank : (staged + standing.rank) % range.count);
            slot = dispatch.reserved[index], placement = FETCHED;
            if (standing.is_first) {
                list->copies[standing.rank] = {(uint4 *)slot, (const uint4 *)host};
                dispatch.filled[index] = number;
                if (predicts) dispatch.table[number] = slot + IN_FLIGHT;
            }
        }
        if (pair == 0) list->count = count;
        if (threadIdx.x == 0) {
            *dispatch.staged = staged + count, dispatch.fetches[layer] = count;
            dispatch.rule->carry = due - (float)(int)due;
        }
    }

    bool is_routed = pair >= 0 && !predicts;
    if (is_routed) {
        routing.experts[pair] = choice.expert, routing.weights[pair] = choice.weight, routing.slots[pair] = slot;
        dispatch.placement[layer * GR_DECODE_ROWS * USED + pair] = slot ? placement : ON_CPU;
        bool is_there = slot == entry;
        if (split.cached) split.cached[pair] = is_there ? slot : 0, split.fetched[pair] = is_there ? 0 : slot;
    }
    if (threadIdx.x == 0) dispatch.timeline[layer * STAMPS + STAMP_ROUTED] = nanoseconds();
    if (!__syncthreads_or((is_routed && slot == 0) || may_be_on_disk) || bell.stalled) return;
    if (reads_ahead) {  // nothing has waited for a request that had only predictions
        if (threadIdx.x == 0) wait_for_pool(doorbell, mailbox);
        if (__syncthreads_or(threadIdx.x == 0 && doorbell->stalled)) return;
        if (pair >= 0 && predicts) mailbox->predicted[pair] = may_be_on_disk ? choice.expert : -1;
    }
    if (threadIdx.x == 0) mailbox->predicts = reads_ahead && next_logits;
    if (is_routed) mailbox->experts[pair] = slot ? -1 : choice.expert;
    ring_for_pool<HIDDEN>(x, layer, rows, bell.rung + 1, doorbell, mailbox);
}
