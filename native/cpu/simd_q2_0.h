// The commonest type on 256-bit vectors, in tiles of rows and activations whose dot products all stay in registers.
// They take turns, so few instructions wait for the one before them, and a code or an activation is loaded once a tile.
//
// The including file supplies `partial`, a vector of sums, with `add_products(sums, codes, x)` and `widen(sums)`.
#pragma once
#include "simd_multiply.h"

enum { TILE_VECTORS = 2, TILE_INPUTS = 8 };  // the most of each, but not at once

// Adds a step of so many vectors of rows. `sums` has STEPS_ROUND for each activation of each vector.
SIMD void add_tile(int vectors, const uint8_t *at, size_t stride, bundle x, floats *sums) {
    words packed[TILE_VECTORS][2];
    partial dots[TILE_VECTORS][TILE_INPUTS] = {0};
    UNROLLED for (int v = 0; v < vectors; v++) load_q2_0_words(at + v * VECTOR_ROWS * stride, stride, packed[v]);
    UNROLLED for (int k = 0; k < 8; k++) {
        int j = k % 4 * 2 + (k < 4);  // the odd words first
        UNROLLED for (int v = 0; v < vectors; v++) {
            words codes = q2_0_codes(packed[v], j);
            UNROLLED for (int i = 0; i < x.count; i++) {
                const gr_code_step *step = step_of(x, i);
                dots[v][i] = add_products(dots[v][i], codes, load_inputs(step, j, 0));
                if (k == 3) dots[v][i] >>= ODD_Q2_0_SHIFT;
                __asm__("" : "+x"(dots[v][i]));  // keeps this order
            }
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        unpacked w;
        w.by.scale = load_q2_0_scales(at + v * VECTOR_ROWS * stride, stride);
        UNROLLED for (int i = 0; i < x.count; i++) {
            ints dot = widen(dots[v][i]) + dot_start(coding_of(GR_Q2_0), &w, step_of(x, i));
            sums[(v * x.count + i) * STEPS_ROUND] += code_terms(GR_Q2_0, &w, step_of(x, i), dot);
        }
    }
}

// So many of the activations, from `first` on.
SIMD void multiply_tiles(int count, const gr_product *product, int first) {
    int vectors = count * TILE_VECTORS <= TILE_INPUTS ? TILE_VECTORS : 1, rows = product->rows;
    size_t stride = gr_row_bytes(GR_Q2_0, product->columns), steps = product->columns / step_values(GR_Q2_0);
    size_t ahead_bytes = vectors * VECTOR_ROWS * step_bytes(GR_Q2_0) / STREAMS, stream_bytes = rows * stride / STREAMS;
    const uint8_t *ahead = product->ahead;
    floats sums[TILE_INPUTS * STEPS_ROUND];
    UNROLLED for (int i = 0; i < vectors * count; i++)
        UNROLLED for (int slot = 0; slot < STEPS_ROUND; slot++) sums[i * STEPS_ROUND + slot] = (floats){0};
    for (int row = 0; row < rows; row += vectors * VECTOR_ROWS) {
        const uint8_t *at = product->weights + row * stride;
        bundle x = {product->inputs + first * product->input_bytes, product->input_bytes, count};
        for (size_t step = 0; step < steps; step++) {
            UNROLLED for (int i = 0; i < STREAMS; i++)
                UNROLLED for (size_t line = 0; line < ahead_bytes; line += 64)
                    __builtin_prefetch(ahead + i * stream_bytes + line);
            add_tile(vectors, at, stride, x, sums + step % STEPS_ROUND);
            at += step_bytes(GR_Q2_0), ahead += ahead_bytes, x.first += sizeof(gr_code_step);
            __asm__("" : "+r"(at), "+r"(x.first));  // or GCC keeps more addresses than it has registers for
        }
        UNROLLED for (int i = 0; i < vectors * count; i++) {
            store_firsts(fold(sums + i * STEPS_ROUND), product->out[first + i % count] + row + i / count * VECTOR_ROWS);
            UNROLLED for (int slot = 0; slot < STEPS_ROUND; slot++) sums[i * STEPS_ROUND + slot] = (floats){0};
        }
    }
}

#define DEFINE_TILES(count) \
    GR_TARGET static void tiles_##count(const gr_product *product, int first) { multiply_tiles(count, product, first); }
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8)
#define TILES_ENTRY(count) tiles_##count,
EACH_COUNT(DEFINE_TILES)

// Tiles need whole steps, and a multiple of four rows.
SIMD void multiply(int type, const gr_product *product) {
    static void (*const by_count[TILE_INPUTS])(const gr_product *, int) = {EACH_COUNT(TILES_ENTRY)};
    if (type != GR_Q2_0 || product->rows % (TILE_VECTORS * VECTOR_ROWS) || product->columns % step_values(type)) {
        multiply_strips(type, product);
        return;
    }
    for (int first = 0, left = product->count; left > 0; first += TILE_INPUTS, left -= TILE_INPUTS)
        by_count[(left < TILE_INPUTS ? left : TILE_INPUTS) - 1](product, first);
}
