/* Instructions that stay in the order in which they are written. A tile fills nearly all the
 * registers, and with intrinsics, compilers load early and then spill, or copy a register where a
 * load was meant. Copies and stores take turns of the multiplier's pipes, and loads do not. */
#pragma once

INLINE vfloat load_here(const void *from) {
    typedef vfloat unaligned __attribute__((aligned(1), may_alias));
    return *(const volatile unaligned *)from;
}

/* Keeps a value in its register up to here. gcc moves sums into registers as they fall free. */
INLINE void keep_until_here(int8x16_t value) { __asm__ volatile("" : : "w"(value)); }

/* `to` = `instruction` of a and b. */
#define COMPUTE(instruction, to, a, b) __asm__ volatile(instruction : "=w"(to) : "w"(a), "w"(b))

/* The same for an instruction that also reads `to`. */
#define ACCUMULATE(instruction, to, a, b) __asm__ volatile(instruction : "+w"(to) : "w"(a), "w"(b))

/* Adds each lane of `rows` times one quad of `quads` to the bits of `sums`. gcc would copy a
 * register to change its type. */
INLINE vfloat dot_here(vfloat sums, int8x16_t rows, int8x16_t quads, int quad) {
    if (quad == 0)
        ACCUMULATE("sdot %0.4s, %1.16b, %2.4b[0]", sums, rows, quads);
    else if (quad == 1)
        ACCUMULATE("sdot %0.4s, %1.16b, %2.4b[1]", sums, rows, quads);
    else if (quad == 2)
        ACCUMULATE("sdot %0.4s, %1.16b, %2.4b[2]", sums, rows, quads);
    else
        ACCUMULATE("sdot %0.4s, %1.16b, %2.4b[3]", sums, rows, quads);
    return sums;
}

/* The same for two sums and two quads each, from an even `quad` on. The sums take turns, since a
 * dot product waits for the one before it. Between separate statements, gcc would copy them. */
INLINE void dots_here(vfloat sums[2], const int8x16_t rows[4], const int8x16_t quads[2], int quad) {
#define FOUR_DOTS(first, second)                                                                   \
    __asm__ volatile("sdot %0.4s, %2.16b, %6.4b[" #first "]\n\t"                                   \
                     "sdot %1.4s, %3.16b, %7.4b[" #first "]\n\t"                                   \
                     "sdot %0.4s, %4.16b, %6.4b[" #second "]\n\t"                                  \
                     "sdot %1.4s, %5.16b, %7.4b[" #second "]"                                      \
                     : "+&w"(front), "+&w"(back)                                                   \
                     : "w"(rows[0]), "w"(rows[1]), "w"(rows[2]), "w"(rows[3]), "w"(quads[0]),      \
                       "w"(quads[1]))
    vfloat front = sums[0], back = sums[1];
    if (quad == 0)
        FOUR_DOTS(0, 1);
    else
        FOUR_DOTS(2, 3);
    sums[0] = front;
    sums[1] = back;
}

INLINE vfloat subtract_here(vfloat a, vfloat b) {
    vfloat difference;
    COMPUTE("fsub %0.4s, %1.4s, %2.4s", difference, a, b);
    return difference;
}

INLINE vfloat multiply_here(vfloat a, vfloat b) {
    vfloat product;
    COMPUTE("fmul %0.4s, %1.4s, %2.4s", product, a, b);
    return product;
}

INLINE vfloat fma_here(vfloat a, vfloat b, vfloat sums) {
    ACCUMULATE("fmla %0.4s, %1.4s, %2.4s", sums, a, b);
    return sums;
}

/* A token's block has its scale and its scaled sum side by side, and each serves from its lane. */
INLINE float32x2_t load_input_scales(const jm_block *input) { return vld1_f32(&input->scale); }

INLINE vfloat times_input_scale(vfloat scale, float32x2_t input_scales) {
    vfloat product;
    COMPUTE("fmul %0.4s, %1.4s, %2.s[0]", product, scale, input_scales);
    return product;
}

INLINE vfloat fma_scaled_sum(vfloat minimum, float32x2_t input_scales, vfloat sums) {
    ACCUMULATE("fmla %0.4s, %1.4s, %2.s[1]", sums, minimum, input_scales);
    return sums;
}
