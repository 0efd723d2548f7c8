/* A quick run of a CPU's kernels beside scalar, in case a compiler, an emulator or a path that we
 * could not try on real hardware gets something wrong. Every row and vector of every tile is
 * compared. Scalar takes most of the time, so it runs once: no result depends on the batch. */
#include "../internal.h"

/* Each size of a direct tile, then tiles that are full or part full, and last the widest ones. */
static const int BATCHES[] = {1, 2, 3, 4, 5, 6, 7, 8, 13, 65};

enum {
    BATCH_COUNT = sizeof BATCHES / sizeof *BATCHES,
    MOST_ROWS = 65,
    DISTINCT_ROWS = 5, /* Inputs repeat after this many, which divides no tile's number of rows. */
    LAYER_ROWS = 13,
    FIRST_POSITION = JM_PAGE - 6, /* The larger batches cross into a second page. */
    WINDOW = 8,
    WIDTH = JM_CHUNK,
    OUTPUTS = MOST_STRIPS * JM_STRIP,
    HEAD = OUTPUTS,
    DELTA_HEAD = JM_STRIP,
    PAGE_BYTES = JM_PAGE * 2 * HEAD * 2,
    LAYER_RESULTS = 8,
};

typedef float output_row[OUTPUTS];
typedef output_row layer_results[LAYER_RESULTS][LAYER_ROWS];

typedef struct {
    ALIGNED uint8_t weights[PAGE_BYTES], pages[2][2][PAGE_BYTES]; /* [page][layer] */
    ALIGNED float input[MOST_ROWS][WIDTH];
    ALIGNED jm_block blocks[2][(MOST_ROWS + JM_TILE_SLACK) * CHUNK_BLOCKS];
    ALIGNED output_row expected_products[STRIP_SLOTS][DISTINCT_ROWS], product[MOST_ROWS];
    ALIGNED layer_results expected_layer, layer;
    ALIGNED float angles[LAYER_ROWS][2 * HEAD], state[2 * DELTA_HEAD * DELTA_HEAD];
    ALIGNED float partials[2 * JM_SPLIT_ROWS * (JM_PARTIAL_HEAD + HEAD)];
    jm_row rows[MOST_ROWS];
    uint64_t page_table[2];
    const uint64_t *sequence;
    float *state_after;
    jm_state states;
    ALIGNED uint8_t scratch[];
} workspace;

int64_t jm_self_check_bytes(void) { return sizeof(workspace) + jm_scratch_bytes(MOST_ROWS); }

static void make_inputs(workspace *work) {
    uint32_t state = 1;
    for (size_t i = 0; i < sizeof work->weights; i += 4) {
        state = state * 1664525 + 1013904223;
        /* Without the top bit of its exponent, any float in any format is finite and small. */
        uint32_t word = (state ^ state >> 15) & 0xBFFFBFFF;
        memcpy(work->weights + i, &word, sizeof word);
    }
    for (int row = 0; row < MOST_ROWS; row++) {
        const int slot = FIRST_POSITION + row;
        work->rows[row] = (jm_row){.token = row % OUTPUTS, .slot = slot, .positions = {slot}};
        for (int i = 0; i < WIDTH; i++)
            work->input[row][i] = (int8_t)work->weights[row % DISTINCT_ROWS * WIDTH + i] / 64.0f;
    }
    for (int page = 0; page < 2; page++)
        work->page_table[page] = (uintptr_t)work->pages[page];
    work->sequence = work->page_table;
    work->state_after = work->state;
    work->states = (jm_state){*work->input, &work->state_after};
}

static void run(const jm_kernels *kernels, workspace *work, int row_count, jm_op op) {
    const jm_call call = {.rows = work->rows,
                          .row_count = row_count,
                          .sequences = &work->sequence,
                          .table_count = 1,
                          .states = &work->states,
                          .partials = work->partials,
                          .scratch = work->scratch,
                          .threads = 1};
    jm_run_units(kernels, &op, &call, 0, jm_plan_op(&op, &call).units);
}

static jm_value output_value(output_row *rows) {
    return (jm_value){.floats = *rows, .width = OUTPUTS, .stride = OUTPUTS};
}

/* Gives the input in all three forms. */
static jm_value quantize_input(const jm_kernels *kernels, workspace *work, int rows) {
    const jm_value in = {*work->input, work->blocks[0], work->blocks[1], WIDTH, WIDTH};
    const jm_value blocks = {.blocks = in.blocks, .width = WIDTH, .stride = WIDTH};
    for (int form = 0; form < 2; form++)
        memset(work->blocks[form], 0, rows * sizeof(jm_block[CHUNK_BLOCKS]));
    run(kernels, work, rows, (jm_op){JM_NORM, .norm = {in, blocks, *work->input, 1e-6f}});
    run(kernels, work, rows, (jm_op){JM_QUANTIZE_ROWS, .quantize_rows = {in}});
    return in;
}

