#include "bytes.h"

#include <stdlib.h>

bool buffer_grow(buffer *out, size_t extra) {
    if (!out->failed && extra <= SIZE_MAX / 4 && out->len <= SIZE_MAX / 4) {
        size_t needed = out->len + extra, doubled = out->capacity ? 2 * out->capacity : 256;
        size_t capacity = needed > doubled ? needed : doubled;
        uint8_t *data = realloc(out->data, capacity);
        if (data) {
            out->data = data;
            out->capacity = capacity;
            return true;
        }
    }
    out->failed = true;
    return false;
}

void buffer_free(buffer *out) {
    free(out->data);
    *out = (buffer){0};
}

static uint64_t stir(uint64_t state) {
    state *= 0x9E3779B97F4A7C15u;
    return state ^ state >> 32;
}

uint64_t hash_bytes(slice key) {
    uint64_t state = key.len;
    for (size_t at = 0; at < key.len; at += 8) state = stir(stir(state) ^ key_hint(key, at));
    return stir(stir(state));
}
