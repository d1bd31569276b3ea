// What the vector kernels need to know of a type. The including file supplies VECTOR_ROWS and SIGNED_BIAS.
#pragma once
#include "kernels.h"

// What a type's codes are like once unpacked: they have so many bits, and are `bias` too large.
// Two bits stands for load_q2_0's codes alone, which an instruction set may scale, so Q2_K claims three.
//
// Wide codes come in two parts, of half the rows each: vector 4p + j has words j and j + 4 of the rows of part p.
typedef struct {
    int bits, bias, has_half_scales, wide;
} coding;

GR_FN coding coding_of(int type) {
    switch (type) {
        case GR_Q2_0: return (coding){2, 1, 0, 0};
        case GR_Q2_K: return (coding){3, 0, 1, 0};
        case GR_Q3_K: return (coding){3, 4, 1, 0};
        case GR_Q4_0: return (coding){4, 8, 0, 0};
        case GR_Q4_1:
        case GR_Q4_K: return (coding){4, 0, 0, 0};
        case GR_Q5_1:
        case GR_Q5_K: return (coding){5, 0, 0, 0};
        case GR_MXFP4:
        case GR_NVFP4: return (coding){5, 12, 0, 0};
        case GR_Q5_0:
        case GR_IQ1_S:
        case GR_IQ3_S: return (coding){5, 16, 0, 0};
        case GR_IQ1_M: return (coding){5, 16, 1, 0};
        case GR_Q6_K: return (coding){6, 32, 1, 0};
        case GR_IQ2_XXS:
        case GR_IQ3_XXS: return (coding){7, 64, 0, 0};
        case GR_IQ2_XS:
        case GR_IQ2_S: return (coding){7, 64, 1, 0};
        default: return (coding){8, SIGNED_BIAS, 0, 0};
    }
}

// Wide codes take half as many loads, where a group lies in a run of 32 bytes, but cost each input two shuffles.
// Q8_0 gains only in the largest vectors.
GR_FN coding coding_for(int type, int inputs) {
    coding is = coding_of(type);
    is.wide = inputs == 1 && ((type == GR_Q8_0 && VECTOR_ROWS > 2) || (type >= GR_Q2_K && type <= GR_Q6_K));
    return is;
}