/* The shortest matrix that a slot can take. */
static jm_matrix matrix_for(int slot, const workspace *work) {
    if (slot == PER_CHANNEL_SLOT)
        return (jm_matrix){work->weights, 0, OUTPUTS, JM_BLOCK, *work->input};
    return (jm_matrix){work->weights, slot, OUTPUTS, max_int(4, jm_format_at(slot)->columns)};
}

static void compute_product(const jm_kernels *kernels, workspace *work, jm_value in, int slot,
                            int rows, output_row *out) {
    const jm_projection part = {matrix_for(slot, work), .out = output_value(out)};
    memset(out, 0, rows * sizeof *out);
    run(kernels, work, rows, (jm_op){JM_MATMUL, .matmul = {in, {part}, 1}});
}

/* The operations whose results depend on a row's position. */
static void compute_layer(const jm_kernels *kernels, workspace *work, jm_value in, int rows,
                          layer_results results) {
    const jm_value queries = output_value(results[0]), keys = output_value(results[1]);
    const jm_value attended = output_value(results[2]), convolved = output_value(results[3]);
    const jm_value recalled = output_value(results[4]), values = output_value(results[5]);
    const jm_value scanned = output_value(results[6]), attended_q8 = output_value(results[7]);
    const jm_value angles = {.floats = *work->angles, .width = 2 * HEAD, .stride = 2 * HEAD};
    const jm_projection part = {matrix_for(PER_CHANNEL_SLOT, work)};
    const jm_cache cache = {1, 1, HEAD, HEAD, WINDOW};
    const jm_cache q8 = {1, 1, HEAD, HEAD, WINDOW, .offset = PAGE_BYTES, .quantized = 1};
    const float *factors = *work->input, log_decay = -0.01f;
    const jm_op ops[] = {
        {JM_GATED, .gated = {in, queries, part, part, JM_GELU}},
        {JM_EMBED, .embed = {part.matrix, keys, 1}},
        {JM_MULTIPLY, .multiply = {keys, queries, values, JM_SIGMOID}},
        {JM_ANGLES, .angles = {(const uint64_t *)work->weights, angles, 1}},
        {JM_HEADS,
         .heads = {cache, queries, keys, values, angles, factors, factors, 1e-6f, 0.1f, HEAD}},
        {JM_ATTEND, .attend = {cache, queries, attended}},
        {JM_MERGE, .attend = {cache, queries, attended}},
        {JM_HEADS, .heads = {q8, queries, keys, values, .scale = 1}},
        {JM_ATTEND, .attend = {q8, queries, attended_q8}},
        {JM_MERGE, .attend = {q8, queries, attended_q8}},
        {JM_CONVOLVE, .convolve = {keys, convolved, factors, 2, JM_SILU, DELTA_HEAD * DELTA_HEAD}},
        {JM_DELTA,
         .delta = {in, keys, keys, keys, recalled, &log_decay, factors, 1, 1, DELTA_HEAD, 1e-6f}},
        {JM_SCAN, .scan = {in, keys, keys, scanned, &log_decay, factors, 1, 1, 2,
                           DELTA_HEAD * DELTA_HEAD + OUTPUTS}},
    };
    memset(results, 0, sizeof(layer_results));
    memset(work->angles, 0, sizeof work->angles);
    for (int i = 0; i < 4; i++)
        memcpy(work->pages[i / 2][i % 2], work->weights, PAGE_BYTES);
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
        run(kernels, work, rows, ops[i]);
}

static bool batch_matches(const jm_kernels *kernels, workspace *work, int rows) {
    const jm_value in = quantize_input(kernels, work, rows);
    for (int slot = 0; slot < STRIP_SLOTS; slot++) {
        compute_product(kernels, work, in, slot, rows, work->product);
        for (int row = 0; row < rows; row++)
            if (memcmp(work->product[row], work->expected_products[slot][row % DISTINCT_ROWS],
                       sizeof(output_row)))
                return false;
    }
    if (rows > LAYER_ROWS)
        return true;
    compute_layer(kernels, work, in, rows, work->layer);
    for (int i = 0; i < LAYER_RESULTS; i++)
        if (memcmp(work->layer[i], work->expected_layer[i], rows * sizeof(output_row)))
            return false;
    return true;
}

int32_t jm_self_check(const jm_kernels *kernels, uint8_t *memory) {
    const jm_kernels *scalar = &jm_scalar_kernels;
    workspace *work = (workspace *)memory;
    make_inputs(work);
    jm_value in = quantize_input(scalar, work, DISTINCT_ROWS);
    for (int slot = 0; slot < STRIP_SLOTS; slot++)
        compute_product(scalar, work, in, slot, DISTINCT_ROWS, work->expected_products[slot]);
    in = quantize_input(scalar, work, LAYER_ROWS);
    compute_layer(scalar, work, in, LAYER_ROWS, work->expected_layer);

    for (int b = 0; b < BATCH_COUNT; b++)
        if (!batch_matches(kernels, work, BATCHES[b]))
            return 0;
    return 1;
}
