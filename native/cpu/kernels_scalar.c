// The kernels for any processor: native/quant/arithmetic.h, word for word.
#include "floats.h"
#include "kernels.h"

#define GR_TARGET
#define GR_TABLE gr_scalar_kernels
#define GR_FORM_OF(type) (GR_IS_FLOAT(type) ? GR_FORM_FLOATS : GR_FORM_WORDS)

enum { VECTOR_ROWS = 1 };

typedef float floats __attribute__((vector_size(16)));
typedef float lanes[GR_LANES];

GR_FN floats load_halves(const uint16_t *at) {
    return (floats){gr_half(at[0]), gr_half(at[1]), gr_half(at[2]), gr_half(at[3])};
}

GR_FN floats load_int8s(const int8_t *at) { return (floats){at[0], at[1], at[2], at[3]}; }

GR_FN void quantize(const float *values, int count, int8_t *codes, float *scales) {
    for (int unit = 0; unit < count; unit++, values += GR_GROUP, codes += GR_GROUP) {
        uint32_t largest = 0;
        for (int i = 0; i < GR_GROUP; i++)
            if (gr_magnitude(values[i]) > largest) largest = gr_magnitude(values[i]);
        gr_quantizer quantizer = gr_quantizer_for(largest);
        for (int i = 0; i < GR_GROUP; i++) codes[i] = gr_quantize(values[i], quantizer.inverse);
        scales[unit] = quantizer.scale;
    }
}

GR_FN void deal(gr_form form, const int8_t *codes, const float *scales, gr_code_step *step) {
    for (int unit = 0; unit < GR_STEP; unit++, codes += GR_GROUP) {
        for (int j = 0; j < 8; j++) memcpy(&step->words[j % 4][j / 4][unit], codes + 4 * j, 4);
        step->scale[unit] = scales[unit], step->minus_sum[unit] = 0;
        for (int i = 0; i < GR_GROUP; i++) step->minus_sum[unit] -= codes[i];
    }
}

GR_FN void add_group(int type, const gr_product *product, const uint8_t *row, int unit, lanes *sums) {
    gr_group group = gr_unpack(type, row, unit);
    for (int i = 0, at = unit % GR_STEP; i < product->count; i++) {
        const gr_code_step *step = (const gr_code_step *)(product->inputs + i * product->input_bytes) + unit / GR_STEP;
        uint32_t codes[8];
        for (int j = 0; j < 8; j++) codes[j] = step->words[j % 4][j / 4][at];
        sums[i][unit % GR_LANES] += gr_group_term(type, &group, codes, step->scale[at], -step->minus_sum[at]);
    }
}

GR_FN void add_run(int type, const gr_product *product, const uint8_t *row, int unit, lanes *sums) {
    float weights[GR_RUN], x[GR_RUN];
    gr_unpack_run(type, row, unit, weights);
    for (int i = 0; i < product->count; i++) {
        const gr_float_step *step = (const gr_float_step *)(product->inputs + i * product->input_bytes);
        for (int j = 0; j < GR_RUN; j++) x[j] = step[unit / GR_STEP].values[j][unit % GR_STEP];
        sums[i][unit % GR_LANES] += gr_run_term(weights, x);
    }
}

GR_FN void multiply(int type, const gr_product *product) {
    int units = product->columns / (GR_IS_FLOAT(type) ? GR_RUN : GR_GROUP);
    for (int row = 0; row < product->rows; row++) {
        const uint8_t *weights = product->weights + row * gr_row_bytes(type, product->columns);
        lanes sums[GR_MAX_INPUTS];
        memset(sums, 0, product->count * sizeof(lanes));
        for (int unit = 0; unit < units; unit++) {
            if (GR_IS_FLOAT(type)) add_run(type, product, weights, unit, sums);
            else add_group(type, product, weights, unit, sums);
        }
        for (int i = 0; i < product->count; i++) product->out[i][row] = gr_fold(sums[i]);
    }
}

#include "kernel_table.h"
