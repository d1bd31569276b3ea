// Mixes doorbell requests, ordinary calls and sleeps, for a sanitiser to watch.
// It plays the GPU itself, and exits with 1 if an output differs from that of a pool with one thread.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "../../native/cpu/kernels.h"
#include "../../native/cpu/system.h"

enum { HIDDEN = 128, WIDTH = 96, EXPERTS = 5, USED = 3, ROWS = 2, PAIRS = ROWS * USED, ROUNDS = 15 };

// In place of isa.c: the threads are under test, and the vector kernels are slow to compile.
int gr_supported_isas(void) { return GR_SCALAR; }
const gr_kernels *gr_kernels_for(int isa) { return &gr_scalar_kernels; }

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static void randomize(float *values, size_t count) {
    for (size_t i = 0; i < count; i++) values[i] = (float)(rand() % 201 - 100) / 400;
}

// Rings with new activations and experts, and returns what the outputs must be.
static void ring(gr_mailbox *mailbox, gr_pool *judge, const gr_experts *layer, float *expected) {
    gr_mailbox_arrays arrays = gr_mailbox_arrays_of(mailbox, HIDDEN);
    mailbox->rows = ROWS;
    randomize(arrays.values, ROWS * HIDDEN);
    for (int pair = 0; pair < PAIRS; pair++) mailbox->experts[pair] = rand() % 3 ? -1 : rand() % EXPERTS;
    memcpy(expected, arrays.outputs, PAIRS * HIDDEN * sizeof *expected);
    REQUIRE(gr_run_experts(judge, layer, arrays.values, ROWS, mailbox->experts, USED, expected) == GR_OK);
    atomic_fetch_add((_Atomic uint32_t *)&mailbox->bell, 1);
}

static void serve_a_step(gr_pool *pool, gr_pool *judge, const gr_experts *layer) {
    gr_mailbox *mailbox = calloc(1, gr_mailbox_bytes(HIDDEN, USED));
    gr_mailbox_arrays arrays = gr_mailbox_arrays_of(mailbox, HIDDEN);
    gr_service *service = gr_service_open(pool, layer, 1, USED, mailbox);
    float expected[PAIRS * HIDDEN];
    REQUIRE(service && gr_service_watch(service) == GR_OK);
    for (int request = 0; request < 3; request++) {
        int64_t busy_ns = mailbox->busy_ns;
        ring(mailbox, judge, layer, expected);
        while (atomic_load((_Atomic uint32_t *)&mailbox->done) != mailbox->bell) gr_yield();
        REQUIRE(!memcmp(arrays.outputs, expected, sizeof expected) && mailbox->busy_ns >= busy_ns);
    }
    REQUIRE(gr_service_rest(service) == GR_OK);
    REQUIRE(gr_run_experts(pool, layer, arrays.values, ROWS, mailbox->experts, USED, arrays.outputs) == GR_OK);
    REQUIRE(!memcmp(arrays.outputs, expected, sizeof expected));
    REQUIRE(gr_service_watch(service) == GR_OK);
    ring(mailbox, judge, layer, expected);
    REQUIRE(gr_service_close(service) == GR_OK);
    REQUIRE(!memcmp(arrays.outputs, expected, sizeof expected));
    free(mailbox);
}

int main(void) {
    static float weights[EXPERTS * 3][HIDDEN * WIDTH];
    int64_t host_copies[EXPERTS * 3];
    for (int i = 0; i < EXPERTS * 3; i++) {
        randomize(weights[i], HIDDEN * WIDTH);
        host_copies[i] = (intptr_t)weights[i];
    }
    gr_experts layer = {.host_copies = host_copies, .types = {GR_F32}, .count = EXPERTS, .hidden = HIDDEN,
                        .width = WIDTH};
    layer.file_start = (intptr_t)weights, layer.file_end = (intptr_t)(weights + 6);  // for the read-ahead's state
    gr_pool *judge = gr_pool_open(1, GR_SCALAR, 60);
    for (int workers = 1; workers <= 8; workers *= 2) {
        gr_pool *pool = gr_pool_open(workers, GR_SCALAR, 60);
        REQUIRE(judge && pool);
        for (int round = 0; round < ROUNDS; round++) {
            serve_a_step(pool, judge, &layer);
            for (int nap = rand() % 6; nap > 0; nap--) gr_nap();  // about when the threads go to sleep
        }
        REQUIRE(gr_pool_close(pool) == GR_OK);
    }
    return gr_pool_close(judge);
}
