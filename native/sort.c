#include "sort.h"

#include <stdlib.h>

#include "row.h"

enum { SMALL = 24 };

typedef struct {
    uint64_t hint;
    const void *item;
} entry;

typedef struct {
    key_function key_of;
    const void *context;
} keys;

static void insertion_sort(entry *entries, size_t count) {
    for (size_t i = 1; i < count; i++) {
        entry moving = entries[i];
        size_t at = i;
        for (; at && entries[at - 1].hint > moving.hint; at--) entries[at] = entries[at - 1];
        entries[at] = moving;
    }
}

static void sort_hints(entry *entries, entry *spare, size_t count) {
    if (count <= SMALL) {
        insertion_sort(entries, count);
        return;
    }
    uint64_t varying = 0;
    for (size_t i = 1; i < count; i++) varying |= entries[i].hint ^ entries[0].hint;
    if (!varying) return;
    int top_bit = 63 - __builtin_clzll(varying), shift = top_bit < 8 ? 0 : top_bit - 7;
    size_t ends[256] = {0}, start = 0;
    for (size_t i = 0; i < count; i++) ends[entries[i].hint >> shift & 0xFF]++;
    for (size_t digit = 0; digit < 256; digit++) {
        size_t size = ends[digit];
        ends[digit] = start;
        start += size;
    }
    for (size_t i = 0; i < count; i++) spare[ends[entries[i].hint >> shift & 0xFF]++] = entries[i];
    memcpy(entries, spare, count * sizeof *entries);
    start = 0;
    for (size_t digit = 0; shift && digit < 256; start = ends[digit++])
        sort_hints(entries + start, spare, ends[digit] - start);
}

/* Sorts by the 8 bytes at `depth`, then each tie by the next 8. Keys that still tie at the end
 * differ only in trailing zeros, so their lengths order them. */
static void sort_from(entry *entries, entry *spare, size_t count, size_t depth, const keys *by) {
    uint8_t scratch[32];
    bool by_length = depth > KEY_MAX_BYTES;
    for (size_t i = 0; i < count; i++) {
        slice key = by->key_of(by->context, entries[i].item, scratch);
        entries[i].hint = by_length ? key.len : key_hint(key, depth);
    }
    sort_hints(entries, spare, count);
    for (size_t start = 0, end; !by_length && start < count; start = end) {
        for (end = start + 1; end < count && entries[end].hint == entries[start].hint;) end++;
        if (end - start > 1) sort_from(entries + start, spare, end - start, depth + 8, by);
    }
}

bool sort_by_key(const void **items, size_t count, key_function key_of, const void *context) {
    if (count < 2) return true;
    entry *entries = calloc(2 * count, sizeof *entries);
    if (!entries) return false;
    for (size_t i = 0; i < count; i++) entries[i].item = items[i];
    sort_from(entries, entries + count, count, 0, &(keys){key_of, context});
    for (size_t i = 0; i < count; i++) items[i] = entries[i].item;
    free(entries);
    return true;
}
