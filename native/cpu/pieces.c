// Copies and compares pieces of RAM, many in one call, so that Python's lock is not taken between them.
#include <string.h>

#include "greenroom.h"

void gr_copy_pieces(const int64_t (*pieces)[3], int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy((void *)pieces[i][0], (const void *)pieces[i][1], (size_t)pieces[i][2]);
}

void gr_compare_pieces(const int64_t (*pieces)[3], int64_t count, uint8_t *differs) {
    for (int64_t i = 0; i < count; i++) {
        differs[i] = memcmp((const void *)pieces[i][0], (const void *)pieces[i][1], (size_t)pieces[i][2]) != 0;
    }
}
