/* The steps of a tile of floats that takes four columns at a time. NEON multiplies by one lane of
 * a vector at no cost, whereas a splat takes a turn of the multiplier's pipes. ../contract.h says
 * what each function does. */
#pragma once

#include "../../formats/floats.h"
#include "biased.h"

#define HAS_FMA_BY_LANE

/* fmla overwrites what it adds, so a constant in a register would have to be copied first. */
#define VF_ADDEND(value)                                                                           \
    ({                                                                                             \
        static const vfloat addend = {value, value, value, value};                                 \
        load_here(&addend);                                                                        \
    })

INLINE void load_column(float_format format, const uint8_t *from, vfloat column[JM_PANEL / LANES]) {
    const vbytes first = vb_load(from);
    UNROLL for (int v = 0; v < JM_PANEL / LANES; v++) {
        column[v] = format == INT8 ? biased_bytes(first, v * LANES) - BIAS
                                   : load_weights(format, from + v * LANES * float_bytes(format));
    }
}

INLINE vfloat vf_fma_by_lane(vfloat a, vfloat b, int lane, vfloat c) {
    if (lane == 0)
        ACCUMULATE("fmla %0.4s, %1.4s, %2.s[0]", c, a, b);
    else if (lane == 1)
        ACCUMULATE("fmla %0.4s, %1.4s, %2.s[1]", c, a, b);
    else if (lane == 2)
        ACCUMULATE("fmla %0.4s, %1.4s, %2.s[2]", c, a, b);
    else
        ACCUMULATE("fmla %0.4s, %1.4s, %2.s[3]", c, a, b);
    return c;
}
