#include "inbox.h"

#include <stdlib.h>

#include "sort.h"

enum { LINK_ARRIVALS = 3, PREFETCH_AHEAD = 16, WARM_DEPTH = 64 };

/* Links and arrivals are numbered from 1, so that 0 can mean none. */
typedef struct {
    uint32_t arrivals[LINK_ARRIVALS]; /* newest first */
    uint32_t older;
} link;

/* The newest link lies in the slot until it is full, so an entry touches one cache line. */
struct inbox_slot {
    uint64_t tenant, user;
    link newest;
};

static bool is_used(const inbox_slot *slot) { return slot->newest.arrivals[0]; }

static const arrival *arrival_at(const inbox *box, uint32_t number) {
    return (const arrival *)(const void *)box->arrivals.data + (number - 1);
}

static const link *older_link(const inbox *box, const link *from) {
    return from->older ? (const link *)(const void *)box->links.data + (from->older - 1) : NULL;
}

static size_t home_of(const inbox *box, uint64_t tenant, uint64_t user) {
    uint64_t mixed = (user + tenant * 0xC2B2AE3D27D4EB4Fu) * 0x9E3779B97F4A7C15u;
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15u;
    return (size_t)(mixed >> 32) & (box->slot_count - 1);
}

static inbox_slot *probe(const inbox *box, uint64_t tenant, uint64_t user) {
    for (size_t at = home_of(box, tenant, user);; at = (at + 1) & (box->slot_count - 1)) {
        inbox_slot *slot = &box->slots[at];
        if (!is_used(slot) || (slot->user == user && slot->tenant == tenant)) return slot;
    }
}

static bool grow(inbox *box) {
    inbox_slot *old = box->slots;
    size_t old_count = box->slot_count, count = old_count ? 2 * old_count : 8;
    inbox_slot *slots = calloc(count, sizeof *slots);
    if (!slots) return false;
    box->slots = slots;
    box->slot_count = count;
    for (size_t i = 0; i < old_count; i++)
        if (is_used(&old[i])) *probe(box, old[i].tenant, old[i].user) = old[i];
    free(old);
    return true;
}

void inbox_free(inbox *box) {
    free(box->slots);
    buffer_free(&box->arrivals);
    buffer_free(&box->links);
}

size_t inbox_bytes(const inbox *box) {
    /* Two slots for each user, rather than the table's size, which jumps as it doubles. */
    return 2 * box->user_count * sizeof(inbox_slot) + box->arrivals.len + box->links.len;
}

void inbox_expect(const inbox *box, uint64_t tenant, slice users) {
    for (size_t i = 0; box->slots && i < users.len / 8 && i < PREFETCH_AHEAD; i++)
        __builtin_prefetch(&box->slots[home_of(box, tenant, packed_get(users.at, i))], 1);
}

bool inbox_add(inbox *box, arrival added, uint64_t tenant, slice users) {
    size_t count = users.len / 8;
    if (box->links.len / sizeof(link) + count >= UINT32_MAX ||
        box->arrivals.len / sizeof added + 1 >= UINT32_MAX ||
        !buffer_reserve(&box->links, count * sizeof(link)))
        return false;
    write_bytes(&box->arrivals, (slice){(const uint8_t *)&added, sizeof added});
    if (box->arrivals.failed) return false;
    uint32_t number = (uint32_t)(box->arrivals.len / sizeof added);
    if (added.is_floor || added.seq < box->newest_seq[added.shard]) box->disordered = true;
    else box->newest_seq[added.shard] = added.seq;

    inbox_expect(box, tenant, users);
    for (size_t i = 0; i < count; i++) {
        if (4 * box->user_count >= 3 * box->slot_count && !grow(box)) return false;
        if (i + PREFETCH_AHEAD < count)
            __builtin_prefetch(
                &box->slots[home_of(box, tenant, packed_get(users.at, i + PREFETCH_AHEAD))], 1);
        uint64_t user = packed_get(users.at, i);
        inbox_slot *slot = probe(box, tenant, user);
        link *newest = &slot->newest;
        if (newest->arrivals[0] == number) continue; /* listed twice */
        if (!is_used(slot)) {
            *slot = (inbox_slot){tenant, user, {{0}, 0}};
            box->user_count++;
        } else if (newest->arrivals[LINK_ARRIVALS - 1]) {
            memcpy(box->links.data + box->links.len, newest, sizeof *newest);
            box->links.len += sizeof *newest;
            *newest = (link){{0}, (uint32_t)(box->links.len / sizeof *newest)};
        }
        for (int at = LINK_ARRIVALS - 1; at; at--) newest->arrivals[at] = newest->arrivals[at - 1];
        newest->arrivals[0] = number;
    }
    return true;
}

const inbox_slot *inbox_find(const inbox *box, uint64_t tenant, uint64_t user) {
    const inbox_slot *slot = box->user_count ? probe(box, tenant, user) : NULL;
    return slot && is_used(slot) ? slot : NULL;
}

void inbox_read(const inbox *box, const inbox_slot *slot, uint64_t group, uint64_t after,
                postings *list) {
    for (const link *at = &slot->newest; at; at = older_link(box, at))
        for (int i = 0; i < LINK_ARRIVALS && at->arrivals[i]; i++) {
            const arrival *found = arrival_at(box, at->arrivals[i]);
            if (found->group > group) continue;
            if (found->is_floor) postings_raise_floor(list, found->seq);
            else if (found->seq > after) postings_add(list, found->seq);
            else if (!box->disordered) return;
        }
}

void inbox_warm(const inbox *box, const void *const *slots, size_t count) {
    const link *at[INBOX_WARM_SLOTS];
    for (size_t i = 0; i < count; i++) at[i] = &((const inbox_slot *)slots[i])->newest;
    for (int depth = 0; count && depth < WARM_DEPTH; depth++) {
        size_t going = 0;
        for (size_t i = 0; i < count; i++) {
            __builtin_prefetch(at[going] = older_link(box, at[i]));
            going += at[going] != NULL;
        }
        count = going;
    }
}

slice inbox_key(const inbox *box, const inbox_slot *slot, uint8_t *key) {
    uint32_t shard = arrival_at(box, slot->newest.arrivals[0])->shard;
    return postings_key(key, shard, slot->tenant, slot->user);
}

static slice key_of_slot(const void *box, const void *slot, uint8_t *scratch) {
    return inbox_key(box, slot, scratch);
}

const void **inbox_sorted(const inbox *box) {
    const void **slots = malloc((box->user_count + 1) * sizeof *slots);
    if (!slots) return NULL;
    size_t count = 0;
    for (size_t i = 0; i < box->slot_count; i++)
        if (is_used(&box->slots[i])) slots[count++] = &box->slots[i];
    if (sort_by_key(slots, count, key_of_slot, box)) return slots;
    free(slots);
    return NULL;
}
