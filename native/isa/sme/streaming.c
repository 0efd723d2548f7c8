/* It is assembly because only the newest compilers have SME's intrinsics. setup.py builds without
 * SME if the assembler refuses this file. */
#include "../target.h"

#ifdef BUILDS_SME
#include "streaming.h"

#define SME ".arch armv9-a+sme\n"

/* Entering and leaving streaming mode zeroes all vector registers, those that a callee must keep
 * included. Naming them makes the compiler save those. */
#define CLOBBERS                                                                                   \
    "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", \
        "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", \
        "v28", "v29", "v30", "v31", "x8", "x9", "x12", "cc", "memory"

int jm_streaming_lanes(void) {
    uint64_t bytes, pending_save;
    __asm__ volatile(SME "rdsvl %0, #1\n"
                         "mrs %1, tpidr2_el0"
                     : "=r"(bytes), "=r"(pending_save));
    return pending_save ? 0 : min_int(bytes / 4, JM_PANEL);
}

/* clang-format off */

/* The four tiles of ZA hold even and odd tokens times the two panels, and a slice is one token. */
#define MOVE_SUMS(instruction, predicate)                                             \
    "mov x9, %[out]\n"                                                                \
    "mov x12, #0\n"                                                                   \
    "1:\n"                                                                            \
    instruction " {za0h.s[w12, 0]}, " predicate ", [x9]\n"                            \
    instruction " {za1h.s[w12, 0]}, " predicate ", [x9, x8, lsl #2]\n"                \
    "add x9, x9, #128\n"                                                              \
    instruction " {za2h.s[w12, 0]}, " predicate ", [x9]\n"                            \
    instruction " {za3h.s[w12, 0]}, " predicate ", [x9, x8, lsl #2]\n"                \
    "add x9, x9, #128\n"                                                              \
    "add x12, x12, #1\n"                                                              \
    "cmp x12, %[pairs]\n"                                                             \
    "b.ne 1b\n"

/* An fmopa is one fma for each sum, so columns join in the order that every other kernel has. */
#define DEFINE_OUTER_KERNEL(name, load, widen, multiply, size, word_bytes)            \
    void name(const outer_product *product) {                                         \
        const uint8_t *left = product->weights, *right = left + product->panel_bytes; \
        const uint32_t *tokens = product->tokens;                                     \
        int64_t words = product->words;                                               \
        __asm__ volatile(                                                             \
            SME "smstart\n"                                                           \
            "whilelo p0.s, xzr, %[lanes]\n"                                           \
            "ptrue p1.b\n"                                                            \
            "mov x8, #16\n"                                                           \
            MOVE_SUMS("ld1w", "p0/z")                                                 \
            "2:\n"                                                                    \
            "ld1w {z0.s}, p0/z, [%[tokens]]\n"                                        \
            "ld1w {z1.s}, p0/z, [%[tokens], x8, lsl #2]\n"                            \
            load " {z2.s}, p0/z, [%[left]]\n"                                         \
            load " {z3.s}, p0/z, [%[right]]\n"                                        \
            widen                                                                     \
            multiply " za0.s, p1/m, p1/m, z0." size ", z2." size "\n"                 \
            multiply " za1.s, p1/m, p1/m, z0." size ", z3." size "\n"                 \
            multiply " za2.s, p1/m, p1/m, z1." size ", z2." size "\n"                 \
            multiply " za3.s, p1/m, p1/m, z1." size ", z3." size "\n"                 \
            "add %[tokens], %[tokens], #128\n"                                        \
            "add %[left], %[left], #16 * " #word_bytes "\n"                           \
            "add %[right], %[right], #16 * " #word_bytes "\n"                         \
            "subs %[words], %[words], #1\n"                                           \
            "b.ne 2b\n"                                                               \
            MOVE_SUMS("st1w", "p0")                                                   \
            "smstop"                                                                  \
            : [left] "+&r"(left), [right] "+&r"(right), [tokens] "+&r"(tokens),       \
              [words] "+&r"(words)                                                    \
            : [out] "r"(product->out), [pairs] "r"(product->pairs),                   \
              [lanes] "r"(product->lanes)                                             \
            : CLOBBERS);                                                              \
    }

