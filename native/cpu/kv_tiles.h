// The size and the parts of a tile of keys or values, which greenroom.h describes.
#pragma once
#include "greenroom.h"

// One token's share of a tile.
static inline int gr_token_halves(int head_size, int int8) {
    return int8 ? head_size / GR_KV_GROUP + head_size / 2 : head_size;
}

static inline int8_t *gr_tile_codes(const uint16_t *tile, int head_size) {
    return (int8_t *)(tile + head_size / GR_KV_GROUP * GR_KV_TILE);
}
