/* The codes of a packed block: 32 columns of 16 rows, in one 64-byte plane per bit of width.
 *
 * A plane gives each row four bytes, and byte j serves column j of a quad of columns. So any width
 * of vector loads whole rows, and unpacking never moves data between lanes. As many quads as
 * possible sit in the low bits of a plane, where one AND frees them; the rest are cut up to fill
 * the high bits. With quads named a to h, the bytes of the planes are, from bit 7 to bit 0:
 *
 *     2 bits   ddccbbaa hhggffee
 *     3 bits   ggdddaaa hheeebbb hgfffccc
 *     4 bits   bbbbaaaa ddddcccc ffffeeee hhhhgggg
 *     5 bits   fffaaaaa gggbbbbb hhhccccc hffddddd hggeeeee
 *     6 bits   ddaaaaaa ddbbbbbb ddcccccc hheeeeee hhffffff hhgggggg
 *     8 bits   aaaaaaaa bbbbbbbb ... hhhhhhhh
 */
#pragma once

enum { PLANE_BYTES = 4 * JM_PANEL, MAX_PIECES = 12 };
enum { PANEL_VECTORS = JM_PANEL / LANES, STRIP_VECTORS = JM_STRIP / LANES };

/* `bits` bits of a quad's codes, from `code_bit` up, lie in `plane` from `plane_bit` up. */
typedef struct {
    int quad, code_bit, bits, plane, plane_bit;
} code_piece;

/* clang-format off */
static const code_piece CODE_PIECES[9][MAX_PIECES] = {
    [2] = {{0, 0, 2, 0, 0}, {1, 0, 2, 0, 2}, {2, 0, 2, 0, 4}, {3, 0, 2, 0, 6},
           {4, 0, 2, 1, 0}, {5, 0, 2, 1, 2}, {6, 0, 2, 1, 4}, {7, 0, 2, 1, 6}},
    [3] = {{0, 0, 3, 0, 0}, {1, 0, 3, 1, 0}, {2, 0, 3, 2, 0},
           {3, 0, 3, 0, 3}, {4, 0, 3, 1, 3}, {5, 0, 3, 2, 3},
           {6, 0, 2, 0, 6}, {6, 2, 1, 2, 6},
           {7, 0, 2, 1, 6}, {7, 2, 1, 2, 7}},
    [4] = {{0, 0, 4, 0, 0}, {1, 0, 4, 0, 4}, {2, 0, 4, 1, 0}, {3, 0, 4, 1, 4},
           {4, 0, 4, 2, 0}, {5, 0, 4, 2, 4}, {6, 0, 4, 3, 0}, {7, 0, 4, 3, 4}},
    [5] = {{0, 0, 5, 0, 0}, {1, 0, 5, 1, 0}, {2, 0, 5, 2, 0}, {3, 0, 5, 3, 0}, {4, 0, 5, 4, 0},
           {5, 0, 3, 0, 5}, {5, 3, 2, 3, 5},
           {6, 0, 3, 1, 5}, {6, 3, 2, 4, 5},
           {7, 0, 3, 2, 5}, {7, 3, 1, 3, 7}, {7, 4, 1, 4, 7}},
    [6] = {{0, 0, 6, 0, 0}, {1, 0, 6, 1, 0}, {2, 0, 6, 2, 0},
           {3, 0, 2, 0, 6}, {3, 2, 2, 1, 6}, {3, 4, 2, 2, 6},
           {4, 0, 6, 3, 0}, {5, 0, 6, 4, 0}, {6, 0, 6, 5, 0},
           {7, 0, 2, 3, 6}, {7, 2, 2, 4, 6}, {7, 4, 2, 5, 6}},
    [8] = {{0, 0, 8, 0, 0}, {1, 0, 8, 1, 0}, {2, 0, 8, 2, 0}, {3, 0, 8, 3, 0},
           {4, 0, 8, 4, 0}, {5, 0, 8, 5, 0}, {6, 0, 8, 6, 0}, {7, 0, 8, 7, 0}},
};
/* clang-format on */

INLINE uint8_t piece_mask(code_piece piece) { return ((1 << piece.bits) - 1) << piece.code_bit; }

INLINE void pack_codes(int bits, const uint32_t quads[BLOCK_QUADS], int row, uint8_t *planes) {
    uint32_t words[8] = {0};
    UNROLL for (int i = 0; i < MAX_PIECES; i++) {
        code_piece piece = CODE_PIECES[bits][i];
        words[piece.plane] |= (quads[piece.quad] & piece_mask(piece) * 0x01010101u)
                              << (piece.plane_bit - piece.code_bit);
    }
    UNROLL for (int plane = 0; plane < bits; plane++) {
        memcpy(planes + plane * PLANE_BYTES + 4 * row, &words[plane], 4);
    }
}

/* One quad of the LANES rows whose lanes start at `planes`. The table folds away, since `bits`
 * and `quad` are constants. */
INLINE vbytes unpack_quad(int bits, const uint8_t *planes, int quad) {
    vbytes codes = {0};
    UNROLL for (int i = 0; i < MAX_PIECES; i++) {
        code_piece piece = CODE_PIECES[bits][i];
        if (piece.quad == quad && piece.bits)
            codes |= vb_shift_and(vb_load(planes + piece.plane * PLANE_BYTES),
                                  piece.plane_bit - piece.code_bit, piece_mask(piece));
    }
    return codes;
}
