/* Chooses the instruction set at run time, so that one build runs on every CPU of its family. */
#include "simd.h"

#include <stdatomic.h>

#include "kernels.h"

static atomic_int level_limit = QIM_SIMD_AVX2;

int qim_simd_best(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2"))
        return __builtin_cpu_supports("avx2") ? QIM_SIMD_AVX2 : QIM_SIMD_SSE42;
#endif
    return QIM_SIMD_PORTABLE;
}

int qim_simd_active(void) {
    int best = qim_simd_best();
    int limit = atomic_load_explicit(&level_limit, memory_order_relaxed);
    return limit < best ? limit : best;
}

void qim_simd_limit(int level) {
    atomic_store_explicit(&level_limit, level, memory_order_relaxed);
}
