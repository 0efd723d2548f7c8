/* What a quantized format tells the shared kernels.
 *
 * A panel is a run of packed superblocks, each holding the same columns of 16 rows:
 *
 *     header | block 0: header, planes | block 1: header, planes | ...
 *
 * A superblock has up to eight blocks. Headers hold one field after another, each for all 16 rows.
 * A superblock's header starts with its float16 fields, which packing checks. planes.h describes
 * the codes. */
#pragma once

#include "planes.h"

enum { HALF_FIELD = 2 * JM_PANEL, BYTE_FIELD = JM_PANEL, MOST_GRID_ENTRIES = 2048 };

/* The half_scales of a format that has_second_scale. They leave the halves' sums side by side in
 * one int32, since each fits 16 bits. */
enum { SECOND_SUM_UNIT = 1 << 16 };

/* weight = scale * half_scale * (code - zero_point) + minimum, for LANES rows of a block. */
typedef struct {
    vfloat scale;
    vfloat minimum;        /* if has_minimum */
    vfloat second_minimum; /* if has_half_scales as well: the last 16 columns take this one */
    vfloat second_scale;   /* if has_second_scale: the last 16 columns take this one */
    vint half_scales[2];   /* if has_half_scales: for the block's first and last 16 columns */
} block_scales;

/* A block of a panel, for the LANES rows from `row` on. */
typedef struct {
    const uint8_t *header, *block_header;
    const uint8_t *planes; /* at those rows' lanes */
    int block, row;
} packed_block;

typedef struct {
    const char *name;
    int stored_bytes; /* of one row's superblock in the file */
    int blocks;
    int header_bytes, block_header_bytes;
    int header_planes;    /* at the end of the header, with a nibble in each lane for each block */
    int bits;             /* of a packed code, and so the number of a block's planes */
    const int8_t *levels; /* if not NULL, 16 codes of `level_bits` that packed ones stand for */
    int level_bits;
    int zero_point; /* 0, 1, or 2^(code_bits - 1) */
    bool has_minimum, has_half_scales, has_second_scale;
    bool has_few_tiles; /* Each shape of tile takes long to compile, so rarer formats have fewer. */

    /* Copies a stored block's scales to `row` of the packed headers, and gives its codes. */
    void (*repack)(const uint8_t *stored, int block, int row, uint8_t *header,
                   uint8_t *block_header, uint32_t quads[BLOCK_QUADS]);
    block_scales (*scales)(const uint8_t *header, const uint8_t *block_header, int block, int row);

    /* A format whose stored codes are indices into a grid has this in place of `repack`. Each byte
     * of a grid's entry is the rank of one of its values, unless `recode` has rewritten it. */
    void (*repack_indices)(const uint8_t *stored, const uint64_t *grid, int block, int row,
                           uint8_t *header, uint8_t *block_header, uint32_t quads[BLOCK_QUADS]);
    int grid_entries;
    uint64_t (*recode)(uint64_t entry);

    /* If this is set, the planes are not those of planes.h. Repacking gives each one's lane in
     * place of a quad, and this reads a quad's indices into `levels`. */
    vbytes (*unpack)(packed_block block, int quad);
} quant_format;

/* The width of the codes that are multiplied. Those of 8 bits are signed, and all others unsigned.
 */
INLINE int code_bits(const quant_format *format) {
    return format->levels ? format->level_bits : format->bits;
}

/* Whether every instruction set multiplies these codes correctly. Their starts and their 16-bit
 * sums allow only some widths, zero points and half scales together. */
INLINE bool is_multipliable(const quant_format *format) {
    const int bits = code_bits(format), zero_point = format->zero_point;
    if (bits == 7)
        return zero_point == 64 && !format->has_minimum;
    if (format->has_half_scales)
        return bits == 6 ? zero_point == 32 && !format->has_minimum : bits <= 4 && !zero_point;
    if (bits < 4)
        return zero_point == !format->has_minimum;
    if (bits == 4 || bits == 5)
        return zero_point == (format->has_minimum ? 0 : 1 << (bits - 1));
    return bits == 8 && !zero_point && !format->has_minimum;
}

