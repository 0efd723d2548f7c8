/* The whole ABI of the native library. cffi reads this file as it stands, so it holds plain
 * declarations only, and its includer brings <stdint.h>.
 *
 * Nothing here checks its arguments or allocates during a forward pass: Python does both. */

enum {
    JM_BLOCK = 32,         /* columns that share one activation scale */
    JM_PANEL = 16,         /* weight rows that are interleaved in memory */
    JM_STRIP = 32,         /* two panels: the unit of work, and what every width is padded to */
    JM_CHUNK = 256,        /* columns of a strip that are unpacked at a time */
    JM_PAGE = 128,         /* positions in a KV page, which is also one attention chunk */
    JM_MAX_HEAD = 512,     /* dimensions of a head */
    JM_MAX_GROUP = 64,     /* query heads on one KV head */
    JM_MAX_EXPERTS = 1024, /* in one layer */
    JM_MAX_PARTS = 4,      /* matrices that one operation multiplies */
    JM_TILE_SLACK = 16,    /* rows past the batch's end that a tile may read, and then discards */
    JM_SPLIT_ROWS = 8, /* attention is split by page, too, for batches of up to this many rows */
    JM_PARTIAL_HEAD =
        16 /* floats before a partial result's values: its maximum, its sum, padding */
};

/* ---- Weights ---- */

typedef struct {
    const char *name; /* as GGUF names the type */
    int32_t columns;  /* columns in one stored block; 1 for float types */
    int32_t stored_bytes;
    int32_t packed_bytes; /* of those columns, for the 16 rows of a panel */
    int32_t packed_as;    /* the format whose kernels read it, which is usually itself */
    int32_t grid_entries; /* that jm_pack needs */
} jm_format;

typedef struct {
    const uint8_t *panels;
    int32_t format; /* a jm_format's packed_as */
    int32_t rows;   /* before padding to JM_STRIP */
    int32_t columns;
    const float *row_scales; /* not NULL if the panels are from jm_pack_per_channel */
} jm_matrix;

/* The formats in index order, then NULL. */
const jm_format *jm_format_at(int32_t index);

/* Repacks rows as GGUF stores them. `panels` is zeroed and has room for whole panels. Returns 0
 * if a weight or a scale is not finite. Each byte of an entry of `grid` is the rank of one of that
 * entry's values among all that the grid has. */
int32_t jm_pack(int32_t format, const uint64_t *grid, const uint8_t *stored, int32_t rows,
                int32_t columns, uint8_t *panels);

/* The same for Q8_0 rows, which become a byte per weight and one scale per row. That scale is not
 * finite if one of the row's was not. */
void jm_pack_per_channel(const uint8_t *stored, int32_t rows, int32_t columns, uint8_t *panels,
                         float *row_scales);

/* ---- Quantizing, for `convert` ---- */

/* Returns the index of the quantizer for a type, as GGUF names it, or -1 if there is none. */
int32_t jm_find_quantizer(const char *name);

/* Writes `count` floats in the float format `source` as GGUF stores that type. They are whole
 * stored blocks, and a multiple of JM_BLOCK. Returns 0 if one is too large for the type. */
int32_t jm_quantize(int32_t quantizer, int32_t source, const uint8_t *floats, int64_t count,
                    uint8_t *stored);

/* ---- Activations ---- */

/* 32 activations in [-127, 127], in one cache line. */
typedef struct {
    int8_t codes[32];
    float scale;
    float scaled_sum;        /* scale * the sum of the codes */
    float scaled_second_sum; /* the same for the last 16 */
    int32_t offsets[5]; /* multiples of partial sums, as the instruction set's tile wants them */
} jm_block;

/* One vector for each row of the batch, in the forms that its readers need; the others are NULL. */
typedef struct {
    float *floats;    /* [row][stride], zero from width on */
    jm_block *blocks; /* [chunk][row][JM_CHUNK / JM_BLOCK], so that a tile reads front to back */
    jm_block *row_blocks; /* the same with one scale for a whole row, by JM_QUANTIZE_ROWS */
    int32_t width;
    int32_t stride; /* width, padded to JM_STRIP */
} jm_value;

