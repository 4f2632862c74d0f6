#include "source.h"

#include <stdlib.h>

enum { NODES_AHEAD = 8 };

int source_from_memtable(source *from, const qim_memtable *table, int tree) {
    *from = (source){.spent = true, .table = table, .tree = tree};
    from->item_count = qim_memtable_keys(table, tree);
    from->items = tree == QIM_POSTINGS ? inbox_sorted(&table->postings)
                                       : rowtable_sorted(&table->trees[tree]);
    return from->items ? QIM_OK : QIM_NO_MEMORY;
}

void source_from_run(source *from, uint64_t salt, uint64_t file_number, uint64_t size) {
    *from = (source){.spent = true, .place = {salt, file_number, 0}, .size = size};
}

void source_free(source *from) {
    free(from->items);
    buffer_free(&from->input);
    buffer_free(&from->scratch);
}

int source_feed(source *from, slice data) {
    buffer *input = &from->input;
    input->len -= from->consumed;
    if (from->consumed) memmove(input->data, input->data + from->consumed, input->len);
    from->consumed = 0;
    write_bytes(input, data);
    return input->failed ? QIM_NO_MEMORY : QIM_OK;
}

/* In key order the items lie all over memory, so each would be a wait. */
static void look_ahead(const source *from) {
    size_t left = from->item_count - from->next_item;
    const void *const *items = from->items + from->next_item;
    if (from->tree != QIM_POSTINGS) {
        if (left > 2 * NODES_AHEAD) __builtin_prefetch(items[2 * NODES_AHEAD]);
        if (left > NODES_AHEAD) node_expect(items[NODES_AHEAD]);
    } else if (from->next_item % INBOX_WARM_SLOTS == 0) {
        size_t count = left < INBOX_WARM_SLOTS ? left : INBOX_WARM_SLOTS;
        inbox_warm(&from->table->postings, items, count);
    }
}

static void advance_in_memtable(source *from) {
    while (from->next_item < from->item_count) {
        look_ahead(from);
        const void *item = from->items[from->next_item++];
        if (from->tree == QIM_POSTINGS) {
            from->current.key = inbox_key(&from->table->postings, item, from->key);
            return;
        }
        if (node_read(item, UINT64_MAX, &from->current)) return;
    }
    from->ended = true;
}

/* A reader checks order only within its block, and a key out of order would spoil the output. */
static int open_rows(source *from, slice raw) {
    row_reader ahead;
    rows_open(&ahead, raw);
    if (rows_next(&ahead) && slice_compare(ahead.current.key, from->rows.current.key) <= 0)
        return QIM_CORRUPT;
    rows_open(&from->rows, raw);
    return QIM_OK;
}

/* Every frame is checked, though only data frames are used. */
static int next_frame(source *from) {
    uint64_t left = from->size - from->place.offset;
    size_t held = from->input.len - from->consumed;
    if (left < FRAME_HEADER_BYTES) return QIM_CORRUPT;
    if (held < FRAME_HEADER_BYTES) return QIM_MERGE_HUNGRY;
    slice frame = {from->input.data + from->consumed, 0}, raw;
    frame.len = frame_length(frame.at);
    if (!frame.len || frame.len > left) return QIM_CORRUPT;
    if (held < frame.len) return QIM_MERGE_HUNGRY;
    frame_kind kind;
    int status = frame_read(frame, from->place, &from->scratch, &kind, &raw);
    if (status) return status;
    from->consumed += frame.len;
    from->place.offset += frame.len;
    from->ended = kind == FRAME_TOP;
    if (from->ended != (from->place.offset == from->size)) return QIM_CORRUPT;
    return kind == FRAME_DATA ? open_rows(from, raw) : QIM_OK;
}

int source_advance(source *from) {
    if (from->table) advance_in_memtable(from);
    else {
        while (!from->ended && !rows_next(&from->rows)) {
            int status = from->rows.in.bad ? QIM_CORRUPT : next_frame(from);
            if (status) return status;
        }
        from->current = from->rows.current;
    }
    from->spent = false;
    return QIM_OK;
}

bool source_postings(const source *from, postings *list) {
    if (!from->table) return postings_decode(list, &from->current, 0, SIZE_MAX);
    inbox_read(&from->table->postings, from->items[from->next_item - 1], UINT64_MAX, 0, list);
    return true;
}
