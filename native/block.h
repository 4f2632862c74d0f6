/* A frame in memory: checked, unpacked, and laid out for searching. */
#ifndef QIM_BLOCK_H
#define QIM_BLOCK_H

#include "engine.h"
#include "frame.h"
#include "row.h"

typedef struct {
    uint64_t hint, stamp;
    uint32_t at;    /* of the key, which the value follows */
    uint32_t sizes; /* (value length + 1, or 0 for a tombstone) << 8 | key length */
} block_entry;

struct qim_block {
    uint64_t file_number, offset;
    qim_block *same_bucket;
    uint32_t count, prefix_len; /* every key shares a prefix, and hints start after it */
    uint64_t first_hint;
    double rows_per_hint;
    slice data; /* the keys and values, or a filter's bits */
    frame_kind kind;
    bool used;
    uint32_t pins;
    qim_block *newer;
    size_t bytes;
    block_entry entries[];
};

/* Returns a QIM_ code. The caller frees the block. */
int block_load(slice frame, frame_place place, buffer *scratch, qim_block **loaded);
/* The index of the first row at or above the key: `count` if there is none. */
size_t block_seek(const qim_block *block, slice key);

/* Sequences and hashes are spread evenly, so a guess by proportion usually lands on the row. */
static inline size_t block_guess(const qim_block *block, uint64_t hint) {
    double guess = (double)(hint - block->first_hint) * block->rows_per_hint + 0.5;
    return guess < (double)block->count ? (size_t)guess : block->count - 1;
}

static inline slice block_key(const qim_block *block, size_t index) {
    return (slice){block->data.at + block->entries[index].at, block->entries[index].sizes & 0xFF};
}

static inline row block_row(const qim_block *block, size_t index) {
    slice key = block_key(block, index);
    size_t size = block->entries[index].sizes >> 8;
    return (row){key, {key.at + key.len, size ? size - 1 : 0}, block->entries[index].stamp, !size};
}

#endif
