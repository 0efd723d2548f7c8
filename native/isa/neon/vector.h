/* Vectors of four lanes, with NEON. ../contract.h says what each function does. */
#pragma once

enum { LANES = 4 };

typedef float32x4_t vfloat;
typedef int32x4_t vint;
typedef uint8x16_t vbytes;

INLINE vfloat vf_splat(float value) { return vdupq_n_f32(value); }
INLINE vfloat vf_load(const float *from) { return vld1q_f32(from); }
INLINE void vf_store(float *to, vfloat value) { vst1q_f32(to, value); }
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }

/* fmax and fmin treat NaN and signed zeros differently from x86. */
INLINE vfloat vf_max(vfloat a, vfloat b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE vfloat vf_min(vfloat a, vfloat b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

INLINE vfloat vf_zero_where_less(vfloat a, vfloat b, vfloat value) {
    return vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(value), vcltq_f32(a, b)));
}

INLINE vfloat vf_lanes_down(vfloat value, int count) {
    return count == 2 ? vextq_f32(value, value, 2) : vextq_f32(value, value, 1);
}

INLINE vfloat vf_from_int(vint value) { return vcvtq_f32_s32(value); }
INLINE vfloat vf_from_bits(vint bits) { return vreinterpretq_f32_s32(bits); }
INLINE vint vi_bits(vfloat value) { return vreinterpretq_s32_f32(value); }

INLINE vint vi_splat(int32_t value) { return vdupq_n_s32(value); }
INLINE vint vi_load(const int32_t *from) { return vld1q_s32(from); }
INLINE vint vi_max(vint a, vint b) { return vmaxq_s32(a, b); }
INLINE int32_t vi_max_across(vint value) { return vmaxvq_s32(value); }

/* Reads four bytes too many, which is one instruction fewer. Codes always follow the scales. */
INLINE vint vi_load_i8(const uint8_t *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8((const int8_t *)from))));
}

INLINE void round_to_codes(const vfloat values[JM_BLOCK / LANES], int8_t codes[JM_BLOCK]) {
    int8x16_t halves[4];
    UNROLL for (int i = 0; i < 4; i++) {
        int16x8_t even = vreinterpretq_s16_s32(vcvtnq_s32_f32(values[2 * i]));
        int16x8_t odd = vreinterpretq_s16_s32(vcvtnq_s32_f32(values[2 * i + 1]));
        halves[i] = vreinterpretq_s8_s16(vuzp1q_s16(even, odd));
    }
    vst1q_s8(codes, vuzp1q_s8(halves[0], halves[1]));
    vst1q_s8(codes + 16, vuzp1q_s8(halves[2], halves[3]));
}

INLINE vfloat vf_load_bf16(const uint8_t *from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16));
}

INLINE vfloat vf_load_f16(const uint8_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void vf_store_f16(uint8_t *to, vfloat value) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(value)));
}

INLINE vbytes vb_load(const uint8_t *from) { return vld1q_u8(from); }

INLINE vbytes vb_shift_and(vbytes bytes, int shift, uint8_t mask) {
    bytes >>= (uint8_t)shift;
    return mask == 0xFF >> shift ? bytes : bytes & mask;
}

INLINE vbytes vb_look_up(const int8_t table[16], vbytes bytes) {
    return vqtbl1q_u8(vld1q_u8((const uint8_t *)table), bytes);
}

INLINE vint vb_signed_byte(vbytes bytes, int index) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_u8(bytes) << (24 - 8 * index)) >> 24;
}
