// A matrix cut into runs of rows, the items that threads claim. While one is computed, the next is prefetched.
#pragma once
#include "kernels.h"
#include "system.h"

enum {
    GR_CHUNK_BYTES = 6144,  // half a microsecond of one core's bandwidth, and several times what it can have in flight
    GR_MAX_CHUNK_ROWS = 128,
    GR_LONG_JOB_BYTES = 400000,  // for each thread
    GR_SMALL_PAGE = 4096,
};

typedef struct {
    int rows, chunk_rows, count;
    size_t row_bytes;
} gr_chunks;

static inline gr_chunks gr_chunks_sized(int type, int rows, int columns, int chunk_rows) {
    return (gr_chunks){rows, chunk_rows, gr_parts(rows, chunk_rows), gr_row_bytes(type, columns)};
}

// In a longer job, larger chunks save more than their uneven ends cost.
static inline int gr_chunk_bytes(size_t each_thread) {
    return GR_CHUNK_BYTES * (each_thread < GR_LONG_JOB_BYTES ? 1 : each_thread < 4 * GR_LONG_JOB_BYTES ? 2 : 4);
}

static inline gr_chunks gr_chunks_of(int type, int rows, int columns, size_t bytes_each_thread) {
    int chunk_rows = GR_ROW_BLOCK, bytes = gr_chunk_bytes(bytes_each_thread);
    while (chunk_rows < GR_MAX_CHUNK_ROWS && 2 * chunk_rows * gr_row_bytes(type, columns) <= bytes * 3 / 2)
        chunk_rows *= 2;
    return gr_chunks_sized(type, rows, columns, chunk_rows);
}

static inline const uint8_t *gr_chunk_at(const gr_chunks *chunks, const uint8_t *matrix, int chunk) {
    return matrix + (size_t)chunk * chunks->chunk_rows * chunks->row_bytes;
}

static inline int gr_chunk_rows(const gr_chunks *chunks, int chunk) {
    return gr_min(chunks->chunk_rows, chunks->rows - chunk * chunks->chunk_rows);
}

// Multiplies the outputs of a product by a matrix's scale, unless that is null.
static inline void gr_product_scale(const float *scale, const gr_product *product) {
    for (int i = 0; scale && i < product->count; i++)
        for (int row = 0; row < product->rows; row++) product->out[i][row] *= *scale;
}

// Adds the chunk's part of a matrix's bias, unless that is null, to the outputs of the chunk's product.
static inline void gr_chunk_add_bias(const gr_chunks *chunks, const float *bias, int chunk, const gr_product *product) {
    for (int i = 0; bias && i < product->count; i++)
        for (int row = 0; row < product->rows; row++) product->out[i][row] += bias[chunk * chunks->chunk_rows + row];
}

// Another core has usually read these lines since they were last written.
static inline void gr_chunk_claim_outputs(const gr_product *product) {
    for (int i = 0; i < product->count; i++)
        for (int row = 0; row < product->rows; row += GR_LINE / sizeof(float))
            gr_prefetch_to_write(product->out[i] + row);
}

// Starts the page walks of the bytes ahead all at once. Without huge pages, the kernel's prefetches wait for each.
static inline void gr_chunk_walk_pages(const gr_chunks *chunks, const gr_product *product) {
    for (size_t at = 0; at < product->rows * chunks->row_bytes; at += GR_SMALL_PAGE)
        __builtin_prefetch(product->ahead + at, 0, 2), __builtin_prefetch(product->ahead + at + GR_LINE, 0, 2);
}

// For a chunk that nothing has prefetched: asks for its lines all at once, rather than as the kernel reaches them.
static inline void gr_chunk_fetch(const gr_chunks *chunks, const uint8_t *chunk) {
    int bytes = gr_min((int)(chunks->chunk_rows * chunks->row_bytes), GR_CHUNK_BYTES);
    for (int at = 0; at < bytes; at += GR_LINE) __builtin_prefetch(chunk + at, 0, 2);
}
