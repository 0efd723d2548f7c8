/* Times each slot of the kernel table, for each instruction set and row count, after it has
 * compared the slot with scalar. time_kernels.py builds this, and explains its arguments.
 *
 * A strip slot is timed inside a matrix product. Weights and KV pages come from a buffer much
 * larger than any cache, a fresh piece for each run, as they do in a model. */
#include "../../native/internal.h"

#include <stdio.h>
#include <sys/mman.h>

#include "../../native/runtime/system.h"

enum {
    COLD_BYTES = 512 << 20,
    ARENA_BYTES = 256 << 20,
    PATTERN_BYTES = 1 << 20,
    HUGE_PAGE = 2 << 20,
    OUTPUTS = 4096, /* rows of a matrix */
    EXPERTS = 128,
    USED_EXPERTS = 8,
    DELTA_HEAD = 128,
    COMPARED_UNITS = 3, /* a pair of strips, and one alone */
    MOST_RUNS = 256,
    ROUNDS = 9,
    ROUND_NANOSECONDS = 2 * 1000 * 1000,
};

static struct {
    int threads, columns, depth;
    jm_cache cache;
} options;

/* ---- Memory ---- */

static uint8_t *cold, *arena;
static size_t cold_used, arena_used;

static uint8_t *allocate_huge(size_t bytes) {
    uint8_t *memory = allocate_aligned(HUGE_PAGE, bytes);
    if (!memory) {
        fputs("out of memory\n", stderr);
        exit(1);
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

/* Every float16 and float32 in the buffer is normal, and below 2. */
static void fill_cold(void) {
    uint32_t state = 1;
    for (int i = 0; i < PATTERN_BYTES; i += 4) {
        state = state * 1664525 + 1013904223;
        const uint32_t word = ((state ^ state >> 15) & 0xBFFFBFFF) | 0x30003000;
        memcpy(cold + i, &word, sizeof word);
    }
    for (size_t at = PATTERN_BYTES; at < COLD_BYTES; at += PATTERN_BYTES)
        memcpy(cold + at, cold, PATTERN_BYTES);
}

static uint8_t *take_cold(size_t bytes) {
    bytes = (bytes + 4095) / 4096 * 4096;
    cold_used = (cold_used + bytes > COLD_BYTES ? 0 : cold_used) + bytes;
    return cold + cold_used - bytes;
}

static void *take_zeros(size_t bytes) {
    bytes = (bytes + 4095) / 4096 * 4096;
    if ((arena_used += bytes) > ARENA_BYTES) {
        fputs("the shapes are too large\n", stderr);
        exit(1);
    }
    return memset(arena + arena_used - bytes, 0, bytes);
}

static jm_block *take_blocks(int rows, int width) {
    return take_zeros((ceil_div(width, JM_CHUNK) * rows + JM_TILE_SLACK) *
                      sizeof(jm_block[CHUNK_BLOCKS]));
}

static jm_value random_value(int rows, int width) {
    const jm_value value = {take_zeros(sizeof(float) * rows * padded(width)), .width = width,
                            .stride = padded(width)};
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < width; i++)
            row_floats(&value, row)[i] = (int8_t)cold[2 * (row * width + i)] / 128.0f;
    return value;
}

static jm_value with_blocks(jm_value value, int rows) {
    value.blocks = take_blocks(rows, value.width);
    return value;
}

/* ---- One slot's problem ---- */

typedef struct {
    jm_op op;
    jm_call call;
    jm_value result;            /* whose floats are compared */
    size_t cold_bytes;          /* that one run reads */
    double multiplies;          /* in one run */
    const uint8_t **weights[2]; /* the fields of `op` that point to cold memory */
} problem;

static void run_whole(const jm_kernels *kernels, jm_op op, const jm_call *call) {
    jm_run_units(kernels, &op, call, 0, jm_plan_op(&op, call).units);
}

static size_t page_bytes(void) {
    const jm_cache *cache = &options.cache;
    return (size_t)cache->kv_heads * JM_PAGE * (cache->key_size + padded(cache->value_size)) * 2;
}

/* The rows continue one sequence. A page holds as many layers as fit the cold buffer. */
static jm_call make_call(int row_count) {
    const int pages = ceil_div(options.depth + row_count, JM_PAGE);
    jm_row *rows = take_zeros(row_count * sizeof *rows);
    int32_t *wanted = take_zeros(sizeof *wanted);
    *wanted = row_count - 1;
    for (int i = 0; i < row_count; i++)
        rows[i] = (jm_row){.token = i % OUTPUTS, .slot = options.depth + i};
    uint64_t *table = take_zeros(pages * sizeof *table);
    for (int page = 0; page < pages; page++)
        table[page] = (uintptr_t)cold + (size_t)page * (COLD_BYTES / pages / 4096 * 4096);
    const uint64_t **sequences = take_zeros(sizeof *sequences);
    *sequences = table;
    const int64_t scratch_bytes = (jm_scratch_bytes(row_count) + 4095) / 4096 * 4096;
    return (jm_call){
        .rows = rows,
        .row_count = row_count,
        .wanted = wanted,
        .wanted_count = 1,
        .sequences = sequences,
        .table_count = 1,
        .partials = take_zeros(sizeof(float) * pages * JM_SPLIT_ROWS * options.cache.heads *
                               (JM_PARTIAL_HEAD + padded(options.cache.value_size))),
        .scratch = take_zeros(scratch_bytes * options.threads),
        .scratch_bytes = scratch_bytes,
        .threads = options.threads,
    };
}

static int slot_named(const char *name) {
    for (int format = 0; jm_format_at(format); format++)
        if (!strcmp(name, jm_format_at(format)->name))
            return jm_format_at(format)->packed_as;
    return strcmp(name, "per_channel") ? -1 : PER_CHANNEL_SLOT;
}

static jm_matrix cold_matrix(int slot, problem *work) {
    jm_matrix matrix = {cold, slot, OUTPUTS, options.columns};
    if (slot == PER_CHANNEL_SLOT) {
        matrix.row_scales = random_value(1, OUTPUTS).floats;
        work->cold_bytes = (size_t)OUTPUTS * options.columns;
    } else {
        const jm_format *format = jm_format_at(slot);
        work->cold_bytes =
            (size_t)OUTPUTS / JM_PANEL * (options.columns / format->columns) * format->packed_bytes;
    }
    work->multiplies += (double)OUTPUTS * options.columns * work->call.row_count;
    return matrix;
}

static void pose_attention(const char *name, const jm_kernels *kernels, problem *work) {
    const jm_cache cache = options.cache;
    const int rows = work->call.row_count;
    const jm_value queries = random_value(rows, cache.heads * cache.key_size);
    const jm_value angles = random_value(rows, 2 * padded(cache.key_size));
    work->result = with_blocks(random_value(rows, cache.heads * cache.value_size), rows);
    if (!strcmp(name, "angles")) {
        work->op = (jm_op){JM_ANGLES, .angles = {(const uint64_t *)cold, angles, 1}};
        work->result = angles;
    } else if (!strcmp(name, "heads")) {
        const jm_value keys = random_value(rows, cache.kv_heads * cache.key_size);
        work->op = (jm_op){JM_HEADS, .heads = {cache, queries, keys, keys, angles, .scale = 1,
                                               .rotated = cache.key_size, .adjacent = 1}};
        /* Each run turns the queries in place, and true angles keep them finite. */
        run_whole(kernels, (jm_op){JM_ANGLES, .angles = {(const uint64_t *)cold, angles, 0.7f}},
                  &work->call);
        work->result = queries;
    } else if (!strcmp(name, "attend")) {
        work->op = (jm_op){JM_ATTEND, .attend = {cache, queries, work->result}};
        work->cold_bytes = page_bytes() * (options.depth + rows) / JM_PAGE;
        work->multiplies = 2.0 * queries.width * rows * (options.depth + (rows + 1) / 2.0);
    } else {
        run_whole(kernels, (jm_op){JM_ATTEND, .attend = {cache, queries, work->result}},
                  &work->call);
        work->op = (jm_op){JM_MERGE, .attend = {cache, queries, work->result}};
    }
}

static void pose_experts(const char *name, const jm_kernels *kernels, jm_value in, problem *work) {
    const int rows = work->call.row_count, slot_count = rows * USED_EXPERTS;
    jm_routes *routes = take_zeros(sizeof *routes + slot_count * sizeof(jm_choice));
    const jm_value slots = with_blocks(random_value(slot_count, in.width), slot_count);
    const jm_op ops[] = {
        {JM_ROUTE, .route = {random_value(rows, EXPERTS), NULL, USED_EXPERTS, routes}},
        {JM_SCATTER, .scatter = {in, slots, routes}},
        {JM_MIX, .mix = {slots, work->result, .routes = routes}},
    };
    /* All three show in the mixed result. */
    for (int i = 0; i < 3; i++)
        run_whole(kernels, ops[i], &work->call);
    work->op = ops[!strcmp(name, "route") ? 0 : !strcmp(name, "scatter") ? 1 : 2];
}

static void pose_recurrent(const char *name, jm_value in, problem *work) {
    const int rows = work->call.row_count, heads = in.width / DELTA_HEAD;
    jm_state *state = take_zeros(sizeof *state);
    float **after = take_zeros(sizeof *after);
    *after = random_value(DELTA_HEAD, in.width).floats;
    *state = (jm_state){random_value(DELTA_HEAD, in.width).floats, after};
    work->call.states = state;
    const float *factors = random_value(4, in.width).floats;
    if (!strcmp(name, "convolve"))
        work->op = (jm_op){JM_CONVOLVE, .convolve = {in, work->result, factors, 4, JM_SILU}};
    else if (!strcmp(name, "scan"))
        work->op = (jm_op){JM_SCAN, .scan = {random_value(rows, 2 * in.width), in, in, work->result,
                                             take_zeros(heads * sizeof(float)), factors, heads, 1,
                                             DELTA_HEAD}};
    else
        work->op = (jm_op){JM_DELTA, .delta = {random_value(rows, 3 * in.width), in, in, in,
                                               work->result, take_zeros(heads * sizeof(float)),
                                               factors, heads, heads, DELTA_HEAD, 1e-6f}};
}

static bool is_among(const char *name, const char *names) {
    char word[64];
    snprintf(word, sizeof word, " %s ", name);
    return strstr(names, word);
}

/* Quantized inputs are each instruction set's own, so `kernels` prepares them. */
static bool pose(const char *name, const jm_kernels *kernels, int rows, problem *work) {
    *work = (problem){.call = make_call(rows)};
    jm_value in = with_blocks(random_value(rows, options.columns), rows);
    in.row_blocks = take_blocks(rows, in.width);
    run_whole(kernels, (jm_op){JM_MULTIPLY, .multiply = {in, .out = in}}, &work->call);
    run_whole(kernels, (jm_op){JM_QUANTIZE_ROWS, .quantize_rows = {in}}, &work->call);
    const jm_value out = work->result = with_blocks(random_value(rows, in.width), rows);
    jm_op *op = &work->op;

    if (slot_named(name) >= 0) {
        work->result = random_value(rows, OUTPUTS);
        const jm_projection part = {cold_matrix(slot_named(name), work), .out = work->result};
        *op = (jm_op){JM_MATMUL, .matmul = {in, {part}, 1}};
        work->weights[0] = &op->matmul.parts[0].matrix.panels;
    } else if (!strcmp(name, "gated")) {
        work->result = with_blocks(random_value(rows, OUTPUTS), rows);
        const jm_projection gate = {cold_matrix(slot_named("Q4_K"), work)};
        const jm_projection up = {cold_matrix(slot_named("Q4_K"), work)};
        *op = (jm_op){JM_GATED, .gated = {in, work->result, gate, up, JM_SILU}};
        work->weights[0] = &op->gated.gate.matrix.panels;
        work->weights[1] = &op->gated.up.matrix.panels;
    } else if (!strcmp(name, "embed")) {
        const jm_matrix table = {cold, slot_named("Q6_K"), OUTPUTS, in.width};
        *op = (jm_op){JM_EMBED, .embed = {table, out, 1}};
    } else if (!strcmp(name, "norm")) {
        *op = (jm_op){JM_NORM, .norm = {in, out, in.floats, 1e-6f}};
    } else if (!strcmp(name, "quantize_rows")) {
        *op = (jm_op){JM_QUANTIZE_ROWS, .quantize_rows = {in}};
        work->result.blocks = in.row_blocks;
    } else if (!strcmp(name, "multiply")) {
        *op = (jm_op){JM_MULTIPLY, .multiply = {in, in, out, JM_SILU}};
    } else if (!strcmp(name, "select")) {
        *op = (jm_op){JM_SELECT, .select = {out}};
    } else if (is_among(name, " angles heads attend merge ")) {
        pose_attention(name, kernels, work);
    } else if (is_among(name, " route scatter mix ")) {
        pose_experts(name, kernels, in, work);
    } else if (is_among(name, " convolve delta scan ")) {
        pose_recurrent(name, in, work);
    } else {
        return false;
    }
    return true;
}

/* ---- Comparing and timing ---- */

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (size_t at = 0; at < count; at += 4)
        hash = (hash ^ load_u32((const uint8_t *)bytes + at)) * 0x100000001B3;
    return hash;
}

