/* Sets of users as packed, ascending, duplicate-free arrays. */
#include <stdbool.h>
#include <stdlib.h>

#include "kernels.h"
#include "simd.h"

enum {
    INSERTION_SORT_MAX = 64,
    SEARCH_RATIO = 32 /* searching beats merging once one set is this many times the other */
};

int qim_users_is_set(const uint8_t *users, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (packed_get(users, i - 1) >= packed_get(users, i)) return 0;
    return 1;
}

/* The first index in [low, high) whose user is at least `user`, or `high`. */
static size_t lower_bound(const uint8_t *users, size_t low, size_t high, uint64_t user) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (packed_get(users, middle) < user)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int qim_users_contains(const uint8_t *users, size_t count, uint64_t user) {
    size_t at = lower_bound(users, 0, count, user);
    return at < count && packed_get(users, at) == user;
}

static void insertion_sort(uint8_t *users, size_t count) {
    for (size_t i = 1; i < count; i++) {
        uint64_t user = packed_get(users, i);
        size_t at = i;
        for (; at > 0 && packed_get(users, at - 1) > user; at--)
            packed_set(users, at, packed_get(users, at - 1));
        packed_set(users, at, user);
    }
}

/* Returns whichever of the two buffers ends up sorted. */
static const uint8_t *radix_sort(uint8_t *from, uint8_t *to, size_t count) {
    /* Ids tend to share their high bytes, and a byte that never varies needs no pass. */
    uint64_t varying = 0;
    for (size_t i = 1; i < count; i++) varying |= packed_get(from, i) ^ packed_get(from, 0);

    for (size_t byte = 0; byte < 8; byte++) {
        if ((varying >> 8 * byte & 0xFF) == 0) continue;
        size_t next[256] = {0};
        for (size_t i = 0; i < count; i++) next[from[8 * i + byte]]++;
        for (size_t digit = 0, placed = 0; digit < 256; digit++) {
            size_t size = next[digit];
            next[digit] = placed;
            placed += size;
        }
        for (size_t i = 0; i < count; i++)
            packed_set(to, next[from[8 * i + byte]]++, packed_get(from, i));
        uint8_t *filled = to;
        to = from;
        from = filled;
    }
    return from;
}

ptrdiff_t qim_users_normalize(uint8_t *users, size_t count) {
    const uint8_t *sorted = users;
    uint8_t *scratch = NULL;
    if (count <= INSERTION_SORT_MAX) {
        insertion_sort(users, count);
    } else {
        scratch = malloc(8 * count);
        if (scratch == NULL) return -1;
        sorted = radix_sort(users, scratch, count);
    }
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t user = packed_get(sorted, i);
        if (kept == 0 || user != packed_get(users, kept - 1)) packed_set(users, kept++, user);
    }
    free(scratch);
    return (ptrdiff_t)kept;
}

/* An input to a set operation, and whether the users that only it has belong in the result. */
typedef struct {
    const uint8_t *users;
    size_t count;
    bool keep_own;
} operand;

/* Appends users [from, to), which the other operand lacks. Returns the new count of `out`. */
static size_t append_own(uint8_t *out, size_t kept, operand set, size_t from, size_t to) {
    if (!set.keep_own || from == to) return kept;
    memcpy(out + 8 * kept, set.users + 8 * from, 8 * (to - from));
    return kept + (to - from);
}

static size_t combine_by_search(operand large, operand small, bool keep_shared, uint8_t *out) {
    size_t kept = 0, from = 0;
    for (size_t i = 0; i < small.count; i++) {
        uint64_t user = packed_get(small.users, i);
        size_t at = lower_bound(large.users, from, large.count, user);
        bool shared = at < large.count && packed_get(large.users, at) == user;
        kept = append_own(out, kept, large, from, at);
        if (shared ? keep_shared : small.keep_own) packed_set(out, kept++, user);
        from = at + shared;
    }
    return append_own(out, kept, large, from, large.count);
}

static inline size_t combine(operand a, operand b, bool keep_shared, uint8_t *out) {
    if (a.count / SEARCH_RATIO > b.count) return combine_by_search(a, b, keep_shared, out);
    if (b.count / SEARCH_RATIO > a.count) return combine_by_search(b, a, keep_shared, out);

    /* Which side is next can't be predicted, so always store, and count only what is wanted. */
    size_t kept = 0, i = 0, j = 0;
    while (i < a.count && j < b.count) {
        uint64_t x = packed_get(a.users, i), y = packed_get(b.users, j);
        packed_set(out, kept, x < y ? x : y);
        bool wanted = (a.keep_own & (x < y)) | (b.keep_own & (y < x)) | (keep_shared & (x == y));
        kept += wanted;
        i += x <= y;
        j += y <= x;
    }
    kept = append_own(out, kept, a, i, a.count);
    return append_own(out, kept, b, j, b.count);
}

size_t qim_users_union(const uint8_t *a, size_t a_count, const uint8_t *b, size_t b_count,
                       uint8_t *out) {
    return combine((operand){a, a_count, true}, (operand){b, b_count, true}, true, out);
}

size_t qim_users_difference(const uint8_t *a, size_t a_count, const uint8_t *b, size_t b_count,
                            uint8_t *out) {
    return combine((operand){a, a_count, true}, (operand){b, b_count, false}, false, out);
}

size_t qim_users_intersection(const uint8_t *a, size_t a_count, const uint8_t *b, size_t b_count,
                              uint8_t *out) {
    return combine((operand){a, a_count, false}, (operand){b, b_count, false}, true, out);
}
