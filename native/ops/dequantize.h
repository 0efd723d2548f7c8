/* Packed weights back to floats, with the bits that gguf.quants.dequantize gives. */
#pragma once

#include "../formats/format.h"

/* Writes `columns` columns from `chunk` on as an F32 panel, in rows [first_row, end_row) or more.
 */
INLINE void dequantize_panel(const quant_format *format, const uint8_t *chunk, int columns,
                             int first_row, int end_row, float (*out)[JM_PANEL]) {
    for (int b = 0; b < columns / JM_BLOCK; b++, out += JM_BLOCK) {
        const block_place at = place_block(format, b);
        for (int row = first_row / LANES * LANES; row < end_row; row += LANES) {
            vbytes groups[BLOCK_GROUPS];
            read_codes(format, chunk + at.planes, row, groups);
            block_scales scales = read_scales(format, chunk, at, row);
            for (int g = 0; g < BLOCK_GROUPS; g++) {
                vfloat scale = scales.scale, minimum = scales.minimum;
                if (format->has_half_scales) {
                    scale *= vf_from_int(scales.half_scales[g / 4]);
                    minimum = g < 4 ? minimum : scales.second_minimum;
                }
                UNROLL for (int i = 0; i < 4; i++) {
                    vfloat weight =
                        scale * vf_from_int(vb_signed_byte(groups[g], i) - format->zero_point);
                    vf_store(&out[4 * g + i][row], format->has_minimum ? weight + minimum : weight);
                }
            }
        }
    }
}
