/* Bloom filters with each key's bits within one 64-byte line. */
#ifndef QIM_BLOOM_H
#define QIM_BLOOM_H

#include "bytes.h"

enum { BLOOM_LINE_BYTES = 64, BLOOM_PROBES = 6 };

static inline size_t bloom_line(size_t filter_len, uint64_t hash) {
    return (size_t)((hash >> 32) * (filter_len / BLOOM_LINE_BYTES) >> 32) * BLOOM_LINE_BYTES;
}

static inline uint64_t bloom_bits(uint64_t hash) { return hash * 0xD6E8FEB86659FD93u >> 10; }

/* `hashes` is an array of uint64_t. 10 bits a key err once in 100, and 24 once in 4,000. */
static inline void bloom_build(buffer *filter, slice hashes, size_t bits_per_key) {
    size_t count = hashes.len / 8, line_bits = 8 * BLOOM_LINE_BYTES;
    size_t len = (count * bits_per_key / line_bits + 1) * BLOOM_LINE_BYTES;
    filter->len = 0;
    if (!buffer_reserve(filter, len)) return;
    memset(filter->data, 0, filter->len = len);
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = packed_get(hashes.at, i), bits = bloom_bits(hash);
        uint8_t *line = filter->data + bloom_line(len, hash);
        for (int probe = 0; probe < BLOOM_PROBES; probe++, bits >>= 9)
            line[bits >> 3 & 63] |= (uint8_t)(1u << (bits & 7));
    }
}

/* The filter has one line at least. */
static inline bool bloom_may_hold(slice filter, uint64_t hash) {
    const uint8_t *line = filter.at + bloom_line(filter.len, hash);
    uint64_t bits = bloom_bits(hash);
    unsigned all = 1;
    for (int probe = 0; probe < BLOOM_PROBES; probe++, bits >>= 9)
        all &= (unsigned)line[bits >> 3 & 63] >> (bits & 7);
    return all;
}

#endif