/* The slots of the rows that chose one expert. Their blocks lie as a batch of `count` rows would.
 */
typedef struct {
    int32_t expert, first, count;
} jm_bucket;

typedef struct {
    int32_t expert;
    float weight;
    int32_t slot;
} jm_choice;

/* JM_ROUTE makes the choices, and JM_SCATTER sorts them into slots and buckets. */
typedef struct {
    int32_t experts;
    int32_t used; /* experts for each row */
    int32_t bucket_count;
    jm_bucket buckets[JM_MAX_EXPERTS];
    jm_choice choices[]; /* [row][used] */
} jm_routes;

/* ---- Operations ---- */

typedef enum {
    JM_EMBED,
    JM_NORM,
    JM_QUANTIZE_ROWS,
    JM_MATMUL,
    JM_GATED,
    JM_MULTIPLY,
    JM_ANGLES,
    JM_HEADS,
    JM_ATTEND,
    JM_MERGE,
    JM_CONVOLVE,
    JM_DELTA,
    JM_SCAN,
    JM_ROUTE,
    JM_SCATTER,
    JM_FETCH,
    JM_MIX,
    JM_AVERAGE,
    JM_SELECT,
    JM_SKETCH,
    JM_SCORE,
    JM_SHORTLIST,
    JM_OP_KINDS
} jm_op_kind;

typedef enum {
    JM_IDENTITY,
    JM_SILU,
    JM_GELU,
    JM_SIGMOID,
    JM_TANH,
    JM_SQUARED_RELU,
    JM_CLAMPED_SWIGLU /* gpt-oss's, for jm_gated only */
} jm_activation;

/* out = scale * table[token or position], or out += that. */
typedef struct {
    jm_matrix table;
    jm_value out;
    float scale;
    int32_t accumulate, by_position;
} jm_embed;

/* out = weight * in / rms(in), or out = sum_scale * (out + that). A bias makes it a layer norm,
 * which takes the mean out first, needs out.floats, and cannot accumulate. */
typedef struct {
    jm_value in, out;
    const float *weight;
    float epsilon;
    int32_t accumulate;
    float sum_scale;
    const float *bias; /* or NULL */
    int32_t group; /* if not 0, each run of so many whole blocks' columns has an rms of its own */
} jm_norm;

/* Fills value.row_blocks from value.floats. */
typedef struct {
    jm_value value;
} jm_quantize_rows;

/* scale * matrix * in + addend + bias. Each expert has a scale and a padded bias of its own. */
typedef struct {
    jm_matrix matrix;
    const float *bias; /* or NULL */
    jm_value out;
    const float *scales; /* or NULL */
    jm_value addend;     /* which may have no floats */
} jm_projection;

/* For each part, out = scale * activation(its projection), or out += that. Per-channel matrices
 * read in.row_blocks, other quantized ones in.blocks if it is there, and the rest in.floats. With
 * routes, the values hold slots, and each matrix is the first of a stack with one for each expert.
 */
typedef struct {
    jm_value in;
    jm_projection parts[4];
    int32_t part_count;
    int32_t accumulate;
    float softcap;           /* if not 0, out = softcap * tanh(out / softcap) */
    const jm_routes *routes; /* or NULL */
    jm_activation activation;
    float scale;        /* 0 stands for 1 */
    int32_t is_checked; /* a result that is not finite sets call->not_finite */
} jm_matmul;

/* out = activation(gate * in) * (up * in), for SiLU, GELU or the clamped SwiGLU */
typedef struct {
    jm_value in, out;
    jm_projection gate, up; /* their `out` is unused */
    jm_activation activation;
    const jm_routes *routes; /* as for jm_matmul */
} jm_gated;

/* out = activation(in) * factor, or without the factor if that has no floats. */
typedef struct {
    jm_value in, factor, out;
    jm_activation activation;
} jm_multiply;

