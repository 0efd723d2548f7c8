/* Q8_0 for more than a few tokens, in the place of the shared kernel.
 *
 * vpmaddubsw takes a weight's magnitude, so its sign must move to the activation. AVX-512 has no
 * vpsignb, but one xor, which also broadcasts the activations, gives -x - 1 where the weight is
 * negative. The sum is then short by those weights' magnitudes, whatever the token, so it starts
 * from them. A pair's sum is at least -2 * 128 * 128, which just fits. */
#pragma once

#include "../../matmul/strip.h"

enum { HELD_STEP = 2, MOST_HELD_TOKENS = 128 };

/* A block of one panel, which fills 18 registers. */
typedef struct {
    vbytes magnitudes[BLOCK_QUADS], signs[BLOCK_QUADS];
    vint start;
    vfloat scale;
} held_block;

/* Left to itself, gcc finishes one token before it starts the next. */
INLINE vint in_order(vint value) {
#ifndef JM_SIMULATED
    __asm__ volatile("" : "+v"(value));
#endif
    return value;
}

/* Each step is taken for all the tokens before the next, so that few instructions wait. */
INLINE void held_step(const held_block *held, const jm_block *inputs, int tokens, float *out) {
    vint dots[HELD_STEP], terms[HELD_STEP];
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        UNROLL for (int t = 0; t < tokens; t++) {
            const uint32_t quad = load_u32(inputs[t * CHUNK_BLOCKS].codes + 4 * q);
            terms[t] = in_order(maddubs(held->magnitudes[q], held->signs[q] ^ quad));
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            dots[t] = in_order((q ? dots[t] : held->start) + madd(terms[t], vi_splat(0x00010001)));
        }
    }
    UNROLL for (int t = 0; t < tokens; t++, out += JM_STRIP) {
        const vfloat scale = held->scale * inputs[t * CHUNK_BLOCKS].scale;
        vf_store(out, vf_fma(vf_from_int(dots[t]), scale, vf_load(out)));
    }
}

INLINE void multiply_held(const strip_chunk *chunk, int block, int panel, int first, int end) {
    packed_block packed;
    block_scales scales;
    open_block(&Q8_0, chunk, block, panel, 1, &packed, &scales);
    held_block held;
    held.start = vi_splat(0);
    held.scale = scales.scale;
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        const __m512i codes = (__m512i)read_quad(&Q8_0, packed, q);
        held.magnitudes[q] = (vbytes)_mm512_abs_epi8(codes);
        held.signs[q] = (vbytes)_mm512_movm_epi8(_mm512_movepi8_mask(codes));
        held.start -= madd(maddubs(held.magnitudes[q], held.signs[q]), vi_splat(0x00010001));
    }
    const jm_block *inputs = chunk->inputs + first * CHUNK_BLOCKS + block;
    float *out = chunk->out[first] + panel * LANES, *stop = out + (end - first) * JM_STRIP;
    NO_UNROLL for (; out + HELD_STEP * JM_STRIP <= stop; out += HELD_STEP * JM_STRIP) {
        held_step(&held, inputs, HELD_STEP, out);
        inputs += HELD_STEP * CHUNK_BLOCKS;
    }
    NO_UNROLL for (; out < stop; out += JM_STRIP, inputs += CHUNK_BLOCKS) {
        held_step(&held, inputs, 1, out);
    }
}

static void multiply_avx512_Q8_0(const strip_product *product) {
    const int tokens = product->tokens;
    if (tokens <= MOST_DIRECT_TOKENS) {
        multiply_Q8_0(product);
        return;
    }
    const int at_a_time =
        ceil_div(tokens, ceil_div(tokens, MOST_HELD_TOKENS) * HELD_STEP) * HELD_STEP;
    for (int s = 0; s < product->strip_count; s++)
        clear_sums(product, s);
    for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
        for (int token = 0; token < tokens; token += at_a_time) {
            for (int s = 0; s < product->strip_count; s++) {
                const strip_chunk chunk = find_chunk(&Q8_0, product, s, first);
                for (int i = 0; i < 2 * chunk.blocks; i++)
                    multiply_held(&chunk, i / 2, i % 2, token, min_int(token + at_a_time, tokens));
            }
        }
    }
}
