/* Sizes, and the forms that weights and activations have in memory. */

enum {
    JM_BLOCK = 32,          /* columns that share one activation scale */
    JM_PANEL = 16,          /* weight rows that are interleaved in memory */
    JM_STRIP = 32,          /* two panels: the unit of work, and what every width is padded to */
    JM_CHUNK = 256,         /* columns of a strip that are unpacked at a time */
    JM_PAGE = 128,          /* positions in a KV page, which is also one attention chunk */
    JM_MAX_HEAD = 576,      /* dimensions of a head */
    JM_MAX_GROUP = 64,      /* query heads on one KV head */
    JM_MAX_EXPERTS = 1024,  /* in one layer */
    JM_MAX_PARTS = 4,       /* matrices that one operation multiplies */
    JM_MAX_STATES = 16,     /* that one operation blends */
    JM_MAX_HADAMARD = 8192, /* columns in a block of the Walsh-Hadamard transform */
    JM_TILE_SLACK = 16,     /* rows past the batch's end that a tile may read, and then discards */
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
