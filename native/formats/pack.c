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

INLINE bool pack_quant_panel(const quant_format *format, const uint8_t *stored, int rows,
                             int columns, uint8_t *panel) {
    require_legal(format);
    int superblocks = columns / (format->blocks * JM_BLOCK);
    bool finite = true;
    for (int s = 0; s < superblocks; s++, panel += superblock_bytes(format)) {
        for (int row = 0; row < rows; row++) {
            const uint8_t *from = stored + ((size_t)row * superblocks + s) * format->stored_bytes;
            UNROLL for (int block = 0; block < format->blocks; block++) {
                block_place at = place_block(format, block);
                uint32_t quads[BLOCK_QUADS] = {0};
                format->repack(from, block, row, panel, panel + at.block_header, quads);
                pack_codes(format->bits, quads, row, panel + at.planes);
            }
        }
        for (int field = 0; field < format->header_bytes / HALF_FIELD; field++)
            finite &= all_finite(F16, panel + field * HALF_FIELD);
    }
    return finite;
}

INLINE bool pack_float_panel(float_format format, const uint8_t *stored, int rows, int columns,
                             uint8_t *panel) {
    const int bytes = float_bytes(format);
    bool finite = true;
    for (size_t column = 0; column < (size_t)columns; column++, panel += JM_PANEL * bytes) {
        for (size_t row = 0; row < (size_t)rows; row++)
            memcpy(panel + row * bytes, stored + (row * columns + column) * bytes, bytes);
        finite &= all_finite(format, panel);
    }
    return finite;
}

typedef bool panel_packer(const uint8_t *stored, int rows, int columns, uint8_t *panel);

#define DEFINE_PACKER(FORMAT, pack_panel, format)                                                  \
    static bool pack_##FORMAT(const uint8_t *stored, int rows, int columns, uint8_t *panel) {      \
        return pack_panel(format, stored, rows, columns, panel);                                   \
    }
#define DEFINE_QUANT_PACKER(FORMAT) DEFINE_PACKER(FORMAT, pack_quant_panel, &FORMAT)
DEFINE_PACKER(F32, pack_float_panel, F32)
DEFINE_PACKER(F16, pack_float_panel, F16)
DEFINE_PACKER(BF16, pack_float_panel, BF16)
EACH_QUANT_FORMAT(DEFINE_QUANT_PACKER)

#define PACKER(FORMAT) pack_##FORMAT,
static panel_packer *const PACKERS[] = {pack_F32, pack_F16, pack_BF16, EACH_QUANT_FORMAT(PACKER)};

_Static_assert(sizeof PACKERS / sizeof *PACKERS == FORMAT_COUNT, "update FORMAT_COUNT");

static jm_format formats[FORMAT_COUNT] = {
    [F32] = {"F32", 1, 4, 4 * JM_PANEL},
    [F16] = {"F16", 1, 2, 2 * JM_PANEL},
    [BF16] = {"BF16", 1, 2, 2 * JM_PANEL},
};

#define ADDRESS(FORMAT) &FORMAT,
__attribute__((constructor)) static void describe_formats(void) {
    const quant_format *quants[] = {EACH_QUANT_FORMAT(ADDRESS)};
    for (int index = FLOAT_FORMATS; index < FORMAT_COUNT; index++) {
        const quant_format *format = quants[index - FLOAT_FORMATS];
        formats[index] = (jm_format){format->name, format->blocks * JM_BLOCK, format->stored_bytes,
                                     superblock_bytes(format)};
    }
}

const jm_format *jm_format_at(int32_t index) {
    return index < FORMAT_COUNT ? &formats[index] : NULL;
}

int32_t jm_pack(int32_t format, const uint8_t *stored, int32_t rows, int32_t columns,
                uint8_t *panels) {
    size_t superblocks = columns / formats[format].columns;
    bool finite = true;
    for (size_t row = 0; row < (size_t)rows; row += JM_PANEL)
        finite &=
            PACKERS[format](stored + row * superblocks * formats[format].stored_bytes,
                            min_int(JM_PANEL, rows - row), columns,
                            panels + row / JM_PANEL * superblocks * formats[format].packed_bytes);
    return finite;
}
