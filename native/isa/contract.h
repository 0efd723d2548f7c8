/* What an instruction set must define before it includes ops/all.h, and what each piece must
 * compute. The compiler holds a set to these declarations. scalar/ is the plainest example.
 *
 * A set's kernels.c has its tuning constants, then its vectors, its dot products and its tile, and
 * then its table. The table starts as SHARED_KERNELS, and the set may overwrite any slot. */
#pragma once

#include "../formats/format.h"

/* ---- Tuning ----
 *
 * No constant here can change a result. scripts/benchmarks/time_kernels.py times them.
 *
 *     TILE_VECTORS, TILE_TOKENS   the shape of a staged tile
 *     STAGED_PREFETCH_BYTES       how far past the next chunk a staged one prefetches
 *     FLOAT_TILE_PANELS           with FLOAT_TILE_TOKENS, the shape of a tile of floats
 *     LONE_TOKEN_PANELS           its panels if there is only one token
 *     FLOAT_PREFETCH_BYTES        how far ahead float weights are prefetched
 *     MOST_UNWIDENED_TOKENS       for more, 16-bit weights become float32 ahead of the tiles,
 *     WIDENED_FLOATS              this many at a time
 *
 * A set with dot products within a lane also has direct tiles:
 *
 *     MOST_DIRECT_TOKENS          the largest batch that is not staged
 *     MOST_LEFTOVER_TOKENS        the most that go direct rather than in a part-filled staged tile
 *     DIRECT_TILE_TOKENS          the most in one direct tile
 *     MOST_DIRECT_VECTORS         its vectors, which are halved if it would pass DIRECT_SUMS
 *     PREFETCH_BYTES              how far ahead it prefetches each panel
 */

_Static_assert(STRIP_VECTORS % TILE_VECTORS == 0, "a strip must be whole tiles");
_Static_assert((int)TILE_TOKENS <= MOST_TILE_TOKENS, "a tile must fit tile_dots");
_Static_assert((int)FLOAT_TILE_PANELS <= LONE_TOKEN_PANELS && 4 % LONE_TOKEN_PANELS == 0 &&
                   4 % FLOAT_TILE_PANELS == 0,
               "a tile of floats has 1, 2 or 4 panels, and a lone token has no fewer");
_Static_assert(JM_PANEL % LANES == 0, "a panel must be whole vectors");
_Static_assert((int)MOST_TILE_TOKENS <= JM_TILE_SLACK, "a tile must not read past the slack");

/* ---- Vectors ----
 *
 * vfloat, vint and vbytes have LANES lanes of a float, an int32 and four bytes. Arithmetic, shifts
 * and bitwise operators come from the compiler's vector extension. No load needs alignment. */

_Static_assert(sizeof(vfloat) == 4 * LANES && sizeof(vint) == 4 * LANES &&
                   sizeof(vbytes) == 4 * LANES,
               "a lane is 32 bits");

INLINE vfloat vf_splat(float value);
INLINE vfloat vf_load(const float *from);
INLINE void vf_store(float *to, vfloat value);
INLINE vfloat vf_load_bf16(const uint8_t *from);
INLINE vfloat vf_load_f16(const uint8_t *from);
INLINE vfloat vf_from_int(vint value);
INLINE vfloat vf_from_bits(vint bits);
INLINE vfloat vf_zero_where_less(vfloat a, vfloat b, vfloat value);

/* Takes NaN and values within [-65504, 65504]. Rounds to nearest, ties to even. */
INLINE void vf_store_f16(uint8_t *to, vfloat value);

/* Both give b when either is NaN or both are zeros, as x86 does. */
INLINE vfloat vf_max(vfloat a, vfloat b);
INLINE vfloat vf_min(vfloat a, vfloat b);

/* Lane i gets lane i + count, for each i below `count`, which is a power of two below LANES. */
INLINE vfloat vf_lanes_down(vfloat value, int count);

/* a * b + c, rounded once. */
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c);

