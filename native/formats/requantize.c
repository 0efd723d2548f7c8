/* Packs Q8_0 rows with one scale each. Unlike all other packing, this loses precision. */
#include "../internal.h"

#include <stdlib.h>

#include "../isa/scalar/vector.h"

#include "per_channel.h"
#include "q8_0.h"

/* As bits, so that a NaN is the largest. */
static int32_t largest_weight(const uint8_t *block) {
    int largest = 0;
    NO_UNROLL for (int i = 0; i < JM_BLOCK; i++) {
        largest = max_int(largest, abs((int8_t)block[2 + i]));
    }
    return vi_bits(vf_load_f16(block) * (float)largest) & 0x7FFFFFFF;
}

static float requantize_row(const uint8_t *stored, int blocks, int row, uint8_t *panel) {
    int32_t largest = 0;
    for (int b = 0; b < blocks; b++)
        largest = vi_max(largest, largest_weight(stored + b * Q8_0.stored_bytes));
    const float magnitude = vf_from_bits(largest);

    for (int b = 0; b < blocks && magnitude > 0 && isfinite(magnitude); b++) {
        const uint8_t *block = stored + b * Q8_0.stored_bytes;
        const float factor = vf_load_f16(block) * (127.0f / magnitude);
        float values[JM_BLOCK];
        NO_UNROLL for (int i = 0; i < JM_BLOCK; i++) { values[i] = (int8_t)block[2 + i] * factor; }
        uint32_t quads[BLOCK_QUADS];
        round_to_codes(values, (int8_t *)quads);
        pack_codes(8, quads, row, panel + place_block(&PER_CHANNEL, b).planes);
    }
    return magnitude / 127.0f;
}

void jm_pack_per_channel(const uint8_t *stored, int32_t rows, int32_t columns, uint8_t *panels,
                         float *row_scales) {
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    const int blocks = columns / JM_BLOCK;
    for (size_t row = 0; row < (size_t)rows; row++)
        row_scales[row] =
            requantize_row(stored + row * blocks * Q8_0.stored_bytes, blocks, row % JM_PANEL,
                           panels + row / JM_PANEL * quant_panel_bytes(&PER_CHANNEL, columns));
    jm_restore_float_mode(&mode);
}
