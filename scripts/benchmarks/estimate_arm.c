/* Runs one kernel once, between two marks, and prints its number of multiply-adds. estimate_arm.py
 * builds this and traces it. It defines KERNELS as an instruction set's source file, and SLOT as a
 * strip slot, or else QUANTIZED_CACHE for attention. Weights are zeros, since no branch reads them.
 */
#include <stdio.h>
#include <stdlib.h>

#include "internal.h"
#include "ops/cache.h"

/* A static table lets the compiler drop the other kernels, which take minutes to build. */
#define jm_neon_kernels static table
#define jm_neon_i8mm_kernels static table
#define JM_WITHOUT_SME
#include KERNELS

OUTLINE void trace_mark(void) { __asm__ volatile("nop" ::: "memory"); }

static void *zeros(size_t bytes) { return calloc(1, bytes); }

#ifdef SLOT
/* Two strips, as a matrix product takes them. */
static long run(int tokens, int columns) {
    const int rows = tokens + JM_TILE_SLACK, blocks = rows * columns / JM_BLOCK;
    const jm_value in = {.floats = zeros(sizeof(float) * rows * columns),
                         .blocks = zeros(sizeof(jm_block) * blocks),
                         .width = columns,
                         .stride = columns};
    for (int i = 0; i < blocks; i++)
        in.blocks[i].scale = 1;
    strip_product product = {.strip_count = MOST_STRIPS,
                             .columns = columns,
                             .in = &in,
                             .tokens = tokens,
                             .stage = zeros(STAGE_BYTES)};
    for (int s = 0; s < MOST_STRIPS; s++)
        product.strips[s] = (weight_strip){.panels = zeros(sizeof(float[JM_STRIP]) * columns),
                                           .row_scales = zeros(sizeof(float[JM_STRIP])),
                                           .out = zeros(sizeof(float[JM_STRIP]) * rows)};
    /* The kernel must not be specialized for these arguments. */
    strip_kernel *volatile kernel = table.strips[SLOT];
    trace_mark();
    kernel(&product);
    trace_mark();
    return (long)MOST_STRIPS * JM_STRIP * columns * tokens;
}
#else
/* Four heads of 64 share a KV head, and the last token is the last of `depth`. */
static long run(int tokens, int depth) {
    enum { HEADS = 4, HEAD_SIZE = 64, WIDTH = HEADS * HEAD_SIZE };
    const jm_cache cache = {HEADS, 1, HEAD_SIZE, HEAD_SIZE, .quantized = QUANTIZED_CACHE};
    const jm_value queries = {zeros(sizeof(float[WIDTH]) * tokens), .width = WIDTH,
                              .stride = WIDTH};
    const jm_op op = {JM_ATTEND, .attend = {cache, queries, .out = queries}};
    uint64_t *pages = zeros(sizeof *pages * depth / JM_PAGE);
    for (int page = 0; page < depth / JM_PAGE; page++)
        pages[page] = (uintptr_t)zeros(sizeof(float[JM_PAGE][HEAD_SIZE]));
    jm_row *rows = zeros(sizeof *rows * tokens);
    long seen = 0;
    for (int row = 0; row < tokens; row++) {
        rows[row].slot = depth - tokens + row;
        seen += rows[row].slot + 1;
    }
    const uint64_t *sequences[] = {pages};
    const jm_call call = {
        .rows = rows, .row_count = tokens, .sequences = sequences, .table_count = 1, .threads = 1};
    const op_context context = {.scratch = zeros(sizeof(attention_scratch))};
    op_kernel *volatile kernel = table.ops[JM_ATTEND];
    trace_mark();
    kernel(&op, &call, 0, ceil_div(tokens, rows_per_unit(&cache, &call)), context);
    trace_mark();
    return 2 * WIDTH * seen;
}
#endif

int main(int count, char **arguments) {
    printf("%ld\n", run(atoi(arguments[1]), atoi(arguments[2])));
    return 0;
}
