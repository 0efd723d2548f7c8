/* Q8_0, requantized at load to one scale for each row: weight = row_scale * code.
 *
 *     stored   as Q8_0
 *     packed   8 planes, and jm_matrix.row_scales beside them
 */
#pragma once

#include "format.h"

INLINE block_scales unit_scale(const uint8_t *header, const uint8_t *block_header, int block,
                               int row) {
    return (block_scales){.scale = vf_splat(1)};
}

static const quant_format PER_CHANNEL = {
    .blocks = 1, .bits = 8, .has_few_tiles = true, .scales = unit_scale};