/* Runs the first few units, since scalar is slow, and hashes all that they may have written. */
static uint64_t hash_result(const char *name, const jm_kernels *kernels, int rows) {
    problem work;
    arena_used = 0;
    pose(name, kernels, rows, &work);
    const int units = jm_plan_op(&work.op, &work.call).units;
    jm_run_units(kernels, &work.op, &work.call, 0, min_int(units, COMPARED_UNITS));

    const jm_value *result = &work.result;
    uint64_t hash = hash_bytes(0, result->floats, sizeof(float) * rows * result->stride);
    for (int i = 0; result->blocks && i < rows * result->stride / JM_BLOCK; i++)
        hash = hash_bytes(hash, &result->blocks[i], offsetof(jm_block, offsets));
    if (work.op.kind == JM_ATTEND)
        hash = hash_bytes(hash, work.call.partials,
                          sizeof(float) * options.cache.heads *
                              (JM_PARTIAL_HEAD + padded(options.cache.value_size)));
    return hash;
}

static double time_runs(jm_pool *pool, const jm_kernels *kernels, problem *work, int runs) {
    static jm_op ops[MOST_RUNS];
    static size_t layer;
    const int pages = ceil_div(options.depth + work->call.row_count, JM_PAGE);
    const size_t layers = max_int(1, COLD_BYTES / pages / page_bytes());
    for (int run = 0; run < runs; run++) {
        for (int i = 0; i < 2 && work->weights[i]; i++)
            *work->weights[i] = take_cold(work->cold_bytes);
        if (work->op.kind == JM_ATTEND)
            work->op.attend.cache.offset = ++layer % layers * page_bytes();
        if (work->op.kind == JM_HEADS)
            work->op.heads.cache.offset = ++layer % layers * page_bytes();
        ops[run] = work->op;
    }
    const int64_t start = monotonic_nanoseconds();
    jm_forward(pool, kernels, ops, runs, &work->call);
    return (double)(monotonic_nanoseconds() - start) / runs;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints one line, and returns whether the slot equals scalar. */
static bool report(jm_pool *pool, const jm_isa *isa, const char *name, int rows) {
    const bool same =
        hash_result(name, isa->kernels, rows) == hash_result(name, &jm_scalar_kernels, rows);
    problem work;
    arena_used = 0;
    pose(name, isa->kernels, rows, &work);
    const double once = time_runs(pool, isa->kernels, &work, 1);
    const int runs = min_int(MOST_RUNS, 1 + (int)(ROUND_NANOSECONDS / (once + 1)));
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        times[round] = time_runs(pool, isa->kernels, &work, runs);
    qsort(times, ROUNDS, sizeof *times, compare_doubles);
    if (work.op.kind == JM_HEADS) /* It wrote to the cold buffer. */
        fill_cold();

    const double median = times[ROUNDS / 2];
    printf("%-13s %-11s %5d %10.1f %9.1f %6.1f  %s\n", name, isa->name, rows, median / 1000,
           work.multiplies / median, work.cold_bytes * (work.weights[1] ? 2 : 1) / median,
           same ? "same" : "DIFFERS");
    fflush(stdout);
    return same;
}

static const jm_isa *isa_named(const char *name) {
    for (int i = 0; jm_isa_at(i); i++)
        if (!strcmp(jm_isa_at(i)->name, name) && jm_isa_at(i)->kernels)
            return jm_isa_at(i);
    return NULL;
}

/* The options come first, and then a slot, an instruction set and a row count for each line. */
int main(int count, char **arguments) {
    enum { FIRST_LINE = 7 };
    if (count < FIRST_LINE) {
        fputs("run time_kernels.py, which passes the arguments\n", stderr);
        return 2;
    }
    options.threads = atoi(arguments[1]);
    options.columns = atoi(arguments[2]);
    options.depth = atoi(arguments[3]);
    options.cache =
        (jm_cache){atoi(arguments[4]), atoi(arguments[5]), atoi(arguments[6]), atoi(arguments[6])};
    cold = allocate_huge(COLD_BYTES);
    arena = allocate_huge(ARENA_BYTES);
    fill_cold();
    jm_pool *pool = jm_pool_create(options.threads);

    bool all_same = true;
    printf("%-13s %-11s %5s %10s %9s %6s  %s\n", "slot", "isa", "rows", "us", "G mul/s", "GB/s",
           "as scalar");
    for (char **line = arguments + FIRST_LINE; line + 3 <= arguments + count; line += 3) {
        problem work;
        arena_used = 0;
        if (!pose(line[0], &jm_scalar_kernels, 1, &work)) {
            fprintf(stderr, "there is no slot named %s\n", line[0]);
            return 2;
        }
        if (isa_named(line[1]))
            all_same &= report(pool, isa_named(line[1]), line[0], atoi(line[2]));
    }
    jm_pool_destroy(pool);
    return !all_same;
}
