/* How NEON's strip kernels read a block of four rows. */
#pragma once

#include "../../matmul/strip.h"
#include "biased.h"

/* ---- Scales ---- */

/* Whether a block's scale, and its minimum if it has one, is a factor of the superblock times a
 * byte of the block. */
INLINE bool has_byte_scales(const quant_format *format) {
    return format->scales == k_scales || format->scales == iq4_xs_scales;
}

/* What all blocks of a chunk share, if it is one superblock: the factors of byte scales, or the
 * whole scale of a format with half scales. */
typedef struct {
    vfloat scale, minimum;
} chunk_factors;

INLINE chunk_factors read_factors(const quant_format *format, const uint8_t *panel, int row) {
    chunk_factors factors = {0};
    if (format->has_half_scales)
        factors.scale = read_scales(format, find_block(panel, place_block(format, 0), row)).scale;
    if (has_byte_scales(format))
        factors.scale = half_field(panel, 0, row);
    if (has_byte_scales(format) && format->has_minimum)
        factors.minimum = half_field(panel, 1, row);
    return factors;
}

/* ---- Codes ---- */

/* Keeps the top `bits` bits of each byte of `high`, and fills the rest from the top of `low`. */
INLINE vbytes join_bits(vbytes high, int bits, vbytes low) {
    if (bits == 1)
        __asm__("sri %0.16b, %1.16b, #1" : "+w"(high) : "w"(low));
    else
        __asm__("sri %0.16b, %1.16b, #2" : "+w"(high) : "w"(low));
    return high;
}

INLINE vbytes piece_on_top(const uint8_t *planes, code_piece piece) {
    const vbytes plane = vb_load(planes + piece.plane * PLANE_BYTES);
    return plane << (uint8_t)(8 - piece.plane_bit - piece.bits);
}

/* As read_quad. A quad that is cut into pieces gathers at the top of its bytes, with no masks. */
INLINE int8x16_t read_operand(const quant_format *format, packed_block block, int quad) {
    const code_piece *pieces = CODE_PIECES[format->bits][quad];
    if (!pieces[1].bits)
        return (int8x16_t)read_quad(format, block, quad);
    vbytes codes = piece_on_top(block.planes, pieces[0]);
    codes = join_bits(piece_on_top(block.planes, pieces[1]), pieces[1].bits, codes);
    if (pieces[2].bits)
        codes = join_bits(piece_on_top(block.planes, pieces[2]), pieces[2].bits, codes);
    codes >>= (uint8_t)(8 - format->bits);
    return (int8x16_t)(format->levels ? vb_look_up(format->levels, codes) : codes);
}

/* -zero_point * the sum of a run's activations. */
INLINE int32_t run_offset(const quant_format *format, const jm_block *input, int run) {
    if (!format->zero_point)
        return 0;
    return input->offsets[start_index(format->zero_point, run)];
}
