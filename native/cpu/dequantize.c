// Rows of packed weights as floats: embeddings, and the small vectors of norms and convolutions.
#include "greenroom.h"
#include "kernels.h"
#include "system.h"

enum { FROM_DISK_NS = 40000 };  // longer than mapping a cached page takes, and shorter than any disk
enum { ROWS_AHEAD = 512 };      // enough to keep an SSD busy

GR_FN void dequantize_row(int type, const uint8_t *row, int columns, float *out) {
    int whole = columns / GR_GROUP, rest = columns % GR_GROUP;
    for (int group = 0; group < whole; group++) gr_dequantize_group(type, row, group, out + group * GR_GROUP);
    if (GR_IS_FLOAT(type) && rest) {  // a row of floats may have any length
        uint8_t padded[GR_GROUP * sizeof(float)] = {0};
        float values[GR_GROUP];
        memcpy(padded, row + gr_row_bytes(type, whole * GR_GROUP), gr_row_bytes(type, rest));
        gr_dequantize_group(type, padded, 0, values);
        memcpy(out + whole * GR_GROUP, values, rest * sizeof(float));
    }
}

// A table may be far larger than RAM. Page faults would read its rows one after another, each with much around it, so
// a slow row has those after it asked for at once. Not all of them, since an interrupt makes a cached row slow too.
static void read_rows_ahead(const uint8_t *matrix, int64_t row_bytes, const int64_t *picks, int64_t count) {
    for (int64_t i = 0, asked = 0, before = gr_nanoseconds(); i < count && asked < count; i++) {
        (void)*(const volatile uint8_t *)(matrix + picks[i] * row_bytes);
        int64_t now = gr_nanoseconds();
        if (now - before >= FROM_DISK_NS) {
            for (asked = asked > i ? asked : i + 1; asked < count && asked <= i + ROWS_AHEAD; asked++)
                gr_will_need(matrix + picks[asked] * row_bytes, row_bytes);
            now = gr_nanoseconds();
        }
        before = now;
    }
}

gr_status gr_dequantize(int type, const uint8_t *matrix, int64_t rows, int columns, const int64_t *picks,
                        int64_t count, float *out) {
    int64_t row_bytes = gr_row_bytes(type, columns);
    for (int64_t i = 0; i < count; i++) {
        if (picks[i] < 0 || picks[i] >= rows) return GR_BAD_REQUEST;
        __builtin_prefetch(matrix + picks[i] * row_bytes);
    }
    read_rows_ahead(matrix, row_bytes, picks, count);
    for (int64_t i = 0; i < count; i++) {
        switch (type) {
#define CASE(type, ...) \
    case type: dequantize_row(type, matrix + picks[i] * row_bytes, columns, out + i * columns); break;
            GR_EACH_TYPE(CASE)
            default: return GR_BAD_REQUEST;
        }
    }
    return GR_OK;
}
