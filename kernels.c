/* The native library's front door: probes the CPU once, and lists the kernels that it can run.
 * This file is compiled for the architecture's baseline, so it is safe on any CPU. */
#include "native/internal.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics)
        return false;
    /* The operating system must save the xmm and ymm registers, too. */
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & 0x6) == 0x6 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(name, &present, &size, NULL, 0) == 0 && present;
}

static bool has_dotprod(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }

#elif defined(__aarch64__)
#include <sys/auxv.h>

static bool has_dotprod(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

static jm_isa isas[8];
static int isa_count;

static void offer(const char *name, const jm_kernels *kernels, bool supported) {
    isas[isa_count++] = (jm_isa){name, supported ? kernels : NULL};
}

__attribute__((constructor)) static void probe_cpu(void) {
    offer("scalar", &jm_scalar_kernels, true);
#if defined(__x86_64__)
    offer("avx2", &jm_avx2_kernels, has_avx2());
#elif defined(__aarch64__)
    offer("neon", &jm_neon_kernels, has_dotprod());
#endif
}

const jm_isa *jm_isa_at(int32_t index) { return index < isa_count ? &isas[index] : NULL; }
