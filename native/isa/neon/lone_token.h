/* One token times a strip, with sdot. A tile is a panel, and its codes go straight from the packed
 * stream to the multiplier.
 *
 * The scales here have the values of read_scales, but a zero may have the other sign. That changes
 * the sign of a zero product, which shows only if it is added to a sum of -0. Sums start from +0,
 * and reach -0 only by underflow: see may_underflow. */
#pragma once

#include "blocks.h"

/* A sum underflows to zero only if a term is not a multiple of the least float, 2^-149. An integer
 * times a float always is. A minimum is a multiple of 2^-24, so its term is too, provided that the
 * activations' scale is zero or at least 2^-102. Only byte scales can have the other sign. */
INLINE bool may_underflow(const quant_format *format, const strip_product *product) {
    if (!format->has_minimum || !has_byte_scales(format))
        return false;
    const jm_block *inputs = product->in->blocks;
    uint32_t least = UINT32_MAX;
    for (int b = 0; b < product->columns / JM_BLOCK; b += CHUNK_BLOCKS) {
        UNROLL for (int i = 0; i < CHUNK_BLOCKS; i++) {
            const uint32_t below = load_u32(&inputs[b + i].scale) - 1; /* Zero wraps around. */
            least = below < least ? below : least;
        }
    }
    return least < float_bits(0x1p-102f) - 1;
}

/* A block of the token, and the byte fields of the same block of a panel. */
typedef struct {
    int8x16_t codes[2];
    float32x2_t input_scales;
    vfloat bases[2]; /* BIAS minus each run's offset */
    vbytes fields[2];
} lone_block;

INLINE lone_block read_lone_block(const quant_format *format, const jm_block *input,
                                  const uint8_t *block_header) {
    lone_block block = {.codes = {vld1q_s8(input->codes), vld1q_s8(input->codes + 16)},
                        .input_scales = load_input_scales(input)};
    UNROLL for (int i = 0; i < 2; i++) {
        if (i == 0 || format->has_half_scales)
            block.bases[i] = (vfloat)vi_splat(biased_bits(-run_offset(format, input, i)));
        if (format->blocks > 1 && i < format->block_header_bytes / BYTE_FIELD)
            block.fields[i] = vb_load(block_header + i * BYTE_FIELD);
    }
    return block;
}

/* The exact sums of a run, for the two vectors from `row` on. */
INLINE void sum_run(const quant_format *format, const uint8_t *panel, block_place at, int row,
                    const lone_block *block, int run, vfloat dots[2]) {
    const int length = format->has_half_scales ? BLOCK_QUADS / 2 : BLOCK_QUADS;
    vfloat sums[2];
    /* Codes of eight bits need no unpacking and many loads, so there a copy costs less. */
    UNROLL for (int i = 0; i < 2; i++) { sums[i] = format->bits == 8 ? BIASES : load_bias(); }
    /* Quads that share planes are unpacked together, as far as the registers allow. */
    const int together = format->bits == 4 || format->bits == 8 ? 2 : 4;
    UNROLL for (int step = 0; step < length; step += together) {
        const int quad = run * length + step;
        int8x16_t operands[8];
        UNROLL for (int i = 0; i < 2 * together; i++) {
            const packed_block packed = find_block(panel, at, row + i % 2 * LANES);
            operands[i] = read_operand(format, packed, quad + i / 2);
        }
        const int8x16_t codes[2] = {block->codes[quad / 4], block->codes[quad / 4]};
        UNROLL for (int i = 0; i < together; i += 2) {
            dots_here(sums, operands + 2 * i, codes, quad % 4 + i);
        }
    }
    UNROLL for (int i = 0; i < 2; i++) { dots[i] = subtract_here(sums[i], block->bases[run]); }
}

