/* Activations become int8 as their producer writes them. */
#pragma once

enum { BLOCK_VECTORS = JM_BLOCK / LANES };

/* Magnitudes compare as their bits do, and that way NaN is the largest. */
INLINE vint larger_magnitudes(vint largest, const vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        largest = vi_max(largest, vi_bits(values[v]) & 0x7FFFFFFF);
    }
    return largest;
}

/* The largest of the magnitudes becomes 127. Returns the scale. */
INLINE float round_under(vint magnitudes, const vfloat values[BLOCK_VECTORS],
                         int8_t codes[JM_BLOCK]) {
    const float magnitude = bits_float(vi_max_across(magnitudes));
    if (magnitude >= 0x1p-100f && magnitude < __builtin_inff()) {
        vfloat scaled[BLOCK_VECTORS];
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            scaled[v] = values[v] * (127.0f / magnitude);
        }
        round_to_codes(scaled, codes);
        return magnitude / 127.0f;
    }
    /* The scale is 0 for a tiny block, and NaN otherwise, which then reaches the logits. */
    memset(codes, 0, JM_BLOCK);
    return magnitude - magnitude;
}

INLINE void quantize_under(vint magnitudes, const vfloat values[BLOCK_VECTORS], jm_block *block) {
    block->scale = round_under(magnitudes, values, block->codes);
    const code_sums sums = sum_codes(block);
    block->scaled_sum = block->scale * (float)sums.whole;
    block->scaled_second_sum = block->scale * (float)sums.second_half;
}

INLINE void quantize_block(const vfloat values[BLOCK_VECTORS], jm_block *block) {
    quantize_under(larger_magnitudes(vi_splat(0), values), values, block);
}

/* Writes one block of a row in each form that the value has. */
INLINE void write_block(const jm_value *out, int row_count, int row, int block,
                        const vfloat values[BLOCK_VECTORS]) {
    if (out->floats) {
        float *to = row_floats(out, row) + block * JM_BLOCK;
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { vf_store(to + v * LANES, values[v]); }
    }
    if (out->blocks)
        quantize_block(values, row_block(out, row_count, row, block));
}

/* For an operation that writes one block of row after row. The rows lie too far apart for the
 * hardware to foresee, and another core often has them. */
INLINE void prefetch_output(const jm_value *out, int row_count, int row, int block) {
    enum { ROWS_AHEAD = 8 };
    if (row + ROWS_AHEAD >= row_count)
        return;
    if (out->floats) {
        UNROLL for (int i = 0; i < JM_BLOCK; i += CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(row_floats(out, row + ROWS_AHEAD) + block * JM_BLOCK + i, 1);
        }
    }
    if (out->blocks)
        __builtin_prefetch(row_block(out, row_count, row + ROWS_AHEAD, block), 1);
}

INLINE void load_block(const float *from, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] = vf_load(from + v * LANES); }
}

/* `count` is whole blocks. */
INLINE vint largest_magnitudes(const float *from, int count) {
    vint magnitudes = vi_splat(0);
    for (int i = 0; i < count; i += JM_BLOCK) {
        vfloat values[BLOCK_VECTORS];
        load_block(from + i, values);
        magnitudes = larger_magnitudes(magnitudes, values);
    }
    return magnitudes;
}

INLINE void add_block(const float *from, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] += vf_load(from + v * LANES); }
}

INLINE void scale_block(float scale, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] *= scale; }
}

/* A unit is a row. Its one scale needs all of it, so no producer can do this on the way. */
static void run_quantize_rows(const jm_op *op, const jm_call *call, int first, int end,
                              op_context context) {
    const jm_value *value = &op->quantize_rows.value, by_row = {.blocks = value->row_blocks};
    vfloat values[BLOCK_VECTORS];
    for (int row = first; row < end; row++) {
        const vint magnitudes = largest_magnitudes(row_floats(value, row), value->stride);
        for (int i = 0; i < value->stride; i += JM_BLOCK) {
            load_block(row_floats(value, row) + i, values);
            quantize_under(magnitudes, values,
                           row_block(&by_row, call->row_count, row, i / JM_BLOCK));
        }
    }
}