/* out = the cosines, then the sines, of position * frequency; each half is padded to JM_STRIP. */
typedef struct {
    const uint64_t *frequencies; /* per dimension of a head, in 2^-64 turns per position */
    jm_value out;
    float magnitude; /* multiplies both */
    int32_t ahead;   /* is added to each position */
} jm_angles;

/* A layer's heads, and where its keys and values lie. For each KV head, a page holds two matrices
 * in panels: keys, with a row per position, then values, with a column per position. They are
 * float16, or if `quantized` they are int8, and each is followed by a float scale per position. */
typedef struct {
    int32_t heads, kv_heads, key_size, value_size;
    int32_t window; /* positions that a query sees, its own included; 0 for all */
    /* Unless this is set, attention is causal. If it is, a query also sees the rows that follow it
     * in the pass, as far ahead as its window reaches back. */
    int32_t bidirectional;
    int32_t table;  /* which of a sequence's page tables */
    int64_t offset; /* of this layer within a page, in bytes */
    float softcap;  /* on the scores, as in jm_matmul */
    int32_t quantized;
} jm_cache;

/* Normalizes and rotates each head. Scales queries in place, and stores keys and values.
 * A layer that attends to another's cache has neither. */
typedef struct {
    jm_cache cache;
    jm_value queries, keys, values, angles;
    const float *query_norm, *key_norm; /* or NULL */
    float epsilon;
    float scale;
    int32_t rotated;  /* dimensions at the front of a head that turn */
    int32_t adjacent; /* pairs are (2i, 2i + 1), not (i, i + rotated / 2) */
    int32_t normalize_values;
    const float *position_scales; /* NULL, or a further scale for each `period` positions */
    int32_t period;
} jm_heads;

/* JM_ATTEND and then JM_MERGE, with the same arguments, give out = softmax(queries * keys) *
 * values. out.floats is always there. */
typedef struct {
    jm_cache cache;
    jm_value queries, out;
    const float *sinks; /* NULL, or for each head a score that joins the softmax and has no value */
} jm_attend;

/* out = activation(the sum over taps of weights[tap] * in, from taps - 1 positions back up to now,
 * plus a bias) */
typedef struct {
    jm_value in, out;
    const float *weights; /* [tap][in.stride] */
    int32_t taps;
    jm_activation activation;
    int64_t state;     /* where the last inputs lie in a sequence's state: [taps - 1][in.stride] */
    const float *bias; /* or NULL */
} jm_convolve;

/* Gated DeltaNet, then out = norm * that / rms(that) * silu(gate) for each head. Value head h has
 * key head h % key_heads, decay exp(log_decays * softplus(steps)), and rate sigmoid(rates). */
typedef struct {
    jm_value in; /* the queries, the keys and then the values */
    jm_value gate, steps, rates, out;
    const float *log_decays, *norm;
    int32_t key_heads, value_heads;
    int32_t size; /* of every head: a multiple of JM_STRIP */
    float epsilon;
    int64_t state; /* where value_heads * size * size floats lie in a sequence's state */
} jm_delta;

/* Mamba-2's selective scan, then out = (that + skip * x) * silu(gate). A head has the step
 * softplus(steps) and the decay exp(log_decays * step). The channels are whole strips, and so is
 * each group's share of them. */
typedef struct {
    jm_value in; /* x, and then B and C, which have state_size floats for each group */
    jm_value gate, steps, out;
    const float *log_decays, *skips; /* by head */
    int32_t heads, groups, state_size;
    int64_t state; /* where state_size floats for each channel lie in a sequence's state */
} jm_scan;

/* Chooses each row's best experts, and weighs them by the softmax of their scores. With `biases`,
 * it chooses by sigmoid(score) + bias instead, and weighs by that sigmoid. */
typedef struct {
    jm_value scores;
    const float *scales; /* a further factor for each expert, or NULL */
    int32_t used;
    jm_routes *routes;
    const float *biases;  /* or NULL */
    int32_t unnormalized; /* Those sigmoids are not divided by their sum. */
} jm_route;