/* The same for a whole block. With half scales, each result is an integer below 2^24. */
INLINE void sum_block(const quant_format *format, const uint8_t *panel, block_place at, int row,
                      const lone_block *block, vfloat dots[2]) {
    if (!format->has_half_scales) {
        sum_run(format, panel, at, row, block, 0, dots);
        return;
    }
    UNROLL for (int run = 0; run < 2; run++) {
        vfloat scales[2], halves[2];
        UNROLL for (int i = 0; i < 2; i++) {
            scales[i] = biased_bytes(block->fields[run], row + i * LANES) - BIAS;
        }
        sum_run(format, panel, at, row, block, run, halves);
        UNROLL for (int i = 0; i < 2; i++) {
            dots[i] =
                run ? fma_here(halves[i], scales[i], dots[i]) : multiply_here(halves[i], scales[i]);
        }
    }
}

/* factor * byte = factor * (BIAS + byte) + excess, where the excess is -BIAS * factor. */
INLINE vfloat scale_bytes(vbytes field, int row, vfloat factor, const vfloat *excess) {
    const vfloat bytes = biased_bytes(field, row);
    return fma_here(bytes, factor, load_here(excess));
}

INLINE block_scales lone_scales(const quant_format *format, packed_block packed,
                                const lone_block *block, chunk_factors factors,
                                const chunk_factors *excesses) {
    if (format->has_half_scales)
        return (block_scales){.scale = factors.scale};
    if (!has_byte_scales(format))
        return read_scales(format, packed);
    block_scales scales = {
        scale_bytes(block->fields[0], packed.row, factors.scale, &excesses->scale)};
    if (format->has_minimum)
        scales.minimum =
            scale_bytes(block->fields[1], packed.row, factors.minimum, &excesses->minimum);
    return scales;
}

INLINE void lone_tile(const quant_format *format, const strip_chunk *chunk, int p) {
    const uint8_t *panel = chunk->weights + p * chunk->panel_bytes;
    float *out = &chunk->out[0][p * JM_PANEL];
    vfloat sums[PANEL_VECTORS];
    chunk_factors factors[PANEL_VECTORS], excesses[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        sums[v] = vf_load(out + v * LANES);
        factors[v] = read_factors(format, panel, v * LANES);
        excesses[v].scale = factors[v].scale * -BIAS;
        if (format->has_minimum)
            excesses[v].minimum = factors[v].minimum * -BIAS;
    }
    NO_UNROLL for (int b = 0; b < chunk->blocks; b++) {
        const block_place at = place_in_chunk(format, b);
        prefetch_block(format, chunk, p, b, PREFETCH_BYTES);
        const lone_block block =
            read_lone_block(format, &chunk->inputs[b], panel + at.block_header);
        UNROLL for (int first = 0; first < PANEL_VECTORS; first += 2) {
            block_scales scales[2];
            UNROLL for (int i = 0; i < 2; i++) {
                const int v = first + i;
                scales[i] = lone_scales(format, find_block(panel, at, v * LANES), &block,
                                        factors[v], &excesses[v]);
            }
            vfloat dots[2];
            sum_block(format, panel, at, first * LANES, &block, dots);
            UNROLL for (int i = 0; i < 2; i++) {
                const int v = first + i;
                const vfloat scale = times_input_scale(scales[i].scale, block.input_scales);
                sums[v] = fma_here(dots[i], scale, sums[v]);
                if (format->has_minimum)
                    sums[v] = fma_scaled_sum(scales[i].minimum, block.input_scales, sums[v]);
            }
        }
    }
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) { vf_store(out + v * LANES, sums[v]); }
}

INLINE void multiply_lone_token(const quant_format *format, const strip_product *product) {
    for (int s = 0; s < product->strip_count; s++) {
        memset(product->strips[s].out, 0, sizeof(float[JM_STRIP]));
        for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
            const strip_chunk chunk = find_chunk(format, product, s, first);
            NO_UNROLL for (int p = 0; p < 2; p++) { lone_tile(format, &chunk, p); }
        }
    }
}
