// Dot products by `vpdpbusd`, which the including file supplies as `add_products`, for either vector width.
#pragma once
#include "simd_bundle.h"

enum { SIGNED_BIAS = 128 };
#include "simd_coding.h"

// Adds four of the words, which are `apart` from each other.
SIMD ints dot_four(coding is, const words *codes, const gr_code_step *x, int first, int apart, ints start) {
    UNROLLED for (int j = first; j < first + 4 * apart; j += apart)
        start = add_products(start, codes[j], load_inputs(x, j, is.wide));
    return start;
}

// Of the groups' first 16 values, and of the rest.
SIMD void dot_each_half(coding is, const words *codes, const gr_code_step *x, ints dots[2]) {
    words first = (words)dot_four(is, codes, x, 0, 1, (ints){0});
    words second = (words)dot_four(is, codes, x, 4, 1, (ints){0});
    dots[0] = (ints)(is.wide ? narrow(first, second, 0) : first);
    dots[1] = (ints)(is.wide ? narrow(first, second, 1) : second);
}

// One chain of eight would fill the scheduler with instructions that wait.
SIMD void dot_bytes(coding is, const words *codes, bundle x, ints *dots) {
    int shift = is.bits == 2 ? ODD_Q2_0_SHIFT : 0, apart = shift ? 2 : 1;
    UNROLLED for (int i = 0; i < x.count; i++) {
        ints two[2];
        if (is.wide) {
            dot_each_half(is, codes, step_of(x, i), two);
            two[0] += dots[i];
        } else {
            two[0] = dot_four(is, codes, step_of(x, i), 0, apart, dots[i]);
            two[1] = dot_four(is, codes, step_of(x, i), shift ? 1 : 4, apart, (ints){0}) >> shift;
        }
        dots[i] = two[0] + two[1];
    }
}

SIMD void dot_halves(coding is, const words *codes, words multipliers, bundle x, ints *dots) {
    ints first = (ints)(multipliers << 16) >> 16, second = (ints)multipliers >> 16;
    UNROLLED for (int i = 0; i < x.count; i++) {
        ints two[2];
        dot_each_half(is, codes, step_of(x, i), two);
        dots[i] += two[0] * first + two[1] * second;
    }
}
