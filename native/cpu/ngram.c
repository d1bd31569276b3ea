// The hash that picks a token's rows of the n-gram table.
#include "greenroom.h"

void gr_hash_ngrams(const gr_ngram_hash *hash, const int64_t *tokens, int64_t count, int64_t *rows) {
    const int64_t reach = hash->order - 1, each = hash->heads / reach;
    const int64_t *multipliers = hash->constants, *sizes = multipliers + hash->order, *offsets = sizes + hash->heads;
    for (int64_t at = reach; at < reach + count; at++) {
        uint64_t mixed = (uint64_t)tokens[at] * (uint64_t)multipliers[0];
        int64_t earlier = -1;
        for (int64_t back = 1, head = 0; back <= reach; back++) {
            if (earlier != hash->reset_token) earlier = tokens[at - back];  // it hides all that came before it
            mixed ^= (uint64_t)earlier * (uint64_t)multipliers[back];
            for (; head < back * each; head++) *rows++ = (int64_t)(mixed % (uint64_t)sizes[head]) + offsets[head];
        }
    }
}
