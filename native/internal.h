/* What the kernels and the runtime share, beyond the ABI. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "jmodels.h"

#ifdef __FAST_MATH__
#error "jmodels promises the same bits everywhere: build it without -ffast-math"
#endif

/* Kernels are specialized by inlining them with a constant format or tile shape. */
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
/* Arrays of vectors live in registers only when the loops over them are unrolled. */
#if defined(JM_QUICK_BUILD) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL /* These builds only test, and would take minutes to compile. */
#elif defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define UNROLL_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")

/* Calls tile(..., n) with the constant n that equals `size`, which is from 1 to `most`. An unrolled
 * loop over the sizes would take half as long again to compile, since it copies the general tile.
 */
#define CALL_IF_SIZE(n, size, most, tile, ...)                                                     \
    if (n <= (most) && n == (size))                                                                \
    tile(__VA_ARGS__, n)
#define CALL_WITH_SIZE(...)                                                                        \
    do {                                                                                           \
        CALL_IF_SIZE(1, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(2, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(3, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(4, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(5, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(6, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(7, __VA_ARGS__);                                                              \
        CALL_IF_SIZE(8, __VA_ARGS__);                                                              \
    } while (0)

enum {
    CHUNK_BLOCKS = JM_CHUNK / JM_BLOCK,
    BLOCK_QUADS = JM_BLOCK / 4, /* a quad is four columns: one 32-bit lane of codes */
    CACHE_LINE = 64,
};

/* Of a block's activation codes. */
typedef struct {
    int32_t whole, second_half;
} code_sums;

/* The formats' own slots in the kernel table come first, in the order of jm_format_at. */
enum { FORMAT_COUNT = 27, PER_CHANNEL_SLOT = FORMAT_COUNT, STRIP_SLOTS };

/* Two strips together make a tile of 64 rows possible. */
enum { MOST_STRIPS = 2 };

typedef struct {
    const uint8_t *panels;
    ptrdiff_t to_next;       /* the strip that will likely take this one's place, for prefetching */
    const float *row_scales; /* if the weights are per channel */
    float (*out)[JM_STRIP];  /* a row for each token, and then JM_TILE_SLACK that may be written */
} weight_strip;

/* strip.out[token] = strip * in[token], for one or two strips of the same format and length. */
typedef struct {
    weight_strip strips[MOST_STRIPS];
    int strip_count;
    int columns;
    const jm_value *in;
    int tokens;
    void *stage; /* STAGE_BYTES of the calling thread's own */
} strip_product;

typedef void strip_kernel(const strip_product *product);

typedef struct {
    const jm_kernels *kernels;
    void *scratch; /* belongs to the calling thread */
} op_context;

/* Computes units [first, end) of an operation. */
typedef void op_kernel(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context);

/* Shared code fills every slot, and an instruction set may overwrite any with the same bits. */
struct jm_kernels {
    op_kernel *ops[JM_OP_KINDS];
    strip_kernel *strips[STRIP_SLOTS];
    void (*softmax_weights)(const float *logits, int count, float top, float temperature,
                            float *weights);
};

/* It does no arithmetic, so every instruction set has the runtime's. */
op_kernel jm_run_fetch;

extern const jm_kernels jm_scalar_kernels, jm_avx2_kernels, jm_avx_vnni_kernels, jm_avx512_kernels,
    jm_avx512_vnni_kernels, jm_neon_kernels, jm_neon_i8mm_kernels, jm_sme_kernels, jm_sme2_kernels;

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int padded(int width) { return ceil_div(width, JM_STRIP) * JM_STRIP; }

INLINE int strip_count(const jm_matrix *matrix) { return ceil_div(matrix->rows, JM_STRIP); }

INLINE int matmul_strips(const jm_matmul *matmul) {
    int strips = 0;
    for (int i = 0; i < matmul->part_count; i++)
        strips += strip_count(&matmul->parts[i].matrix);
    return strips;
}

/* ops/sketch.h has the layout. */
INLINE size_t sketch_panel_bytes(int columns) { return JM_PANEL * (sizeof(float) + columns / 4); }

INLINE uint32_t load_u32(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

INLINE uint32_t float_bits(float value) { return load_u32(&value); }

INLINE float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float *row_floats(const jm_value *value, int row) {
    return value->floats + (size_t)row * value->stride;
}

INLINE void clear_padding(const jm_value *value, int row) {
    for (int i = value->width; i < value->stride; i++)
        row_floats(value, row)[i] = 0;
}

INLINE jm_block *row_block(const jm_value *value, int row_count, int row, unsigned block) {
    size_t chunk = block / CHUNK_BLOCKS;
    return value->blocks + (chunk * row_count + row) * CHUNK_BLOCKS + block % CHUNK_BLOCKS;
}

/* The end of the run of rows that belong to the same sequence as `first`, up to `stop`. */
INLINE int end_of_sequence(const jm_call *call, int first, int stop) {
    int end = first + 1;
    while (end < stop && call->rows[end].sequence == call->rows[first].sequence)
        end++;
    return end;
}

INLINE const jm_state *find_state(const jm_call *call, int row) {
    return &call->states[call->rows[row].sequence];
}

/* Where the state lies once `done` of a sequence's rows have gone by. */
INLINE float *state_after(const jm_state *state, int done) {
    return state->after[state->each_row ? done - 1 : 0];
}
