/* IQ4_NL: weight = d * level[code], with 16 signed levels that crowd around zero.
 *
 *     stored   as Q4_0
 *     packed   as Q4_0
 */
#pragma once

#include "q4_0.h"

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

static const quant_format IQ4_NL = {
    .name = "IQ4_NL",
    .stored_bytes = 18,
    .blocks = 1,
    .header_bytes = HALF_FIELD,
    .bits = 4,
    .levels = IQ4_LEVELS,
    .level_bits = 8,
    .has_few_tiles = true,
    .repack = q4_0_repack,
    .scales = scale_only,
};
