/* Code between BEGIN_TARGET and END_TARGET may use the named extensions. So the build needs no
 * flags of its own for any file, and the rest of the library runs on every CPU. */
#pragma once

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

#if defined(JM_SIMULATED) /* tests supply the intrinsics as portable code */
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

/* An instruction set may overwrite a slot of the kernel table, and clang would warn of it. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Winitializer-overrides"
#endif

/* Older compilers build without the instruction sets that they do not know. An editable install
 * leaves out those that its CPU would not pick. */
#ifdef __x86_64__
#define BUILDS_AVX2
#ifndef JM_WITHOUT_AVX512
#define BUILDS_AVX512
#endif
#if __has_include(<avxvnniintrin.h>) && !defined(JM_WITHOUT_AVX_VNNI)
#define BUILDS_AVX_VNNI
#endif
#if __has_include(<avxvnniintrin.h>) && !defined(JM_WITHOUT_AVX512_VNNI)
#define BUILDS_AVX512_VNNI
#endif
#endif

#ifdef __aarch64__
#define BUILDS_NEON
#ifdef __clang__
#if __clang_major__ >= 16
#define BUILDS_I8MM
#elif !defined(__ARM_FEATURE_DOTPROD)
#error "on Arm, jmodels needs gcc, or clang 16 or later"
#endif
#define BEFORE_ARM_HEADERS(features)
#define DOTPROD_TARGET "dotprod"
#define I8MM_TARGET "dotprod,i8mm"
#else
#if __GNUC__ >= 10
#define BUILDS_I8MM
#endif
/* gcc's `arch=` replaces the default, which may have more. Functions that were declared under the
 * default could then not be inlined. */
#define BEFORE_ARM_HEADERS(features) BEGIN_TARGET(features)
#define DOTPROD_TARGET "arch=armv8.2-a+dotprod"
#define I8MM_TARGET "arch=armv8.2-a+dotprod+i8mm"
#endif
#endif

#if defined(BUILDS_I8MM) && !defined(JM_WITHOUT_SME)
#define BUILDS_SME
#endif
