/* What the kernels assume of the platform, and loads and stores at any alignment. */
#ifndef QIM_SIMD_H
#define QIM_SIMD_H

#include <stdint.h>
#include <string.h>

#if !defined(__BYTE_ORDER__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "qim-store needs a little-endian target: packed arrays are stored as they lie in memory"
#endif

static inline uint32_t load_u32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t load_u64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t packed_get(const uint8_t *packed, size_t index) {
    return load_u64(packed + 8 * index);
}

static inline void packed_set(uint8_t *packed, size_t index, uint64_t value) {
    memcpy(packed + 8 * index, &value, sizeof value);
}

#endif
