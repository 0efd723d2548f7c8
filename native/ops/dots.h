/* A block's exact integer sums, for instruction sets that multiply a group of four bytes within
 * each 32-bit lane. A block is summed in one run of groups, or in two if its halves have scales of
 * their own. The instruction set's dot.h supplies the steps of a run:
 *
 *     start_run   the sums before the first group, which take the zero point out
 *     add_group   adds four columns of LANES rows, times the same columns of one token
 *     end_run     the run's share of the block's sum, as int32 and times its half_scale
 */
#pragma once

#include "../formats/format.h"

#define HAS_LANE_DOTS

/* dots[t][v] = the sum of half_scale * (code - zero_point) * activation, for token t and the rows
 * whose planes of `bits` bits start at planes[v]. Every sum advances a group at a time, which keeps
 * many short chains in flight, and loads each operand once. */
INLINE void lane_dots(const quant_format *format, int bits, const uint8_t *const planes[],
                      const block_scales scales[], int vectors, const jm_block *inputs, int tokens,
                      vint dots[][STRIP_VECTORS]) {
    const int runs = format->has_half_scales ? 2 : 1, length = BLOCK_GROUPS / runs;
    UNROLL for (int run = 0; run < runs; run++) {
        vint sums[TILE_TOKENS][STRIP_VECTORS];
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[t][v] = start_run(format, &inputs[t * CHUNK_BLOCKS], run);
            }
        }
        UNROLL for (int i = 0; i < length; i++) {
            const int group = run * length + i;
            UNROLL for (int t = 0; t < tokens; t++) {
                UNROLL for (int v = 0; v < vectors; v++) {
                    sums[t][v] = add_group(format, sums[t][v], unpack_group(bits, planes[v], group),
                                           &inputs[t * CHUNK_BLOCKS], group);
                }
            }
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                vint dot = end_run(format, sums[t][v], scales[v].half_scales[run],
                                   &inputs[t * CHUNK_BLOCKS]);
                dots[t][v] = run ? dots[t][v] + dot : dot;
            }
        }
    }
}