/* A byte shuffle has 16 entries. AVX2 may negate a signed level, so none can be -128. */
INLINE bool has_legal_levels(const quant_format *format) {
    const bool is_signed = format->level_bits == 8;
    bool legal = format->bits <= 4;
    UNROLL for (int i = 0; i < 16; i++) {
        const int level = format->levels[i];
        legal &= is_signed ? level != -128 : level >= 0 && level < 1 << format->level_bits;
        if (format->has_second_scale) /* 16 * 16 * 127 fits 16 bits. */
            legal &= level - format->zero_point <= 16 && format->zero_point - level <= 16;
    }
    return legal;
}

INLINE bool is_legal(const quant_format *format) {
    const bool has_planes = format->bits >= 1 && format->bits <= 8 && format->bits != 7;
    return has_planes && CHUNK_BLOCKS % format->blocks == 0 && is_multipliable(format) &&
           (format->levels ? has_legal_levels(format) : !format->has_second_scale);
}

/* C cannot assert on the fields of a struct, but the optimizer knows them, and any call to this
 * that it leaves in is an error. */
#if __has_attribute(error)
__attribute__((error("the kernels would get this format wrong: see is_legal in format.h")))
#endif
void jm_illegal_format(void);

INLINE void require_legal(const quant_format *format) {
    const bool legal = is_legal(format);
    if (__builtin_constant_p(legal) && !legal)
        jm_illegal_format();
}

INLINE vbytes read_quad(const quant_format *format, packed_block block, int quad) {
    vbytes codes = format->unpack ? format->unpack(block, quad)
                                  : unpack_quad(format->bits, block.planes, quad);
    return format->levels ? vb_look_up(format->levels, codes) : codes;
}

INLINE void read_codes(const quant_format *format, packed_block block, vbytes quads[BLOCK_QUADS]) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { quads[q] = read_quad(format, block, q); }
}

INLINE block_scales read_scales(const quant_format *format, packed_block block) {
    return format->scales(block.header, block.block_header, block.block, block.row);
}

INLINE int superblock_header_bytes(const quant_format *format) {
    return format->header_bytes + format->header_planes * PLANE_BYTES;
}

INLINE int packed_block_bytes(const quant_format *format) {
    return format->block_header_bytes + format->bits * PLANE_BYTES;
}

INLINE int superblock_bytes(const quant_format *format) {
    return superblock_header_bytes(format) + format->blocks * packed_block_bytes(format);
}

/* Where a block's three parts begin, in bytes from the start of its panel or chunk. */
typedef struct {
    size_t header, block_header, planes;
    int block; /* within its superblock */
} block_place;

INLINE block_place place_in_superblock(const quant_format *format, unsigned block) {
    size_t block_header =
        superblock_header_bytes(format) + (size_t)block * packed_block_bytes(format);
    return (block_place){0, block_header, block_header + format->block_header_bytes, block};
}

INLINE block_place place_block(const quant_format *format, unsigned block) {
    size_t header = (size_t)(block / format->blocks) * superblock_bytes(format);
    block_place at = place_in_superblock(format, block % format->blocks);
    return (block_place){header, header + at.block_header, header + at.planes, at.block};
}

INLINE size_t quant_panel_bytes(const quant_format *format, int columns) {
    return place_block(format, columns / JM_BLOCK).header;
}

INLINE packed_block find_block(const uint8_t *panel, block_place at, int row) {
    return (packed_block){panel + at.header, panel + at.block_header, panel + at.planes + 4 * row,
                          at.block, row};
}

/* A tile's integer sums, by token and vector. Only those that it uses take up registers. */
enum { MOST_TILE_TOKENS = 8, MOST_VECTORS = MOST_STRIPS * STRIP_VECTORS };
typedef vint tile_dots[MOST_TILE_TOKENS][MOST_VECTORS];

INLINE void clear_tile(tile_dots dots, int vectors, int tokens) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        dots[i / vectors][i % vectors] = vi_splat(0);
    }
}

/* ---- Pieces that several formats share ---- */

INLINE void put_half(uint8_t *header, int field, int row, const uint8_t *half) {
    memcpy(header + field * HALF_FIELD + 2 * row, half, 2);
}