DEFINE_OUTER_KERNEL(jm_outer_i8, "ld1w", "", "smopa", "b", 4)
DEFINE_OUTER_KERNEL(jm_outer_f32, "ld1w", "", "fmopa", "s", 4)
DEFINE_OUTER_KERNEL(jm_outer_f16, "ld1h", "fcvt z2.s, p0/m, z2.h\n fcvt z3.s, p0/m, z3.h\n",
                    "fmopa", "s", 2)
DEFINE_OUTER_KERNEL(jm_outer_bf16, "ld1h", "lsl z2.s, z2.s, #16\n lsl z3.s, z3.s, #16\n",
                    "fmopa", "s", 2)

/* Adds one quad of each panel to a part of its own, so that no sum waits for the last. The number
 * is `sdot za.s[w8, quad, vgx4], {z4.b-z7.b}, z0.b[quad]`, which few assemblers know yet. */
#define ADD_QUAD(quad)                                                                \
    "ld1w {z4.s}, p0/z, [%[a], x9, lsl #2]\n"                                         \
    "ld1w {z5.s}, p0/z, [%[b], x9, lsl #2]\n"                                         \
    "ld1w {z6.s}, p0/z, [%[c], x9, lsl #2]\n"                                         \
    "ld1w {z7.s}, p0/z, [%[d], x9, lsl #2]\n"                                         \
    ".inst 0xC15090A0 + " #quad " * 0x401\n"                                          \
    "add x9, x9, #16\n"

#define ADD_HALF_BLOCK(offset)                                                        \
    "ld1rqb {z0.b}, p1/z, [%[inputs], #" #offset "]\n"                                \
    ADD_QUAD(0) ADD_QUAD(1) ADD_QUAD(2) ADD_QUAD(3)

#define STORE_PART(quad)                                                              \
    "st1b {za0h.b[w12, " #quad "]}, p2, [%[parts]]\n"                                 \
    "add %[parts], %[parts], #64\n"

void jm_row_dots(const row_product *product) {
    const jm_block *inputs = product->inputs;
    void *parts = product->parts;
    __asm__ volatile(
        SME "smstart\n" /* This zeroes ZA. */
        "whilelo p0.s, xzr, %[lanes]\n"
        "whilelo p2.b, xzr, %[lane_bytes]\n"
        "ptrue p1.b\n"
        "mov x8, #0\n"
        "mov x9, #0\n"
        "mov x12, #0\n"
        "1:\n"
        ADD_HALF_BLOCK(0)
        ADD_HALF_BLOCK(16)
        "add %[inputs], %[inputs], #64\n"
        "add x12, x12, #1\n"
        "tst x12, #7\n"
        "b.ne 2f\n"
        "add %[inputs], %[inputs], %[gap]\n"
        "2:\n"
        "cmp x12, %[blocks]\n"
        "b.ne 1b\n"
        /* The panels' sums lie a quarter of ZA apart. */
        "mov x12, #0\n"
        "cntb x9\n"
        "3:\n"
        STORE_PART(0) STORE_PART(1) STORE_PART(2) STORE_PART(3)
        "incw x12\n"
        "cmp x12, x9\n"
        "b.ne 3b\n"
        "smstop"
        : [inputs] "+&r"(inputs), [parts] "+&r"(parts)
        : [a] "r"(product->panels[0]), [b] "r"(product->panels[1]), [c] "r"(product->panels[2]),
          [d] "r"(product->panels[3]), [blocks] "r"(product->blocks), [gap] "r"(product->chunk_gap),
          [lanes] "r"(product->lanes), [lane_bytes] "r"(4 * product->lanes)
        : CLOBBERS);
}

/* clang-format on */

_Static_assert(sizeof(token_words) == 128 && JM_STRIP == 32 && JM_PANEL == 16 &&
                   sizeof(jm_block) == 64 && CHUNK_BLOCKS == 8,
               "the assembly spells these sizes out");
#endif