INLINE vint vi_splat(int32_t value);
INLINE vint vi_load(const int32_t *from);
INLINE vint vi_load_i8(const uint8_t *from);
INLINE vint vi_bits(vfloat value);
INLINE vint vi_max(vint a, vint b);
INLINE int32_t vi_max_across(vint value);

INLINE vbytes vb_load(const uint8_t *from);

/* Each byte is shifted right and masked. The mask never keeps a bit that came from a neighbour. */
INLINE vbytes vb_shift_and(vbytes bytes, int shift, uint8_t mask);

/* Each byte, which is below 16, picks one from the table. */
INLINE vbytes vb_look_up(const int8_t table[16], vbytes bytes);

/* Byte `index` of each lane, as a signed number. */
INLINE vint vb_signed_byte(vbytes bytes, int index);

/* ---- Floats by lane ----
 *
 * A set whose fma can take one factor from a lane of a vector defines these. */
#ifdef HAS_FMA_BY_LANE

/* A column of a panel, as load_weights gives it. */
INLINE void load_column(float_format format, const uint8_t *from, vfloat column[JM_PANEL / LANES]);

/* a * b[lane] + c, rounded once. */
INLINE vfloat vf_fma_by_lane(vfloat a, vfloat b, int lane, vfloat c);
#endif

/* ---- Activations ---- */

/* Rounds 32 values within [-127, 127] to the nearest integer, ties to even. */
INLINE void round_to_codes(const vfloat values[JM_BLOCK / LANES], int8_t codes[JM_BLOCK]);

/* Sums a block's codes, and fills any `offsets` that the set's dot products want. */
INLINE code_sums sum_codes(jm_block *block);

/* ---- Dot products within a lane ----
 *
 * A set that can multiply a quad within each 32-bit lane defines these steps, and includes
 * matmul/lane_dots.h. A block is summed in one run of quads, or in two if its halves have scales of
 * their own. */
#ifdef HAS_LANE_DOTS

_Static_assert((int)DIRECT_TILE_TOKENS <= MOST_TILE_TOKENS, "a tile must fit tile_dots");

/* The sums before a run's first quad, which take the zero point out. */
INLINE vint start_run(const quant_format *format, const jm_block *block, int run);

/* A quad of codes in the form that add_quad takes. Staging does this once for all tokens. */
INLINE vbytes as_operand(const quant_format *format, vbytes codes);

/* Adds four columns of LANES rows, times the same columns of one token. `few_tokens` says that the
 * token's codes serve more products than the rows' do. */
INLINE vint add_quad(const quant_format *format, vint sums, vbytes codes, const jm_block *block,
                     int quad, bool few_tokens);

/* The run's share of the block's sum, as int32 and times its half_scale. */
INLINE vint end_run(const quant_format *format, vint sums, vint half_scale, const jm_block *block);
#endif

/* ---- The prefill tile ----
 *
 * matmul/lane_tile.h makes one from the steps above. A set with matrix instructions, or with
 * no dot product, writes its own. `staged_codes` holds a block of a strip, in any form. */

/* Stages the LANES rows of one of the strip's vectors. */
INLINE void stage_codes(const quant_format *format, const vbytes quads[BLOCK_QUADS], int vector,
                        staged_codes *staged);

/* dots[t][v] = the exact sum of half_scale * (code - zero_point) * activation over a block, for
 * token t and the rows of vector first_vector + v. Tokens are CHUNK_BLOCKS apart in `inputs`. */
INLINE void staged_dots(const quant_format *format, const staged_codes *staged,
                        unsigned first_vector, const block_scales scales[TILE_VECTORS],
                        const jm_block *inputs, tile_dots dots);

/* For per-channel weights: adds a block's dots to `sums`, in whatever order suits the tile. */
INLINE void add_raw_dots(const quant_format *format, const staged_codes *staged,
                         unsigned first_vector, const jm_block *inputs, tile_dots sums);

/* Puts those sums in the order of staged_dots. */
INLINE void arrange_raw_dots(tile_dots sums);
