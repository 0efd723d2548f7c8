/* Repacks rows as GGUF stores them into panels. The result is the same for every instruction set,
 * and 32-bit words move four codes at a time, so plain C keeps up with the page faults. */
#include "../internal.h"

#include "../isa/scalar/vector.h"

#include "all.h"

INLINE void pack_quant_panel(const quant_format *format, const uint8_t *stored, int rows,
                             int columns, uint8_t *panel) {
    int superblocks = columns / (format->blocks * JM_BLOCK);
    for (int s = 0; s < superblocks; s++, panel += superblock_bytes(format)) {
        for (int row = 0; row < rows; row++) {
            const uint8_t *from = stored + ((size_t)row * superblocks + s) * format->stored_bytes;
            UNROLL for (int block = 0; block < format->blocks; block++) {
                block_place at = place_block(format, block);
                uint32_t groups[BLOCK_GROUPS] = {0};
                format->repack(from, block, row, panel, panel + at.block_header, groups);
                pack_codes(format->bits, groups, row, panel + at.planes);
            }
        }
    }
}

INLINE void pack_float_panel(int bytes, const uint8_t *stored, int rows, int columns,
                             uint8_t *panel) {
    for (size_t column = 0; column < (size_t)columns; column++)
        for (size_t row = 0; row < (size_t)rows; row++)
            memcpy(panel + (column * JM_PANEL + row) * bytes,
                   stored + (row * columns + column) * bytes, bytes);
}

typedef void panel_packer(const uint8_t *stored, int rows, int columns, uint8_t *panel);

static void pack_32_bits(const uint8_t *stored, int rows, int columns, uint8_t *panel) {
    pack_float_panel(4, stored, rows, columns, panel);
}

static void pack_16_bits(const uint8_t *stored, int rows, int columns, uint8_t *panel) {
    pack_float_panel(2, stored, rows, columns, panel);
}

#define DEFINE_PACKER(FORMAT)                                                                      \
    static void pack_##FORMAT(const uint8_t *stored, int rows, int columns, uint8_t *panel) {      \
        pack_quant_panel(&FORMAT, stored, rows, columns, panel);                                   \
    }
EACH_QUANT_FORMAT(DEFINE_PACKER)

#define PACKER(FORMAT) pack_##FORMAT,
static panel_packer *const PACKERS[] = {pack_32_bits, pack_16_bits, pack_16_bits,
                                        EACH_QUANT_FORMAT(PACKER)};

enum { FORMAT_COUNT = sizeof PACKERS / sizeof *PACKERS };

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

void jm_pack(int32_t format, const uint8_t *stored, int32_t rows, int32_t columns,
             uint8_t *panels) {
    size_t superblocks = columns / formats[format].columns;
    for (int row = 0; row < rows; row += JM_PANEL) {
        PACKERS[format](stored, min_int(JM_PANEL, rows - row), columns, panels);
        stored += JM_PANEL * superblocks * formats[format].stored_bytes;
        panels += superblocks * formats[format].packed_bytes;
    }
}
