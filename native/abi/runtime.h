/* Running operations on a pool of threads, and what else Python needs of the machine. */

/* ---- A forward pass ---- */

/* What a row sees of its span, which is its picture, its window of patches or an encoder's text. */
typedef enum {
    JM_BY_LAYER,   /* up to the span's end, in the layers that look ahead */
    JM_WHOLE_SPAN, /* all of it in every layer, even past a window */
    JM_ONLY_SPAN   /* all of it, and nothing else */
} jm_reach;

/* Until a picture comes, a row of text has the same number as its slot and its three positions. */
typedef struct {
    int32_t token, sequence;
    int32_t slot;                  /* its place in the sequence, and so in the KV cache */
    int32_t first_slot, last_slot; /* of its span, which is all in this pass */
    jm_reach reach;
    int32_t positions[3]; /* that it is rotated by: time, a picture's row, and its column */
    const float *vector;  /* NULL, or what JM_INSERT gives it */
} jm_row;

/* The recurrent layers' memory of a sequence. `before` is only read, so a call can be abandoned. */
typedef struct {
    const float *before;
    float *const *after; /* the state after the last row, or with `each_row`, after every row */
    int32_t each_row;
} jm_state;

typedef struct {
    const jm_row *rows; /* a sequence's rows are adjacent, and ascend by slot */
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
