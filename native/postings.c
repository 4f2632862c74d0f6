#include "postings.h"

#include <stdlib.h>

enum { RESERVED = 512 };

bool postings_decode(postings *list, const row *stored, uint64_t after, size_t limit) {
    reader in = reader_of(stored->value);
    postings_raise_floor(list, read_varint(&in));
    /* Each sequence but the first takes a byte or more, so most lists need grow only once. */
    size_t most = in.left < limit ? in.left + 1 : limit;
    if (stored->stamp > after) buffer_reserve(&list->seqs, 8 * (most < RESERVED ? most : RESERVED));
    for (uint64_t seq = stored->stamp; seq > after && limit && !in.bad; limit--) {
        postings_add(list, seq);
        if (!in.left) break;
        uint64_t gap = read_varint(&in);
        if (!gap || gap >= seq) return false;
        seq -= gap;
    }
    return !in.bad && !stored->deleted;
}

static int newest_first(const void *a, const void *b) {
    uint64_t left = load_u64(a), right = load_u64(b);
    return (left < right) - (left > right);
}

static void put_in_order(postings *list) {
    size_t count = postings_count(list), at = 1;
    while (at < count && postings_at(list, at - 1) > postings_at(list, at)) at++;
    if (at >= count) return;
    qsort(list->seqs.data, count, 8, newest_first);
    size_t kept = 1;
    for (at = 1; at < count; at++)
        if (postings_at(list, at) != postings_at(list, kept - 1))
            packed_set(list->seqs.data, kept++, postings_at(list, at));
    list->seqs.len = 8 * kept;
}

static size_t count_above(const postings *list, size_t count, uint64_t seq) {
    while (count && postings_at(list, count - 1) <= seq) count--;
    return count;
}

size_t postings_settle(postings *list, uint64_t horizon, size_t cap) {
    put_in_order(list);
    size_t count = postings_count(list), unexpired = count_above(list, count, horizon);
    size_t kept = count_above(list, unexpired < cap ? unexpired : cap, list->floor);
    if (kept < count) postings_raise_floor(list, postings_at(list, kept));
    list->seqs.len = 8 * kept;
    return unexpired - kept;
}

uint64_t postings_encode(const postings *list, buffer *value) {
    size_t count = postings_count(list);
    value->len = 0;
    write_varint(value, list->floor);
    if (value->failed || !buffer_reserve(value, VARINT_MAX_BYTES * count)) return 0;
    uint8_t *at = value->data + value->len;
    for (size_t i = 1; i < count; i++)
        at = store_varint(at, postings_at(list, i - 1) - postings_at(list, i));
    value->len = (size_t)(at - value->data);
    return count ? postings_at(list, 0) : 0;
}
