/* The settings at the start of an input to the engine's fuzzers. seeds.py writes this layout. */
#ifndef FUZZ_PLAN_H
#define FUZZ_PLAN_H

#include "store.h"

enum { PLAN_PARTITIONS = 4 };

typedef struct {
    int tree;
    bool unsealed, sweeps;
    size_t cache_bytes, feed_bytes;
    uint64_t thresholds[PLAN_PARTITIONS];
    qim_merge_settings merge; /* with no tree, thresholds or `in_use` yet */
    query read;               /* with no kind, tree or subject yet */
} plan;

/* Also chooses the allocation that fails. */
static inline plan take_plan(reader *in) {
    plan chosen = {.tree = (int)(take_number(in, 1) % QIM_TREE_COUNT)};
    uint64_t flags = take_number(in, 1);
    chosen.unsealed = (flags & 0x0F) == 0x0F; /* rare, since little gets past a checksum */
    chosen.sweeps = flags & 0x10;
    chosen.merge.keep_tombstones = flags & 0x20;
    chosen.read.want_keys = flags & 0x40;
    fail_allocation(take_number(in, 2));
    chosen.cache_bytes = 256 * take_number(in, 1);
    chosen.feed_bytes = 13 + 16 * take_number(in, 1);
    chosen.merge.block_size = 64 + 4 * take_number(in, 1);
    chosen.merge.cap = chosen.read.cap = 1 + take_number(in, 1);
    chosen.read.limit = 1 + take_number(in, 1);
    chosen.read.shards = 1u << take_number(in, 1) % 11;
    chosen.read.max_bytes = take_number(in, 2);
    chosen.read.after = (int64_t)take_number(in, 8);
    chosen.read.through = take_number(in, 8);
    chosen.read.horizon = take_number(in, 8);
    chosen.read.group = UINT64_MAX;
    for (size_t i = 0; i < PLAN_PARTITIONS; i++) chosen.thresholds[i] = chosen.read.horizon;
    return chosen;
}

#endif
