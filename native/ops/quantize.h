/* Activations become int8 as their producer writes them. */
#pragma once

enum { BLOCK_VECTORS = JM_BLOCK / LANES };

INLINE void quantize_block(const vfloat values[BLOCK_VECTORS], jm_block *block) {
    /* Magnitudes compare as their bits do, and that way NaN is the largest. */
    vint largest = vi_splat(0);
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        largest = vi_max(largest, vi_bits(values[v]) & 0x7FFFFFFF);
    }
    float magnitude = bits_float(vi_max_across(largest));

    if (magnitude >= 0x1p-100f && magnitude < __builtin_inff()) {
        vfloat scaled[BLOCK_VECTORS];
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            scaled[v] = values[v] * (127.0f / magnitude);
        }
        round_to_codes(scaled, block->codes);
        block->scale = magnitude / 127.0f;
    } else {
        /* The scale is 0 for a tiny block, and NaN otherwise, which then reaches the logits. */
        memset(block->codes, 0, sizeof block->codes);
        block->scale = magnitude - magnitude;
    }
    sum_codes(block);
    block->scaled_sum = block->scale * (float)block->sum;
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

INLINE void load_block(const float *from, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] = vf_load(from + v * LANES); }
}

INLINE void add_block(const float *from, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] += vf_load(from + v * LANES); }
}
