/* A quick run of a CPU's kernels beside scalar, in case a compiler, an emulator or a path that we
 * could not try on real hardware gets something wrong. It takes under a millisecond. */
#include "../internal.h"

enum {
    ROWS = 13,         /* past the decode kernels */
    COMPARED_ROWS = 6, /* scalar takes most of the time */
    WIDTH = JM_CHUNK,
    HEAD = JM_STRIP,
    MAX_RESULTS = 32,
    STATE_FLOATS = 2 * HEAD * HEAD,
    WEIGHT_BYTES = JM_STRIP * JM_CHUNK + 1024,
};

typedef float result[ROWS][JM_STRIP];

typedef struct {
    ALIGNED uint8_t weights[WEIGHT_BYTES];
    ALIGNED float input[ROWS][WIDTH], normed[ROWS][WIDTH], angles[ROWS][2 * HEAD];
    ALIGNED jm_block blocks[2][(ROWS + JM_TILE_SLACK) * CHUNK_BLOCKS];
    ALIGNED uint8_t page[JM_PAGE * 2 * HEAD * 2];
    ALIGNED float state[STATE_FLOATS];
    result expected[MAX_RESULTS], actual[MAX_RESULTS];
    ALIGNED uint8_t scratch[];
} workspace;

int64_t jm_self_check_bytes(void) { return sizeof(workspace) + jm_scratch_bytes(ROWS); }

static void make_inputs(workspace *work) {
    uint32_t state = 1;
    for (int i = 0; i < WEIGHT_BYTES; i += 4) {
        state = state * 1664525 + 1013904223;
        /* Without the top bit of its exponent, any float in any format is finite and small. */
        uint32_t word = (state ^ state >> 15) & 0xBFFFBFFF;
        memcpy(work->weights + i, &word, sizeof word);
    }
    for (int i = 0; i < ROWS * WIDTH; i++)
        work->input[i / WIDTH][i % WIDTH] = (int8_t)work->weights[i] / 64.0f;
}

static jm_value head_value(result rows) {
    return (jm_value){.floats = *rows, .width = HEAD, .stride = HEAD};
}

/* Returns the number of results. */
static int compute(const jm_kernels *kernels, workspace *work, int row_count, result *results) {
    jm_row rows[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = (jm_row){.token = i, .position = i};
    const uint64_t page = (uintptr_t)work->page, *table = &page;
    const jm_state state = {*work->input, work->state};
    const jm_call call = {.rows = rows,
                          .row_count = row_count,
                          .sequences = &table,
                          .table_count = 1,
                          .states = &state,
                          .scratch = work->scratch,
                          .threads = 1};

    const jm_value input = {.floats = *work->input, .width = WIDTH, .stride = WIDTH};
    const jm_value normed = {*work->normed, work->blocks[0], work->blocks[1], WIDTH, WIDTH};
    const jm_value angles = {.floats = *work->angles, .width = 2 * HEAD, .stride = 2 * HEAD};
    const float *factors = work->input[0];
    jm_op ops[MAX_RESULTS + 8];
    int count = 0, used = 0;

    ops[count++] = (jm_op){JM_NORM, .norm = {input, normed, factors, 1e-6f}};
    ops[count++] = (jm_op){JM_QUANTIZE_ROWS, .quantize_rows = {normed}};
    jm_projection part = {.matrix = {.panels = work->weights, .rows = JM_STRIP}};
    for (int format = 0; jm_format_at(format); format++) {
        part.matrix.format = format;
        part.matrix.columns = max_int(8, jm_format_at(format)->columns);
        part.out = head_value(results[used++]);
        ops[count++] = (jm_op){JM_MATMUL, .matmul = {normed, {part}, 1}};
    }
    const jm_value values = part.out;
    part.matrix.columns = JM_BLOCK;
    part.matrix.row_scales = factors;
    const jm_value queries = head_value(results[used++]), keys = head_value(results[used++]);
    ops[count++] = (jm_op){JM_GATED, .gated = {normed, queries, part, part, JM_GELU}};
    ops[count++] = (jm_op){JM_EMBED, .embed = {part.matrix, keys, 1}};

    const jm_cache cache = {1, 1, HEAD, HEAD};
    const jm_attend attend = {cache, queries, head_value(results[used++])};
    ops[count++] = (jm_op){JM_ANGLES, .angles = {(const uint64_t *)work->weights, angles, 1}};
    ops[count++] = (jm_op){JM_HEADS, .heads = {cache, queries, keys, values, angles, factors,
                                               factors, 1e-6f, 0.1f, HEAD}};
    ops[count++] = (jm_op){JM_ATTEND, .attend = attend};

    const float log_decay = -0.01f;
    const jm_value convolved = head_value(results[used++]), recalled = head_value(results[used++]);
    ops[count++] =
        (jm_op){JM_CONVOLVE, .convolve = {keys, convolved, factors, 2, JM_SILU, HEAD * HEAD}};
    ops[count++] = (jm_op){JM_DELTA, .delta = {input, keys, keys, keys, recalled, &log_decay,
                                               factors, 1, 1, HEAD, 1e-6f}};

    memset(results, 0, used * sizeof *results);
    memset(work->blocks, 0, sizeof work->blocks);
    memset(work->angles, 0, sizeof work->angles);
    for (int i = 0; i < count; i++)
        jm_run_units(kernels, &ops[i], &call, 0, jm_plan_op(&ops[i], &call).units);
    return used;
}

int32_t jm_self_check(const jm_kernels *kernels, uint8_t *memory) {
    workspace *work = (workspace *)memory;
    make_inputs(work);
    compute(&jm_scalar_kernels, work, COMPARED_ROWS, work->expected);
    const int batches[] = {ROWS, 3, 1};
    for (int b = 0; b < 3; b++)
        for (int i = compute(kernels, work, batches[b], work->actual); i-- > 0;)
            if (memcmp(work->actual[i], work->expected[i],
                       min_int(batches[b], COMPARED_ROWS) * sizeof(float[JM_STRIP])))
                return 0;
    return 1;
}
