/* The codes of a packed block: 32 columns of 16 rows, in one 64-byte plane per bit of width.
 *
 * A plane gives each row four bytes, and byte j serves column j of a quad of columns. So any width
 * of vector loads whole rows, and unpacking never moves data between lanes. As many quads as
 * possible sit in the low bits of a plane, where one AND frees them; the rest are cut up to fill
 * the high bits. With quads named a to h, the bytes of the planes are, from bit 7 to bit 0:
 *
 *     1 bit    hgfedcba
 *     2 bits   ddccbbaa hhggffee
 *     3 bits   ggdddaaa hheeebbb hgfffccc
 *     4 bits   bbbbaaaa ddddcccc ffffeeee hhhhgggg
 *     5 bits   fffaaaaa gggbbbbb hhhccccc hffddddd hggeeeee
 *     6 bits   ddaaaaaa ddbbbbbb ddcccccc hheeeeee hhffffff hhgggggg
 *     8 bits   aaaaaaaa bbbbbbbb ... hhhhhhhh
 */
#pragma once

enum { PLANE_BYTES = 4 * JM_PANEL, MOST_PIECES = 3 };
enum { PANEL_VECTORS = JM_PANEL / LANES, STRIP_VECTORS = JM_STRIP / LANES };

/* `bits` bits of a quad's codes, from `code_bit` up, lie in `plane` from `plane_bit` up. */
typedef struct {
    int code_bit, bits, plane, plane_bit;
} code_piece;

/* clang-format off */
static const code_piece CODE_PIECES[9][BLOCK_QUADS][MOST_PIECES] = {
    [1] = {{{0, 1, 0, 0}}, {{0, 1, 0, 1}}, {{0, 1, 0, 2}}, {{0, 1, 0, 3}},
           {{0, 1, 0, 4}}, {{0, 1, 0, 5}}, {{0, 1, 0, 6}}, {{0, 1, 0, 7}}},
    [2] = {{{0, 2, 0, 0}}, {{0, 2, 0, 2}}, {{0, 2, 0, 4}}, {{0, 2, 0, 6}},
           {{0, 2, 1, 0}}, {{0, 2, 1, 2}}, {{0, 2, 1, 4}}, {{0, 2, 1, 6}}},
    [3] = {{{0, 3, 0, 0}}, {{0, 3, 1, 0}}, {{0, 3, 2, 0}},
           {{0, 3, 0, 3}}, {{0, 3, 1, 3}}, {{0, 3, 2, 3}},
           {{0, 2, 0, 6}, {2, 1, 2, 6}},
           {{0, 2, 1, 6}, {2, 1, 2, 7}}},
    [4] = {{{0, 4, 0, 0}}, {{0, 4, 0, 4}}, {{0, 4, 1, 0}}, {{0, 4, 1, 4}},
           {{0, 4, 2, 0}}, {{0, 4, 2, 4}}, {{0, 4, 3, 0}}, {{0, 4, 3, 4}}},
    [5] = {{{0, 5, 0, 0}}, {{0, 5, 1, 0}}, {{0, 5, 2, 0}}, {{0, 5, 3, 0}}, {{0, 5, 4, 0}},
           {{0, 3, 0, 5}, {3, 2, 3, 5}},
           {{0, 3, 1, 5}, {3, 2, 4, 5}},
           {{0, 3, 2, 5}, {3, 1, 3, 7}, {4, 1, 4, 7}}},
    [6] = {{{0, 6, 0, 0}}, {{0, 6, 1, 0}}, {{0, 6, 2, 0}},
           {{0, 2, 0, 6}, {2, 2, 1, 6}, {4, 2, 2, 6}},
           {{0, 6, 3, 0}}, {{0, 6, 4, 0}}, {{0, 6, 5, 0}},
           {{0, 2, 3, 6}, {2, 2, 4, 6}, {4, 2, 5, 6}}},
    [8] = {{{0, 8, 0, 0}}, {{0, 8, 1, 0}}, {{0, 8, 2, 0}}, {{0, 8, 3, 0}},
           {{0, 8, 4, 0}}, {{0, 8, 5, 0}}, {{0, 8, 6, 0}}, {{0, 8, 7, 0}}},
};
/* clang-format on */

INLINE uint8_t piece_mask(code_piece piece) { return ((1 << piece.bits) - 1) << piece.code_bit; }

INLINE void put_lanes(int count, const uint32_t words[], int row, uint8_t *planes) {
    UNROLL for (int plane = 0; plane < count; plane++) {
        memcpy(planes + plane * PLANE_BYTES + 4 * row, &words[plane], 4);
    }
}

INLINE void pack_codes(int bits, const uint32_t quads[BLOCK_QUADS], int row, uint8_t *planes) {
    uint32_t words[8] = {0};
    UNROLL for (int i = 0; i < BLOCK_QUADS * MOST_PIECES; i++) {
        code_piece piece = CODE_PIECES[bits][i / MOST_PIECES][i % MOST_PIECES];
        words[piece.plane] |= (quads[i / MOST_PIECES] & piece_mask(piece) * 0x01010101u)
                              << (piece.plane_bit - piece.code_bit);
    }
    put_lanes(bits, words, row, planes);
}

INLINE vbytes read_piece(const uint8_t *planes, const code_piece *piece) {
    return vb_shift_and(vb_load(planes + piece->plane * PLANE_BYTES),
                        piece->plane_bit - piece->code_bit, piece_mask(*piece));
}

/* One quad of the LANES rows whose lanes start at `planes`. The table folds away, since `bits` and
 * `quad` are constants. A tile holds hundreds of copies of this before it is unrolled, so a loop
 * here, or a test that `bits` alone could not settle, would double the time to compile. */
INLINE vbytes unpack_quad(int bits, const uint8_t *planes, int quad) {
    if (bits == 8)
        return vb_load(planes + quad * PLANE_BYTES);
    const code_piece *pieces = CODE_PIECES[bits][quad];
    vbytes codes = read_piece(planes, &pieces[0]);
    if (8 % bits && pieces[1].bits)
        codes |= read_piece(planes, &pieces[1]);
    if (8 % bits && pieces[2].bits)
        codes |= read_piece(planes, &pieces[2]);
    return codes;
}
