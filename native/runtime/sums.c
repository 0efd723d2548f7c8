/* Sums over a whole vocabulary, for sampling. One plain version serves every instruction set. */
#include "../internal.h"

enum { MANTISSA_BITS = 23, SUMS = 8 };

/* Two loops are four times as fast as one: the first is vectorized. */
INLINE void add_to_bins(const float *weights, int count, uint64_t *sums) {
    const uint32_t leading_one = 1u << MANTISSA_BITS;
    uint32_t bins[JM_CHUNK], significands[JM_CHUNK];
    for (int i = 0; i < count; i++) {
        const uint32_t bits = float_bits(weights[i]);
        bins[i] = (bits >> JM_BIN_SHIFT) % JM_BINS;
        significands[i] = (bits & (leading_one - 1)) | leading_one;
    }
    UNROLL for (int i = 0; i < count; i++) { sums[bins[i]] += significands[i]; }
}

void jm_sum_by_size(const float *weights, int32_t count, uint64_t *sums) {
    for (; count >= JM_CHUNK; count -= JM_CHUNK, weights += JM_CHUNK)
        add_to_bins(weights, JM_CHUNK, sums);
    add_to_bins(weights, count, sums);
}

/* Weights are never negative, so they compare as their bits do, and that needs no branch. */
INLINE double unless_below(float weight, float floor) {
    const int32_t bits = (int32_t)float_bits(weight);
    return bits_float(bits & -(bits >= (int32_t)float_bits(floor)));
}

void jm_sum_by_chunk(const float *weights, int32_t count, float floor, double *sums) {
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    for (int first = 0; first < count; first += JM_CHUNK) {
        const float *next = weights + first, *end = weights + min_int(count, first + JM_CHUNK);
        double lanes[SUMS] = {0}, total = 0;
        for (; end - next >= SUMS; next += SUMS)
            for (int lane = 0; lane < SUMS; lane++)
                lanes[lane] += unless_below(next[lane], floor);
        for (; next < end; next++)
            total += unless_below(*next, floor);
        for (int lane = 0; lane < SUMS; lane++)
            total += lanes[lane];
        sums[first / JM_CHUNK] = total;
    }
    jm_restore_float_mode(&mode);
}
