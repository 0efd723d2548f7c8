/* F32, F16 and BF16 keep their width. A panel holds one column after another:
 *
 *     stored   a row's columns
 *     packed   16 rows of column 0 | 16 rows of column 1 | ...
 */
#pragma once

/* INT8 is no format of a file. It is whole numbers in the same layout, for a quantized KV cache. */
typedef enum { F32, F16, BF16, FLOAT_FORMATS, INT8 = FLOAT_FORMATS } float_format;

INLINE int float_bytes(float_format format) { return format == F32 ? 4 : format == INT8 ? 1 : 2; }

INLINE size_t float_panel_bytes(float_format format, int columns) {
    return (size_t)columns * JM_PANEL * float_bytes(format);
}

INLINE vfloat load_weights(float_format format, const uint8_t *from) {
    return format == F32    ? vf_load((const float *)from)
           : format == F16  ? vf_load_f16(from)
           : format == INT8 ? vf_from_int(vi_load_i8(from))
                            : vf_load_bf16(from);
}
