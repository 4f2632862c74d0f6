/* One input of a merge: a frozen memtable's tree, or a run that is fed in from start to end. */
#ifndef QIM_SOURCE_H
#define QIM_SOURCE_H

#include "frame.h"
#include "memtable.h"
#include "rows.h"

typedef struct {
    row current;
    bool spent; /* `current` was used, so the next must be found */
    bool ended;

    const qim_memtable *table; /* NULL for a run */
    int tree;
    const void **items;
    size_t item_count, next_item;
    uint8_t key[POSTINGS_KEY_BYTES];

    frame_place place; /* of the next frame */
    uint64_t size;
    buffer input, scratch;
    size_t consumed;
    row_reader rows;
} source;

int source_from_memtable(source *from, const qim_memtable *table, int tree);
void source_from_run(source *from, uint64_t salt, uint64_t file_number, uint64_t size);
void source_free(source *from);
/* Only while it is hungry: the last row read may point into the input. */
int source_feed(source *from, slice data);
/* Returns QIM_OK, QIM_MERGE_HUNGRY or an error. */
int source_advance(source *from);
/* Adds the current row's postings to the list. False if they are malformed. */
bool source_postings(const source *from, postings *list);

#endif
