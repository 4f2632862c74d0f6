/* The LZ4 block format, here so that flush and compaction need not take the GIL for each block.
 *
 * A block is a series of sequences, the last of which stops after its literals:
 *
 *     token | more literal length | literals | distance (2, little-endian) | more match length
 *
 * The token's high half is the literal length, and its low half the match length less 4. A half
 * of 15 is followed by bytes to add to it, up to and including the first that is not 255. */
#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

enum {
    MATCH_MIN = 4,
    HALF_MAX = 15,
    MATCH_START_MARGIN = 12, /* the format allows no match to start nearer the end than this */
    MATCH_END_MARGIN = 5,    /* nor to end nearer than this */
    STRIDE = 16,             /* a copy of fixed size is far cheaper than an exact one */
    HASH_BITS = 12,
    MISSES_PER_STEP = 32
};

size_t qim_lz4_bound(size_t len) { return len + len / 255 + 16; }

/* Hashes five bytes: a match of only four saves too little to be worth its sequence. */
static size_t hash_at(const uint8_t *at) {
    return (size_t)((load_u64(at) << 24) * UINT64_C(0x9E3779B97F4A7C15) >> (64 - HASH_BITS));
}

static size_t common_length(const uint8_t *earlier, const uint8_t *later, size_t limit) {
    size_t len = 0;
    for (; len + 8 <= limit; len += 8) {
        uint64_t differing = load_u64(earlier + len) ^ load_u64(later + len);
        if (differing) return len + (size_t)__builtin_ctzll(differing) / 8;
    }
    while (len < limit && earlier[len] == later[len]) len++;
    return len;
}

static unsigned half_of(size_t len) { return len < HALF_MAX ? (unsigned)len : HALF_MAX; }

static uint8_t *write_more_length(uint8_t *out, size_t len) {
    if (len < HALF_MAX) return out;
    for (len -= HALF_MAX; len >= 255; len -= 255) *out++ = 255;
    *out++ = (uint8_t)len;
    return out;
}

static inline uint8_t *write_sequence(uint8_t *out, const uint8_t *literals, size_t literal_len,
                                      uint16_t distance, size_t match_len) {
    *out++ = (uint8_t)(half_of(literal_len) << 4 | half_of(match_len - MATCH_MIN));
    out = write_more_length(out, literal_len);
    /* Overshooting by 7 is safe: MATCH_START_MARGIN covers the read, and the distance and the
     * last sequence, which are still to come, cover the write. */
    for (size_t i = 0; i < literal_len; i += 8) memcpy(out + i, literals + i, 8);
    out += literal_len;
    memcpy(out, &distance, sizeof distance);
    return write_more_length(out + sizeof distance, match_len - MATCH_MIN);
}

size_t qim_lz4_compress(const uint8_t *src, size_t len, uint8_t *dst) {
    /* Positions modulo 2**16, as far as a distance reaches. A stale one still points into earlier
     * input, and every candidate is compared before it is used. */
    uint16_t seen[1 << HASH_BITS] = {0};
    uint8_t *out = dst;
    size_t at = 1, encoded = 0, misses = 0;

    while (at + MATCH_START_MARGIN <= len) {
        uint16_t *slot = &seen[hash_at(src + at)];
        uint16_t distance = (uint16_t)(at - *slot);
        *slot = (uint16_t)at;
        if (load_u32(src + at - distance) != load_u32(src + at) || distance == 0) {
            at += 1 + misses++ / MISSES_PER_STEP; /* hurry over what doesn't compress */
            continue;
        }
        size_t end = at + MATCH_MIN;
        end += common_length(src + end - distance, src + end, len - MATCH_END_MARGIN - end);
        while (at > encoded && at > distance && src[at - 1] == src[at - 1 - distance]) at--;
        out = write_sequence(out, src + encoded, at - encoded, distance, end - at);
        at = encoded = end;
        misses = 0;
        /* Nothing inside the match was recorded, and its tail may begin a later one. */
        if (at + MATCH_START_MARGIN <= len) seen[hash_at(src + at - 2)] = (uint16_t)(at - 2);
    }

    size_t rest = len - encoded;
    *out++ = (uint8_t)(half_of(rest) << 4);
    out = write_more_length(out, rest);
    if (rest > 0) memcpy(out, src + encoded, rest);
    return (size_t)(out - dst) + rest;
}

/* Gives up once past `limit`, so that the sum can't wrap. */
static inline bool read_more_length(const uint8_t *src, size_t len, size_t *in, size_t limit,
                                    size_t *sum) {
    uint8_t byte;
    do {
        if (*in == len || *sum > limit) return false;
        byte = src[(*in)++];
        *sum += byte;
    } while (byte == 255);
    return true;
}

/* May write past the match, but never past `room`. */
static inline void copy_match(uint8_t *to, size_t distance, size_t len, size_t room) {
    const uint8_t *from = to - distance;
    if (distance >= STRIDE && len + STRIDE <= room) {
        for (size_t i = 0; i < len; i += STRIDE) memcpy(to + i, from + i, STRIDE);
    } else if (distance >= 8 && len + 8 <= room) {
        for (size_t i = 0; i < len; i += 8) memcpy(to + i, from + i, 8);
    } else if (len <= STRIDE) {
        for (size_t i = 0; i < len; i++) to[i] = from[i];
    } else {
        /* A match that overlaps itself repeats, so each copy doubles what the next can take. */
        for (; len > distance; to += distance, len -= distance, distance *= 2)
            memcpy(to, from, distance);
        memcpy(to, from, len);
    }
}

int qim_lz4_decompress(const uint8_t *src, size_t len, uint8_t *dst, size_t raw_len) {
    size_t in = 0, out = 0;
    while (in < len) {
        size_t token = src[in++];
        size_t literal_len = token >> 4, match_len = token & HALF_MAX;

        if (literal_len < HALF_MAX && len - in >= STRIDE && raw_len - out >= STRIDE) {
            memcpy(dst + out, src + in, STRIDE);
        } else {
            if (literal_len == HALF_MAX && !read_more_length(src, len, &in, raw_len, &literal_len))
                return -1;
            if (literal_len > len - in || literal_len > raw_len - out) return -1;
            if (literal_len > 0) memcpy(dst + out, src + in, literal_len);
        }
        in += literal_len;
        out += literal_len;
        if (len - in < 2) return in == len && out == raw_len ? 0 : -1;

        size_t distance = (size_t)src[in] | (size_t)src[in + 1] << 8, room = raw_len - out;
        in += 2;
        if (distance == 0 || distance > out || room < MATCH_START_MARGIN) return -1;
        if (match_len == HALF_MAX && !read_more_length(src, len, &in, room, &match_len)) return -1;
        match_len += MATCH_MIN;
        if (match_len > room - MATCH_END_MARGIN) return -1;
        copy_match(dst + out, distance, match_len, room);
        out += match_len;
    }
    return -1;
}
