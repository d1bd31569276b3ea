// The same step of a few activations, which a kernel multiplies side by side.
#pragma once
#include "kernels.h"

enum { LARGEST_BUNDLE = 4 };

typedef struct {
    const uint8_t *first;
    size_t apart;  // bytes
    int count;     // a constant, so that loops over it unroll
} bundle;

GR_FN const void *step_of(bundle x, int i) { return x.first + i * x.apart; }
