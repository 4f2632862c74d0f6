/* A group's members at a version, from the keys of its joins and leaves. */
#include "bytes.h"
#include "engine.h"

enum { TAIL_BYTES = 17 };

size_t qim_fold_members(const uint8_t *keys, size_t key_count, size_t width, uint64_t version,
                        uint8_t *members, size_t count) {
    for (size_t i = 0; i < key_count && width >= TAIL_BYTES; i++) {
        const uint8_t *tail = keys + (i + 1) * width - TAIL_BYTES;
        uint64_t user = load_be64(tail);
        if (load_be64(tail + 8) > version) continue;
        if (count && packed_get(members, count - 1) == user) count--;
        if (tail[16]) packed_set(members, count++, user);
    }
    return count;
}
