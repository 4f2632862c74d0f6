#include "block.h"

#include <stdlib.h>

#include "bloom.h"
#include "rows.h"

static qim_block *allocate(size_t count, size_t data_len, uint8_t **data) {
    size_t bytes = sizeof(qim_block) + count * sizeof(block_entry) + data_len;
    qim_block *block = malloc(bytes);
    if (!block) return NULL;
    *data = (uint8_t *)(block->entries + count);
    *block = (qim_block){.count = (uint32_t)count, .data = {*data, data_len}, .bytes = bytes};
    return block;
}

static int load_filter(slice raw, qim_block **loaded) {
    uint8_t *data;
    if (raw.len % BLOOM_LINE_BYTES) return QIM_CORRUPT;
    if (!(*loaded = allocate(0, raw.len, &data))) return QIM_NO_MEMORY;
    memcpy(data, raw.at, raw.len);
    return QIM_OK;
}

static void add_hints(qim_block *block) {
    size_t last = block->count - 1;
    block->prefix_len = (uint32_t)common_prefix(block_key(block, 0), block_key(block, last));
    for (size_t i = 0; i <= last; i++)
        block->entries[i].hint = key_hint(block_key(block, i), block->prefix_len);
    block->first_hint = block->entries[0].hint;
    uint64_t span = block->entries[last].hint - block->first_hint;
    block->rows_per_hint = span ? (double)last / (double)span : 0;
}

static int load_rows(slice raw, qim_block **loaded) {
    row_reader rows;
    size_t count = 0, data_len = 0;
    for (rows_open(&rows, raw); rows_next(&rows); count++)
        data_len += rows.current.key.len + rows.current.value.len;
    if (rows.in.bad || !count || data_len > 4 * (size_t)FRAME_MAX_BYTES) return QIM_CORRUPT;

    uint8_t *data;
    qim_block *block = *loaded = allocate(count, data_len, &data);
    if (!block) return QIM_NO_MEMORY;
    block_entry *entry = block->entries;
    size_t at = 0;
    for (rows_open(&rows, raw); rows_next(&rows); entry++) {
        const row *next = &rows.current;
        size_t size = next->deleted ? 0 : next->value.len + 1;
        *entry = (block_entry){0, next->stamp, (uint32_t)at, (uint32_t)(size << 8 | next->key.len)};
        memcpy(data + at, next->key.at, next->key.len);
        memcpy(data + at + next->key.len, next->value.at, next->value.len);
        at += next->key.len + next->value.len;
    }
    add_hints(block);
    return QIM_OK;
}

int block_load(slice frame, frame_place place, buffer *scratch, qim_block **loaded) {
    frame_kind kind;
    slice raw;
    int status = frame_read(frame, place, scratch, &kind, &raw);
    if (!status) status = kind == FRAME_FILTER ? load_filter(raw, loaded) : load_rows(raw, loaded);
    if (status) return status;
    (*loaded)->kind = kind;
    (*loaded)->file_number = place.file_number;
    (*loaded)->offset = place.offset;
    return QIM_OK;
}

static bool is_below(const qim_block *block, size_t index, slice key, uint64_t hint) {
    uint64_t own = block->entries[index].hint;
    return own != hint ? own < hint : slice_compare(block_key(block, index), key) < 0;
}

size_t block_seek(const qim_block *block, slice key) {
    slice prefix = {block->data.at, block->prefix_len};
    if (common_prefix(prefix, key) < prefix.len)
        return slice_compare(key, prefix) < 0 ? 0 : block->count;
    uint64_t hint = key_hint(key, prefix.len);
    if (hint < block->first_hint) return 0;

    /* Galloping out from the guess keeps the worst case logarithmic. */
    size_t low = 0, high = block->count, at = block_guess(block, hint);
    if (is_below(block, at, key, hint)) {
        low = at + 1;
        for (size_t step = 1; at + step < high; step *= 2) {
            if (!is_below(block, at + step, key, hint)) high = at + step;
            else low = at + step + 1;
        }
    } else {
        high = at;
        for (size_t step = 1; step <= at - low; step *= 2) {
            if (!is_below(block, at - step, key, hint)) high = at - step;
            else low = at - step + 1;
        }
    }
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (is_below(block, middle, key, hint)) low = middle + 1;
        else high = middle;
    }
    return low;
}
