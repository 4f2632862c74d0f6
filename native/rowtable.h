/* One tree's rows in a memtable: a hash table, threaded by a skip list if the tree is scanned.
 * A key keeps one version for each write, so readers can ignore groups that are not durable. */
#ifndef QIM_ROWTABLE_H
#define QIM_ROWTABLE_H

#include "row.h"

enum { SKIP_LEVELS = 12 };

typedef struct row_version row_version;
typedef struct arena_chunk arena_chunk;

typedef struct row_node {
    row_version *newest;
    struct row_node *previous;
    uint8_t key_len, height;
    struct row_node *next[]; /* `height` of them, then the key */
} row_node;

typedef struct {
    uint64_t hash;
    row_node *node;
} row_slot;

/* What is left of a chunk. */
typedef struct {
    uint8_t *at;
    size_t len;
} arena_space;

typedef struct {
    bool ordered;
    size_t count, bytes;
    row_slot *slots;
    size_t slot_count;
    row_node *first[SKIP_LEVELS], *last[SKIP_LEVELS];
    arena_chunk *chunks;
    /* A search passes mostly tall nodes, and misses the cache less if those lie together. */
    arena_space for_tall_nodes, for_the_rest;
} rowtable;

void rowtable_free(rowtable *table);
bool rowtable_put(rowtable *table, const row *added, uint64_t group);
const row_node *rowtable_find(const rowtable *table, slice key, uint64_t hash);
/* For ordered tables: the first node at or above the key, and the last one below it. */
const row_node *rowtable_at_least(const rowtable *table, slice key);
const row_node *rowtable_below(const rowtable *table, slice key);
/* Every node in key order, in an array for the caller to free. NULL if memory ran out. */
const void **rowtable_sorted(const rowtable *table);
/* False if the node has no version in the groups through `group`. */
bool node_read(const row_node *node, uint64_t group, row *found);

/* These two start loading what a put or a find, and a read, will touch. */
static inline void rowtable_expect(const rowtable *table, uint64_t hash) {
    if (table->slots) __builtin_prefetch(&table->slots[hash & (table->slot_count - 1)]);
}

static inline void node_expect(const row_node *node) { __builtin_prefetch(node->newest); }

static inline slice node_key(const row_node *node) {
    return (slice){(const uint8_t *)(node->next + node->height), node->key_len};
}

#endif