/* Gives each choice a slot, and copies its row there. `in` has every form that `out` has. */
typedef struct {
    jm_value in, out;
    jm_routes *routes;
} jm_scatter;

/* Has the system start to read the chosen experts from their file, if `call->is_mapped`. */
typedef struct {
    const jm_routes *routes;
    jm_matrix matrices[3]; /* as for jm_matmul, and in the order of their use */
    int64_t expert_bytes[3];
    int32_t matrix_count;
} jm_fetch;

/* out = the weighted sum of a row's slots + sigmoid(shared_gate) * shared, or out += that. The
 * shared expert may be absent. Only floats are read and written. */
typedef struct {
    jm_value in, out, shared, shared_gate;
    const jm_routes *routes;
    int32_t accumulate;
} jm_mix;

/* out = the mean of `in` over a sequence's rows in this pass, up to this one. It writes floats. */
typedef struct {
    jm_value in, out;
} jm_average;

/* Moves the wanted rows' floats to the front. After the last one, operations see those rows only.
 */
typedef struct {
    jm_value value;
    int32_t last;
} jm_select;

/* Makes a 2-bit copy of (head - centres) * factors, which have a float for each column. The head's
 * columns are whole blocks. The copy has jm_sketch_panel_bytes for each of its panels. */
typedef struct {
    jm_matrix head;
    const float *centres, *factors;
    uint8_t *sketch;
} jm_sketch;

int64_t jm_sketch_panel_bytes(int32_t columns);

/* scores[panel] = the largest of that panel's rows of sketch * in.row_blocks, for a call's one row.
 */
typedef struct {
    jm_value in;
    const uint8_t *sketch;
    int32_t strips;
    float *scores;
} jm_score;

/* logits[i] = what a jm_matmul with this scale and soft cap gives for panels[i] of the head, for a
 * call's one row. A thread's scratch has room for a strip of the head past jm_scratch_bytes(1). */
typedef struct {
    jm_value in;
    jm_matrix head;
    float scale, softcap;
    const int32_t *panels;
    int32_t count; /* of panels, which is even */
    float *logits; /* [count][JM_PANEL] */
} jm_shortlist;

typedef struct {
    jm_op_kind kind;
    union {
        jm_embed embed;
        jm_norm norm;
        jm_quantize_rows quantize_rows;
        jm_matmul matmul;
        jm_gated gated;
        jm_multiply multiply;
        jm_angles angles;
        jm_heads heads;
        jm_attend attend;
        jm_convolve convolve;
        jm_delta delta;
        jm_scan scan;
        jm_route route;
        jm_scatter scatter;
        jm_fetch fetch;
        jm_mix mix;
        jm_average average;
        jm_select select;
        jm_sketch sketch;
        jm_score score;
        jm_shortlist shortlist;
    };
} jm_op;

/* ---- A forward pass ---- */

typedef struct {
    int32_t token, sequence, position;
    int32_t last_position; /* of the same sequence in this pass */
} jm_row;

/* The recurrent layers' memory of a sequence. `before` is only read, so a call can be abandoned. */
typedef struct {
    const float *before;
    float *const *after; /* the state after the last row, or with `each_row`, after every row */
    int32_t each_row;
} jm_state;

typedef struct {
    const jm_row *rows; /* a sequence's rows are adjacent, and ascend by position */
    int32_t row_count;
    const int32_t *wanted; /* ascending indices into rows */
    const jm_row *wanted_rows;
    int32_t wanted_count;
    const uint64_t *const *sequences; /* page addresses: [sequence][page * table_count + table] */
    int32_t table_count;
    const jm_state *states; /* by sequence */
    /* With `partials`, attention is split by page and JM_MERGE joins the pages: room for
     * [pages seen][JM_SPLIT_ROWS][head][JM_PARTIAL_HEAD + padded value_size]. May be NULL. */
    float *partials;
    uint8_t *scratch; /* scratch_bytes for each of the pool's threads */
    int64_t scratch_bytes;
    int32_t threads;
    int32_t is_mapped;    /* the weights lie in a file, and may not be in memory */
    int64_t *nanoseconds; /* if not NULL, each operation's time is added here */
    int32_t *not_finite;
    int32_t cancel; /* jm_cancel sets it. It is last, since the rest is copied during a call. */
} jm_call;

