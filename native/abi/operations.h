/* The operations that a forward pass is a list of. */

typedef enum {
    JM_EMBED,
    JM_INSERT,
    JM_NORM,
    JM_QUANTIZE_ROWS,
    JM_MATMUL,
    JM_GATED,
    JM_MULTIPLY,
    JM_HADAMARD,
    JM_SPLIT,
    JM_JOIN,
    JM_CLIP,
    JM_BLEND,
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
    JM_MOMENTS,
    JM_OP_KINDS
} jm_op_kind;

typedef enum {
    JM_IDENTITY,
    JM_SILU,
    JM_GELU,
    JM_SIGMOID,
    JM_TANH,
    JM_SQUARED_RELU,
    JM_EXACT_GELU,
    JM_CLAMPED_SWIGLU, /* gpt-oss's, for jm_gated only */
    JM_CAPPED_SWIGLU   /* Inkling's, likewise */
} jm_activation;

/* out = scale * table[token or slot], or out += that. */
typedef struct {
    jm_matrix table;
    jm_value out;
    float scale;
    int32_t accumulate, by_position;
} jm_embed;

/* In the rows that have a vector, out = that vector from `offset` on, or out += that. */
typedef struct {
    jm_value out;
    int32_t offset, accumulate;
} jm_insert;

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

/* out = activation(gate * in) * (up * in), for SiLU, a GELU or a SwiGLU */
typedef struct {
    jm_value in, out;
    jm_projection gate, up; /* their `out` is unused */
    jm_activation activation;
    const jm_routes *routes; /* as for jm_matmul */
    float gate_cap, up_cap;  /* the soft caps of JM_CAPPED_SWIGLU */
} jm_gated;

/* out = activation(in) * factor, or without the factor if that has no floats. With an addend, out =
 * addend + scale * that. If `in` is narrower than `out`, each of its floats serves an equal run. */
typedef struct {
    jm_value in, factor, out;
    jm_activation activation;
    jm_value addend;
    float scale;
    const float *limits; /* NULL, or the least and the most that `in` is clamped to first */
} jm_multiply;

/* out = H(signs * in), or if `inverse` it is signs * H(in). H is the orthonormal Walsh-Hadamard
 * transform of each run of `size` columns, which is a power of two from JM_BLOCK up. */
typedef struct {
    jm_value in, out;
    const float *signs;
    int32_t size;
    int32_t inverse;
    const int32_t *order;    /* NULL, or for each block of columns, the one of `in` that it takes */
    const jm_routes *routes; /* as for jm_matmul */
} jm_hadamard;

/* Gives each head of a row a slot, as if every row had chosen all of `heads` experts. A product
 * with these routes then has a matrix for each head. */
typedef struct {
    jm_value in, out;
    jm_routes *routes;
    int32_t heads;
} jm_split;

/* Each head of `out` is that head of `front`, if it has floats, and then the head's slot of `in`,
 * as jm_split lays them out. With one head, a slot is a row. It writes floats. */
typedef struct {
    jm_value front, in, out;
    int32_t heads;
} jm_join;

/* Each head of weights * in is shortened to `limit`, if it is longer. With a `growth`, it is then
 * multiplied by 1 + growth * log((position + 1) / onset), where that is over 1. It writes floats.
 */
typedef struct {
    jm_value in, out;
    const float *weights; /* or NULL */
    int32_t size;         /* of a head */
    float limit, growth;
    int32_t onset;
} jm_clip;

/* out = the sum of the states, weighted by the softmax of their products with the query. */
typedef struct {
    jm_value states[JM_MAX_STATES], out;
    int32_t count;
    const float *query;
} jm_blend;

/* out = the cosines, then the sines, of position * frequency; each half is padded to JM_STRIP. */
typedef struct {
    const uint64_t *frequencies; /* per dimension of a head, in 2^-64 turns per position */
    jm_value out;
    float magnitude;     /* multiplies both */
    const int32_t *axes; /* NULL, or for each dimension, which of a row's positions turns it */
} jm_angles;

/* A layer's heads, and where its keys and values lie. For each KV head, a page holds two matrices
 * in panels: keys, with a row per position, then values, with a column per position. They are
 * float16, or if `quantized` they are int8, and each is followed by a float scale per position. */
typedef struct {
    int32_t heads, kv_heads, key_size, value_size;
    int32_t window; /* positions that a query sees, its own included; 0 for all */
    /* Attention is causal, unless one of these lets a query see up to its row's last slot. The
     * first stops as far ahead as the window reaches back. */
    int32_t bidirectional, sees_spans;
    int32_t table;  /* which of a sequence's page tables */
    int64_t offset; /* of this layer within a page, in bytes */
    float softcap;  /* on the scores, as in jm_matmul */
    int32_t quantized;
    int32_t
        latent; /* A value is the end of its key, and is not stored again. It is whole blocks. */
} jm_cache;

/* Normalizes and rotates each head. Scales queries in place, and stores keys and values.
 * A layer that attends to another's cache has neither, and a latent one has only keys. */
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
    jm_value row_sinks; /* the same for each row, if it has floats */
    /* With a table, a score gains the product of its head's features and the table's column for
     * the key's distance. The columns are distances from extent - 1 down to 0, between two runs of
     * JM_PAGE zeros. */
    const float *distance_table; /* [feature][extent + 2 * JM_PAGE] */
    int32_t extent;
    jm_value features;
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
    /* If it has floats, they are [head][positions back], and add to the weights of a head's
     * channels, which are whole blocks. */
    jm_value row_weights;
} jm_convolve;

/* Gated DeltaNet, then out = norm * that / rms(that) * silu(gate) for each head. Value head h has
 * key head h % key_heads, decay exp(log_decays * softplus(steps)), and rate sigmoid(rates). If they
 * are `grouped`, neighbouring value heads share a key head instead. */
typedef struct {
    jm_value in; /* the queries, the keys and then the values */
    jm_value gate, steps, rates, out;
    const float *log_decays, *norm;
    int32_t key_heads, value_heads;
    int32_t size; /* of every head: a multiple of JM_STRIP */
    float epsilon;
    int64_t state; /* where value_heads * size * size floats lie in a sequence's state */
    int32_t grouped;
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
    int32_t unnormalized; /* The chosen weights are not divided by their sum. */
    float least_total;    /* that sigmoids are divided by */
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

/* Adds the products of each two columns of `in` that share a chunk to sums[chunk][i][j], for j up
 * to i at least. With routes it adds only squares, to sums[expert][in.stride]. */
typedef struct {
    jm_value in;
    float *sums;
    const jm_routes *routes;
} jm_moments;

typedef struct {
    jm_op_kind kind;
    union {
        jm_embed embed;
        jm_insert insert;
        jm_norm norm;
        jm_quantize_rows quantize_rows;
        jm_matmul matmul;
        jm_gated gated;
        jm_multiply multiply;
        jm_hadamard hadamard;
        jm_split split;
        jm_join join;
        jm_clip clip;
        jm_blend blend;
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
        jm_moments moments;
    };
} jm_op;
