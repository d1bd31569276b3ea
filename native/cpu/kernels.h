// The inner loops, of which each instruction set has its own build. All give the same bits.
#pragma once
#include <stddef.h>

#include "../quant/arithmetic.h"
#include "../quant/mailbox.h"
#include "greenroom.h"

#define UNROLLED _Pragma("GCC unroll 16")

enum {
    GR_TYPE_LIMIT = 64,
    GR_MAX_INPUTS = 16,  // activations that share one pass over the weights
    GR_STEP = 4,         // a kernel takes this many units (groups or runs) of a row at a time
    GR_ROW_BLOCK = 4,    // and is fastest on a multiple of this many rows
    GR_PANEL = 32,       // a panel is this many activations side by side: [columns][GR_PANEL]
};

// How an activation is rearranged, once, so that 32-bit lane u of a vector only ever meets unit u of a step.
typedef enum {
    GR_FORM_FLOATS,   // gr_float_step
    GR_FORM_WORDS,    // gr_code_step; word j of a group has its values 4j to 4j + 3
    GR_FORM_CRUMBS,   // gr_code_step; word 4h + k has its values 16h + k + (0, 4, 8, 12), as two-bit codes unpack
    GR_FORM_ENTRIES,  // gr_code_step; word 4h + k has its values 16h + (0, 1, 4, 5)[k] + (0, 2, 8, 10), as codebooks do
    GR_FORMS
} gr_form;

typedef struct {
    float values[GR_RUN][GR_STEP];
} gr_float_step;

// Groups past the end of the activation are all zeros.
typedef struct {
    uint32_t words[4][2][GR_STEP];              // word j is at [j % 4][j / 4]
    float scale[GR_STEP], scaled_sum[GR_STEP];  // the second is scale * sum
    int32_t minus_sum[GR_STEP];                 // of all the codes
    int16_t half_sums[GR_STEP][2];              // of the first 16, and of the rest
} gr_code_step;

// Activations: floats, or their quantised form, or both.
typedef struct {
    const float *values;           // [rows][columns]
    const int8_t *codes;           // [rows][columns]; if null, `values` is quantised as needed
    const gr_group_scale *scales;  // [rows][columns / 32]
    int columns;
} gr_source;

// out[i][row] = weights[row] . input i, as native/quant/arithmetic.h defines it.
typedef struct {
    const uint8_t *weights;
    const uint8_t *ahead;  // as many bytes as `weights` has are prefetched from here meanwhile; never read
    int rows, columns;
    const uint8_t *inputs;  // rearranged
    size_t input_bytes;
    int count;
    float *out[GR_MAX_INPUTS];
} gr_product;

typedef struct {
    gr_form form;
    void (*multiply)(const gr_product *product);
} gr_type_kernel;

// One or two query heads of one row, and the KV head that they share.
typedef struct {
    const float *queries[2];
    int heads, head_size;
    float scale;
    const float *sinks;             // [heads], or null
    const float *bias;              // as in gr_attention
    int distances;
    const uint16_t *keys, *values;  // this head's part of the first tile
    size_t tile_stride;             // in halves
    int int8;
    const int32_t *tokens;          // the places of those that are seen, oldest first
    int count;
    int cold;                   // the keys and values are probably not in the CPU's caches
    const uint16_t *next_keys;  // another head's, to prefetch meanwhile, or null
    float *scores[2];           // scratch: `count` rounded up to GR_LANES
    float *out[2];
} gr_attending;

typedef struct {
    gr_type_kernel types[GR_TYPE_LIMIT];
    void (*rearrange)(gr_form form, const gr_source *source, int row, void *steps);
    void (*gate)(float *gate, const float *up, int count, int gating);  // gr_gated, in place
    void (*attend)(const gr_attending *heads);
    // One token's step of one DeltaNet head, whose size is a multiple of 32.
    void (*delta_rule)(float *memory, int size, float decay, float rate, const float *query, const float *key,
                       const float *value, float *out);
    // out[row][lane] = matrix[row] . the panel's lane, summed in ascending order.
    void (*multiply_panel)(const float *matrix, int rows, int columns, const float *panel, float *out);
    // A softmax down each lane of scaled scores, in place, but for its division by `totals`.
    void (*weigh_panel)(float *scores, int rows, float scale, float *totals);
} gr_kernels;

extern const gr_kernels gr_scalar_kernels, gr_avx2_kernels, gr_avxvnni_kernels, gr_avx512_kernels;

const gr_kernels *gr_kernels_for(int isa);
