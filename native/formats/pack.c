/* Repacks rows as GGUF stores them into panels. The result is the same for every instruction set,
 * and 32-bit words move four codes at a time, so plain C keeps up with the page faults. */
#include "../internal.h"

#include "../isa/scalar/vector.h"

#include "all.h"

/* Exponent fields, for a 32-bit word of floats. Infinity and NaN set every bit of theirs. */
static const uint32_t EXPONENTS[] = {[F32] = 0x7F800000, [F16] = 0x7C007C00, [BF16] = 0x7F807F80};

/* Of 16 floats. Adding one to a full exponent carries into the sign's place. */
INLINE bool all_finite(float_format format, const uint8_t *floats) {
    const uint32_t exponents = EXPONENTS[format], ones = exponents & ~(exponents << 1);
    uint32_t carries = 0;
    for (int at = 0; at < JM_PANEL * float_bytes(format); at += 4)
        carries |= (load_u32(floats + at) & exponents) + ones;
    return !(carries & ~exponents);
}

INLINE void pack_block(const quant_format *format, const uint64_t *grid, const uint8_t *stored,
                       int block, int row, uint8_t *superblock) {
    const block_place at = place_block(format, block);
    uint8_t *block_header = superblock + at.block_header;
    uint32_t quads[BLOCK_QUADS] = {0};
    if (format->repack)
        format->repack(stored, block, row, superblock, block_header, quads);
    else
        format->repack_indices(stored, grid, block, row, superblock, block_header, quads);
    if (format->unpack)
        put_lanes(format->bits, quads, row, superblock + at.planes);
    else
        pack_codes(format->bits, quads, row, superblock + at.planes);
}

INLINE bool pack_quant_panel(const quant_format *format, const uint64_t *grid,
                             const uint8_t *stored, int rows, int columns, uint8_t *panel) {
    require_legal(format);
    int superblocks = columns / (format->blocks * JM_BLOCK);
    bool finite = true;
    for (int s = 0; s < superblocks; s++, panel += superblock_bytes(format)) {
        for (int row = 0; row < rows; row++) {
            const uint8_t *from = stored + ((size_t)row * superblocks + s) * format->stored_bytes;
            UNROLL for (int block = 0; block < format->blocks; block++) {
                pack_block(format, grid, from, block, row, panel);
            }
        }
        for (int field = 0; field < format->header_bytes / HALF_FIELD; field++)
            finite &= all_finite(F16, panel + field * HALF_FIELD);
    }
    return finite;
}

INLINE bool pack_float_panel(float_format format, const uint64_t *grid, const uint8_t *stored,
                             int rows, int columns, uint8_t *panel) {
    const int bytes = float_bytes(format);
    bool finite = true;
    for (size_t column = 0; column < (size_t)columns; column++, panel += JM_PANEL * bytes) {
        for (size_t row = 0; row < (size_t)rows; row++)
            memcpy(panel + row * bytes, stored + (row * columns + column) * bytes, bytes);
        finite &= all_finite(format, panel);
    }
    return finite;
}

typedef bool panel_packer(const uint64_t *grid, const uint8_t *stored, int rows, int columns,
                          uint8_t *panel);

#define DEFINE_PACKER(FORMAT, pack_panel, format)                                                  \
    static bool pack_##FORMAT(const uint64_t *grid, const uint8_t *stored, int rows, int columns,  \
                              uint8_t *panel) {                                                    \
        return pack_panel(format, grid, stored, rows, columns, panel);                             \
    }
#define DEFINE_QUANT_PACKER(FORMAT, ...) DEFINE_PACKER(FORMAT, pack_quant_panel, &FORMAT)
DEFINE_PACKER(F32, pack_float_panel, F32)
DEFINE_PACKER(F16, pack_float_panel, F16)
DEFINE_PACKER(BF16, pack_float_panel, BF16)
EACH_QUANT_FORMAT(DEFINE_QUANT_PACKER)
EACH_TWIN_FORMAT(DEFINE_QUANT_PACKER)

#define TWIN_PACKER(FORMAT, TWIN) {pack_##FORMAT, TWIN##_SLOT, &FORMAT},
#define QUANT_PACKER(FORMAT) TWIN_PACKER(FORMAT, FORMAT)
static const struct {
    panel_packer *pack;
    int slot;
    const quant_format *quant;
} PACKERS[] = {{pack_F32},
               {pack_F16},
               {pack_BF16},
               EACH_QUANT_FORMAT(QUANT_PACKER) EACH_TWIN_FORMAT(TWIN_PACKER)};

enum { STORED_FORMATS = sizeof PACKERS / sizeof *PACKERS };
_Static_assert((int)END_OF_QUANT_SLOTS == FORMAT_COUNT, "update FORMAT_COUNT");

static jm_format formats[STORED_FORMATS] = {
    [F32] = {"F32", 1, 4, 4 * JM_PANEL, F32},
    [F16] = {"F16", 1, 2, 2 * JM_PANEL, F16},
    [BF16] = {"BF16", 1, 2, 2 * JM_PANEL, BF16},
};

__attribute__((constructor)) static void describe_formats(void) {
    for (int index = FLOAT_FORMATS; index < STORED_FORMATS; index++) {
        const quant_format *format = PACKERS[index].quant;
        formats[index] = (jm_format){format->name,         format->blocks * JM_BLOCK,
                                     format->stored_bytes, superblock_bytes(format),
                                     PACKERS[index].slot,  format->grid_entries};
    }
}

const jm_format *jm_format_at(int32_t index) {
    return index < STORED_FORMATS ? &formats[index] : NULL;
}

int32_t jm_pack(int32_t format, const uint64_t *grid, const uint8_t *stored, int32_t rows,
                int32_t columns, uint8_t *panels) {
    const quant_format *quant = PACKERS[format].quant;
    uint64_t recoded[MOST_GRID_ENTRIES];
    if (quant && quant->recode) {
        for (int entry = 0; entry < quant->grid_entries; entry++)
            recoded[entry] = quant->recode(grid[entry]);
        grid = recoded;
    }
    size_t superblocks = columns / formats[format].columns;
    bool finite = true;
    for (size_t row = 0; row < (size_t)rows; row += JM_PANEL)
        finite &= PACKERS[format].pack(
            grid, stored + row * superblocks * formats[format].stored_bytes,
            min_int(JM_PANEL, rows - row), columns,
            panels + row / JM_PANEL * superblocks * formats[format].packed_bytes);
    return finite;
}
