/* Integers become floats without a conversion, which takes two turns of one pipe.
 *
 * The multiplier shares its pipes with all other vector arithmetic, while loads have pipes to
 * spare. So a sum starts from a load of BIAS, in place of a zeroed register. Floats from 2^23 to
 * 2^24 are one apart, so while |S| < 2^22, adding S to those bits gives the float BIAS + S, and one
 * subtraction leaves float(S). */
#pragma once

#include "ordered.h"

#define BIAS 0x1.8p23f

static const vfloat BIASES = {BIAS, BIAS, BIAS, BIAS};

INLINE vfloat load_bias(void) { return load_here(&BIASES); }

/* BIAS + number, for a number within 2^22 of zero. */
INLINE int32_t biased_bits(int32_t number) { return float_bits(BIAS) + number; }

/* Four signed bytes of `field`, from `row` on, plus BIAS. A dot product with a unit vector moves
 * each to a lane of its own. */
INLINE vfloat biased_bytes(vbytes field, int row) {
    const int8x16_t unit_vectors = {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1};
    return dot_here(load_bias(), unit_vectors, (int8x16_t)field, row / LANES);
}
