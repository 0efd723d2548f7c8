/* The quantizers of `convert`. */

/* Returns the index of the quantizer for a type, as GGUF names it, or -1 if there is none. */
int32_t jm_find_quantizer(const char *name);

/* Writes `count` floats in the float format `source` as GGUF stores that type. They are whole
 * stored blocks, and a multiple of JM_BLOCK. Returns 0 if one is too large for the type. */
int32_t jm_quantize(int32_t quantizer, int32_t source, const uint8_t *floats, int64_t count,
                    uint8_t *stored);

/* What is known of the inputs that a matrix's columns meet. Each array covers whole chunks. */
typedef struct {
    const float *importance; /* [column]: the positive weight of its squared error */
    /* Unless these are NULL, a chunk's columns are rounded in `order`, and each makes up for the
     * errors before it, as jm_factor_moments says. */
    const int32_t *order;  /* [chunk][JM_CHUNK] */
    const float *feedback; /* [chunk][JM_CHUNK][JM_CHUNK] */
} jm_guide;

/* Whether jm_quantize_guided can write that type. */
int32_t jm_takes_guide(int32_t quantizer);

/* As jm_quantize, for whole rows. */
int32_t jm_quantize_guided(int32_t quantizer, int32_t source, const uint8_t *floats, int32_t rows,
                           int32_t columns, const jm_guide *guide, uint8_t *stored);

/* Takes a chunk's second moments, [JM_CHUNK][JM_CHUNK] in the order of rounding, which must be
 * positive definite. Left of the diagonal, row k becomes the share of each earlier column's error
 * that column k takes on. The diagonal becomes the importance of the error that is then left. */
void jm_factor_moments(double *moments);