INLINE void put_negated_half(uint8_t *header, int field, int row, const uint8_t *half) {
    put_half(header, field, row, (const uint8_t[]){half[0], half[1] ^ 0x80});
}

INLINE vfloat half_field(const uint8_t *header, int field, int row) {
    return vf_load_f16(header + field * HALF_FIELD + 2 * row);
}

INLINE vint byte_field(const uint8_t *header, int field, int row) {
    return vi_load_i8(header + field * BYTE_FIELD + row);
}

/* The header's planes follow one float16 field in every format that has any. */
INLINE size_t header_lane(int plane, int row) { return HALF_FIELD + plane * PLANE_BYTES + 4 * row; }

/* The header is zeroed, and gets each nibble once. */
INLINE void add_to_lane(uint8_t *header, int plane, int row, uint32_t bits) {
    const uint32_t word = load_u32(header + header_lane(plane, row)) | bits;
    memcpy(header + header_lane(plane, row), &word, sizeof word);
}

INLINE void put_nibble(uint8_t *header, int block, int row, uint32_t nibble) {
    add_to_lane(header, 0, row, nibble << 4 * block);
}

INLINE vint nibble_field(const uint8_t *header, int block, int row) {
    return (vint)vb_load(header + header_lane(0, row)) >> 4 * block & 15;
}

/* Copies a number below 256 to each byte of its lane. The product may wrap, so it is unsigned. */
INLINE vbytes in_every_byte(vint value) {
    typedef uint32_t unsigned_lanes __attribute__((vector_size(sizeof(vint))));
    return (vbytes)((unsigned_lanes)value * 0x01010101u);
}

INLINE block_scales scale_only(const uint8_t *header, const uint8_t *block_header, int block,
                               int row) {
    return (block_scales){.scale = half_field(header, 0, row)};
}

INLINE block_scales scale_and_minimum(const uint8_t *header, const uint8_t *block_header, int block,
                                      int row) {
    return (block_scales){.scale = half_field(header, 0, row),
                          .minimum = half_field(header, 1, row)};
}

/* 16 bytes, with columns 0-15 in the low nibbles and 16-31 in the high ones. */
INLINE void split_nibbles(const uint8_t *nibbles, uint32_t quads[BLOCK_QUADS]) {
    UNROLL for (int q = 0; q < 4; q++) {
        quads[q] = load_u32(nibbles + 4 * q) & 0x0F0F0F0F;
        quads[q + 4] = load_u32(nibbles + 4 * q) >> 4 & 0x0F0F0F0F;
    }
}

/* Gives each column of a quad its bit of `bits`, which has one for each of 32. The multiplier puts
 * a copy of four bits at every seventh place, which lands bit j on the lowest bit of byte j. */
INLINE uint32_t quad_of_bits(uint32_t bits, int quad) {
    return (bits >> 4 * quad & 15) * 0x00204081 & 0x01010101;
}

/* Bit i of `bits` becomes bit `to` of column i. */
INLINE void add_bits(uint32_t bits, int to, uint32_t quads[BLOCK_QUADS]) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { quads[q] |= quad_of_bits(bits, q) << to; }
}

/* The signs of eight columns, from the seven that are stored: an even number are negative. */
INLINE uint32_t with_eighth_sign(uint32_t seven) {
    return (seven & 127) | __builtin_parity(seven & 127) << 7;
}

INLINE uint32_t signs_of_block(uint32_t four_sevens) {
    uint32_t signs = 0;
    UNROLL for (int i = 0; i < 4; i++) { signs |= with_eighth_sign(four_sevens >> 7 * i) << 8 * i; }
    return signs;
}

INLINE uint32_t load_u16(const uint8_t *from) { return from[0] | from[1] << 8; }

/* 32 bytes, one for each column: ORs `bits` bits of each from bit `from` into bit `to`. */
INLINE void add_bit_field(const uint8_t *bytes, int from, int bits, int to,
                          uint32_t quads[BLOCK_QUADS]) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        quads[q] |= (load_u32(bytes + 4 * q) >> from & ((1u << bits) - 1) * 0x01010101) << to;
    }
}
