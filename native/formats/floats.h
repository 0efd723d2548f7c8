/* F32, F16 and BF16 keep their width. A panel holds one column after another:
 *
 *     stored   a row's columns
 *     packed   16 rows of column 0 | 16 rows of column 1 | ...
 */
#pragma once

typedef enum { F32, F16, BF16, FLOAT_FORMATS } float_format;

INLINE int float_bytes(float_format format) { return format == F32 ? 4 : 2; }

INLINE size_t float_panel_bytes(float_format format, int columns) {
    return (size_t)columns * JM_PANEL * float_bytes(format);
}

INLINE vfloat load_weights(float_format format, const uint8_t *from) {
    return format == F32   ? vf_load((const float *)from)
           : format == F16 ? vf_load_f16(from)
                           : vf_load_bf16(from);
}
