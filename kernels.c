/* The native library's front door: probes the CPU once, and lists the kernels that it can run.
 * This file is compiled for the architecture's baseline, so it is safe on any CPU. */
#include "native/internal.h"
#include "native/isa/target.h"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    bool avx2, avx_vnni, avx512, avx512_vnni;
} cpu_features;

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static cpu_features probe(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xE6, AVX_VNNI = 1 << 4, AVX512_VNNI = 1 << 11 };
    cpu_features found = {0};
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return found;
    /* The operating system must save the wider registers, too. */
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return found;
    found.avx2 = true;
    found.avx512 =
        has_all(saved, SAVES_ZMM) && has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL);
    found.avx512_vnni = found.avx512 && (c & AVX512_VNNI);
    found.avx_vnni = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & AVX_VNNI);
    return found;
}

#elif defined(__aarch64__)
typedef struct {
    bool dotprod, i8mm, sme, sme2;
} cpu_features;

#ifdef __APPLE__
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(name, &present, &size, NULL, 0) == 0 && present;
}

static cpu_features probe(void) {
    return (cpu_features){
        has_feature("hw.optional.arm.FEAT_DotProd"), has_feature("hw.optional.arm.FEAT_I8MM"),
        has_feature("hw.optional.arm.FEAT_SME"), has_feature("hw.optional.arm.FEAT_SME2")};
}
#else
#include <sys/auxv.h>

static cpu_features probe(void) {
    enum { DOTPROD = 20, I8MM = 13, SME = 23, SME2 = 37 }; /* Older headers lack these bits. */
    const uint64_t first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
    return (cpu_features){first >> DOTPROD & 1, second >> I8MM & 1, second >> SME & 1,
                          second >> SME2 & 1};
}
#endif
#endif

static jm_isa isas[8];
static int isa_count;

static void offer(const char *name, const jm_kernels *kernels, bool supported) {
    isas[isa_count++] = (jm_isa){name, supported ? kernels : NULL};
}

__attribute__((constructor)) static void list_isas(void) {
    offer("scalar", &jm_scalar_kernels, true);
#ifdef BUILDS_AVX2
    const cpu_features cpu = probe();
    offer("avx2", &jm_avx2_kernels, cpu.avx2);
#endif
#ifdef BUILDS_AVX512
    offer("avx512", &jm_avx512_kernels, cpu.avx512);
#endif
#ifdef BUILDS_AVX_VNNI
    offer("avx-vnni", &jm_avx_vnni_kernels, cpu.avx_vnni);
#endif
#ifdef BUILDS_AVX512_VNNI
    offer("avx512-vnni", &jm_avx512_vnni_kernels, cpu.avx512_vnni);
#endif
#ifdef BUILDS_NEON
    const cpu_features cpu = probe();
    offer("neon", &jm_neon_kernels, cpu.dotprod);
#endif
#ifdef BUILDS_I8MM
    offer("neon-i8mm", &jm_neon_i8mm_kernels, cpu.dotprod && cpu.i8mm);
#endif
#ifdef BUILDS_SME
    offer("sme", cpu.sme2 ? &jm_sme2_kernels : &jm_sme_kernels, cpu.dotprod && cpu.i8mm && cpu.sme);
#endif
}

const jm_isa *jm_isa_at(int32_t index) { return index < isa_count ? &isas[index] : NULL; }
