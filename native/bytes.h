/* Slices, bounds-checked readers and growing buffers. Failure is sticky, so callers check once. */
#ifndef QIM_BYTES_H
#define QIM_BYTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "simd.h"

typedef struct {
    const uint8_t *at;
    size_t len;
} slice;

typedef struct {
    const uint8_t *at;
    size_t left;
    bool bad;
} reader;

typedef struct {
    uint8_t *data;
    size_t len, capacity;
    bool failed;
} buffer;

enum { VARINT_MAX_BYTES = 10 };

bool buffer_grow(buffer *out, size_t extra);
void buffer_free(buffer *out);
/* Stored filters depend on this function. */
uint64_t hash_bytes(slice key);

static inline int slice_compare(slice a, slice b) {
    size_t shorter = a.len < b.len ? a.len : b.len;
    int order = shorter ? memcmp(a.at, b.at, shorter) : 0;
    return order ? order : (a.len > b.len) - (a.len < b.len);
}

static inline bool slice_equal(slice a, slice b) {
    return a.len == b.len && (!a.len || !memcmp(a.at, b.at, a.len));
}

static inline size_t common_prefix(slice a, slice b) {
    size_t shorter = a.len < b.len ? a.len : b.len, len = 0;
    while (len + 8 <= shorter && load_u64(a.at + len) == load_u64(b.at + len)) len += 8;
    while (len < shorter && a.at[len] == b.at[len]) len++;
    return len;
}

static inline uint64_t load_be64(const uint8_t *at) { return __builtin_bswap64(load_u64(at)); }

static inline void store_be64(uint8_t *at, uint64_t value) {
    packed_set(at, 0, __builtin_bswap64(value));
}

/* The 8 bytes after `skip`, padded with zeros: they order as their keys do, ties aside. */
static inline uint64_t key_hint(slice key, size_t skip) {
    if (key.len >= skip + 8) return load_be64(key.at + skip);
    if (key.len <= skip) return 0;
    if (key.len >= 8) return load_be64(key.at + key.len - 8) << 8 * (skip + 8 - key.len);
    uint8_t padded[8] = {0};
    memcpy(padded, key.at + skip, key.len - skip);
    return load_be64(padded);
}

static inline reader reader_of(slice data) { return (reader){data.at, data.len, false}; }

static inline slice read_bytes(reader *in, uint64_t len) {
    if (in->bad || len > in->left) {
        in->bad = true;
        return (slice){NULL, 0};
    }
    slice taken = {in->at, (size_t)len};
    if (len) in->at += len;
    in->left -= (size_t)len;
    return taken;
}

static inline uint64_t read_varint(reader *in) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && in->left; shift += 7) {
        uint8_t byte = *in->at++;
        in->left--;
        value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return value;
    }
    in->bad = true;
    return 0;
}

static inline slice buffer_slice(const buffer *out) { return (slice){out->data, out->len}; }

static inline bool buffer_reserve(buffer *out, size_t extra) {
    return extra <= out->capacity - out->len || buffer_grow(out, extra);
}

static inline void write_bytes(buffer *out, slice data) {
    if (!data.len || !buffer_reserve(out, data.len)) return;
    memcpy(out->data + out->len, data.at, data.len);
    out->len += data.len;
}

/* Needs room for VARINT_MAX_BYTES. Returns where the number ends. */
static inline uint8_t *store_varint(uint8_t *at, uint64_t value) {
    for (; value >= 0x4000; value >>= 7) *at++ = (uint8_t)(value | 0x80);
    /* Whether one byte is left or two can't be predicted, so this has no branch. */
    size_t has_two = value >= 0x80;
    at[0] = (uint8_t)(value | has_two << 7);
    at[1] = (uint8_t)(value >> 7);
    return at + 1 + has_two;
}

static inline void write_varint(buffer *out, uint64_t value) {
    if (!buffer_reserve(out, VARINT_MAX_BYTES)) return;
    out->len = (size_t)(store_varint(out->data + out->len, value) - out->data);
}

#endif