typedef struct jm_kernels jm_kernels;
typedef struct jm_pool jm_pool;

typedef struct {
    const char *name;
    const jm_kernels *kernels; /* NULL if this CPU lacks the instructions */
} jm_isa;

/* The instruction sets of this build from slowest to fastest, then NULL. */
const jm_isa *jm_isa_at(int32_t index);

/* Whether the kernels match scalar on a small fixed problem. `memory` is zeroed and page-aligned.
 */
int32_t jm_self_check(const jm_kernels *kernels, uint8_t *memory);
int64_t jm_self_check_bytes(void);

/* Starts threads - 1 workers, since the caller is one of them. NULL if the system refuses. */
jm_pool *jm_pool_create(int32_t threads);
void jm_pool_destroy(jm_pool *pool);

int64_t jm_scratch_bytes(int32_t rows);

/* Runs the operations in order. Returns 0 if it was cancelled. One call at a time for a pool. */
int32_t jm_forward(jm_pool *pool, const jm_kernels *kernels, const jm_op *ops, int32_t op_count,
                   const jm_call *call);

/* Ends a call after its current operation. Any thread may do so. */
void jm_cancel(jm_call *call);

/* How an operation is cut up: any thread may compute any range of its units. */
typedef struct {
    int32_t units;
    int32_t most; /* that one thread takes at a time */
} jm_plan;

jm_plan jm_plan_op(const jm_op *op, const jm_call *call);

enum { JM_MOST_TEAMS = 16 };

/* Threads form teams of neighbours, and each team gets an equal share of an operation's units. */
int32_t jm_team_count(int32_t threads);

/* The units in a thread's next claim, when `left` of its team's are unclaimed. */
int32_t jm_claim_size(jm_plan plan, int32_t left, int32_t threads);

/* Computes units [first, end) of one operation on the calling thread. */
void jm_run_units(const jm_kernels *kernels, const jm_op *op, const jm_call *call, int32_t first,
                  int32_t end);

/* ---- Sampling ---- */

/* weights = exp((logits - top) / temperature), with the same bits on every instruction set. */
void jm_softmax_weights(const jm_kernels *kernels, const float *logits, int32_t count, float top,
                        float temperature, float *weights);

enum { JM_BIN_SHIFT = 18, JM_BINS = 4096 };

/* Adds the 24-bit significand of each weight in [0, 1] to sums[its bits >> JM_BIN_SHIFT]. */
void jm_sum_by_size(const float *weights, int32_t count, uint64_t *sums);

/* The sum of each JM_CHUNK weights, without those below `floor`. */
void jm_sum_by_chunk(const float *weights, int32_t count, float floor, double *sums);

/* ---- The floating-point mode ---- */

typedef struct {
    uint64_t opaque[8];
} jm_float_mode;

/* Puts the calling thread in IEEE 754's default mode: round to nearest, with subnormals. Every
 * function here does so itself; these two are for arithmetic outside the library. */
void jm_enter_default_float_mode(jm_float_mode *saved);
void jm_restore_float_mode(const jm_float_mode *saved);

/* ---- Memory ---- */

/* Writes a zero to each page in turn, until another thread sets *stop. */
void jm_fault_in(uint8_t *memory, int64_t bytes, const int32_t *stop);

/* Brings part of a mapped file into memory and into this process's page tables. */
void jm_map_in(const uint8_t *memory, int64_t bytes);

/* Brings every cache line in from memory, and returns a sum that depends on each. */
uint32_t jm_read_memory(const uint8_t *memory, int64_t bytes);
