#include "rowtable.h"

#include <stdlib.h>

#include "sort.h"

enum { CHUNK_BYTES = 64 << 10 };

struct row_version {
    row_version *older;
    uint64_t group, stamp;
    uint32_t len;
    bool deleted;
    uint8_t value[];
};

struct arena_chunk {
    arena_chunk *older;
    uint64_t data[];
};

static void *allocate(rowtable *table, arena_space *space, size_t size) {
    size = (size + 7) & ~(size_t)7;
    table->bytes += size;
    if (size > space->len) {
        bool alone = size > CHUNK_BYTES / 8; /* so that a chunk's wasted end stays small */
        arena_chunk *chunk = malloc(sizeof *chunk + (alone ? size : CHUNK_BYTES));
        if (!chunk) return NULL;
        chunk->older = table->chunks;
        table->chunks = chunk;
        if (alone) return chunk->data;
        *space = (arena_space){(uint8_t *)chunk->data, CHUNK_BYTES};
    }
    void *taken = space->at;
    space->at += size;
    space->len -= size;
    return taken;
}

void rowtable_free(rowtable *table) {
    for (arena_chunk *chunk = table->chunks, *older; chunk; chunk = older) {
        older = chunk->older;
        free(chunk);
    }
    free(table->slots);
}

/* The key's slot, or the empty one where it belongs. The table is never over half full. */
static row_slot *probe(const rowtable *table, slice key, uint64_t hash) {
    for (size_t at = (size_t)hash;; at++) {
        row_slot *slot = &table->slots[at & (table->slot_count - 1)];
        if (!slot->node || (slot->hash == hash && slice_equal(node_key(slot->node), key)))
            return slot;
    }
}

static bool grow(rowtable *table) {
    size_t count = table->slot_count ? 2 * table->slot_count : 8;
    row_slot *slots = calloc(count, sizeof *slots);
    if (!slots) return false;
    for (size_t i = 0; i < table->slot_count; i++) {
        if (!table->slots[i].node) continue;
        size_t at = (size_t)table->slots[i].hash;
        while (slots[at & (count - 1)].node) at++;
        slots[at & (count - 1)] = table->slots[i];
    }
    free(table->slots);
    table->bytes += (count - table->slot_count) * sizeof *slots;
    table->slots = slots;
    table->slot_count = count;
    return true;
}

/* Keys are short, so this is faster than a call of memcmp. */
static inline bool is_below(const row_node *node, slice key) {
    slice own = node_key(node);
    size_t shorter = own.len < key.len ? own.len : key.len, at = 0;
    for (; at + 8 <= shorter; at += 8)
        if (load_u64(own.at + at) != load_u64(key.at + at))
            return load_be64(own.at + at) < load_be64(key.at + at);
    for (; at < shorter; at++)
        if (own.at[at] != key.at[at]) return own.at[at] < key.at[at];
    return own.len < key.len;
}

/* At each level, the last node below the key, or NULL. */
static void find_before(const rowtable *table, slice key, row_node **before) {
    if (!table->last[0] || is_below(table->last[0], key)) {
        memcpy(before, table->last, sizeof table->last);
        return;
    }
    row_node *at = NULL, *above = NULL;
    for (int level = SKIP_LEVELS - 1; level >= 0; level--) {
        row_node *next = at ? at->next[level] : table->first[level];
        while (next && next != above && is_below(next, key)) {
            at = next;
            /* The search goes either along or down from here, so load both ways at once. */
            if (level) __builtin_prefetch(at->next[level - 1]);
            next = at->next[level];
        }
        above = next;
        before[level] = at;
    }
}

/* Most keys end in a counter, so the node before is often that of the last count, if any. */
static row_node *guess_before(const rowtable *table, slice key) {
    uint8_t space[KEY_MAX_BYTES];
    memcpy(space, key.at, key.len);
    if (!space[key.len - 1]--) return NULL;
    slice earlier = {space, key.len};
    row_node *found = probe(table, earlier, hash_bytes(earlier))->node;
    bool adjacent = found && (!found->next[0] || !is_below(found->next[0], key));
    return adjacent ? found : NULL;
}

static void link_in(rowtable *table, row_node *node) {
    row_node *before[SKIP_LEVELS];
    if (node->height > 2 || !(before[0] = guess_before(table, node_key(node)))) {
        find_before(table, node_key(node), before);
    } else if (node->height == 2) { /* one node in four reaches that level, so this is short */
        before[1] = before[0];
        while (before[1] && before[1]->height < 2) before[1] = before[1]->previous;
    }
    for (int level = 0; level < node->height; level++) {
        row_node **link = before[level] ? &before[level]->next[level] : &table->first[level];
        node->next[level] = *link;
        *link = node;
        if (!node->next[level]) table->last[level] = node;
    }
    node->previous = before[0];
    if (node->next[0]) node->next[0]->previous = node;
}

static row_node *new_node(rowtable *table, slice key, uint64_t hash) {
    uint8_t height = table->ordered;
    for (hash >>= 32; height && height < SKIP_LEVELS && !(hash & 3); hash >>= 2) height++;
    arena_space *space = height > 1 ? &table->for_tall_nodes : &table->for_the_rest;
    row_node *node = allocate(table, space, sizeof *node + height * sizeof node + key.len);
    if (!node) return NULL;
    node->newest = NULL;
    node->key_len = (uint8_t)key.len;
    node->height = height;
    memcpy(node->next + height, key.at, key.len);
    if (height) link_in(table, node);
    table->count++;
    return node;
}

bool rowtable_put(rowtable *table, const row *added, uint64_t group) {
    if (2 * table->count >= table->slot_count && !grow(table)) return false;
    uint64_t hash = hash_bytes(added->key);
    row_slot *slot = probe(table, added->key, hash);
    if (!slot->node) *slot = (row_slot){hash, new_node(table, added->key, hash)};
    if (!slot->node) return false;
    row_version *version =
        allocate(table, &table->for_the_rest, sizeof *version + added->value.len);
    if (!version) return false;
    version->older = slot->node->newest;
    version->group = group;
    version->stamp = added->stamp;
    version->len = (uint32_t)added->value.len;
    version->deleted = added->deleted;
    if (added->value.len) memcpy(version->value, added->value.at, added->value.len);
    slot->node->newest = version;
    return true;
}

const row_node *rowtable_find(const rowtable *table, slice key, uint64_t hash) {
    return table->count ? probe(table, key, hash)->node : NULL;
}

const row_node *rowtable_below(const rowtable *table, slice key) {
    row_node *before[SKIP_LEVELS];
    find_before(table, key, before);
    return before[0];
}

const row_node *rowtable_at_least(const rowtable *table, slice key) {
    const row_node *below = rowtable_below(table, key);
    return below ? below->next[0] : table->first[0];
}

static slice key_of_node(const void *context, const void *item, uint8_t *scratch) {
    (void)context, (void)scratch;
    return node_key(item);
}

const void **rowtable_sorted(const rowtable *table) {
    const void **nodes = malloc((table->count + 1) * sizeof *nodes);
    if (!nodes) return NULL;
    size_t count = 0;
    if (table->ordered) {
        /* Each step waits for memory, so a walk from both ends takes half the time. */
        const row_node *low = table->first[0], *high = table->last[0];
        for (; 2 * count < table->count; count++, low = low->next[0], high = high->previous) {
            nodes[count] = low;
            nodes[table->count - 1 - count] = high;
        }
        return nodes;
    }
    for (size_t i = 0; i < table->slot_count; i++)
        if (table->slots[i].node) nodes[count++] = table->slots[i].node;
    if (sort_by_key(nodes, count, key_of_node, NULL)) return nodes;
    free(nodes);
    return NULL;
}

bool node_read(const row_node *node, uint64_t group, row *found) {
    const row_version *version = node->newest;
    while (version && version->group > group) version = version->older;
    if (!version) return false;
    slice value = {version->value, version->len};
    *found = (row){node_key(node), value, version->stamp, version->deleted};
    return true;
}
