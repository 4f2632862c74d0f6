/* Turns the blocks that a read lacks into a few reads of files, and decodes what those bring. */
#include <stdlib.h>

#include "cache.h"

enum { NEIGHBOUR_GAP_BYTES = 8 << 10, SPAN_MAX_BYTES = 1 << 20 };

static int in_file_order(const void *a, const void *b) {
    const qim_miss *left = a, *right = b;
    if (left->file_number != right->file_number)
        return left->file_number < right->file_number ? -1 : 1;
    return (left->offset > right->offset) - (left->offset < right->offset);
}

static bool can_reach(const qim_miss *span, const qim_miss *block) {
    uint64_t distance = block->offset - span->offset;
    return span->file_number == block->file_number && distance <= SPAN_MAX_BYTES &&
           distance <= span->len + NEIGHBOUR_GAP_BYTES;
}

void qim_fetch_plan(qim_fetch *fetch, const qim_reply *reply) {
    fetch->block_count = reply->miss_count;
    memcpy(fetch->places, reply->misses, reply->miss_count * sizeof(qim_miss));
    qsort(fetch->places, fetch->block_count, sizeof(qim_miss), in_file_order);
    qim_miss *span = NULL;
    for (size_t i = 0; i < fetch->block_count; i++) {
        const qim_miss *block = &fetch->places[i];
        if (!span || !can_reach(span, block)) *(span = &fetch->spans[fetch->span_count++]) = *block;
        uint64_t len = block->offset - span->offset + block->len;
        if (len > span->len) span->len = len;
        fetch->first_blocks[fetch->span_count] = (uint16_t)(i + 1);
    }
}

int qim_fetch_decode(qim_fetch *fetch, size_t span, const qim_run *run, const uint8_t *data,
                     size_t len) {
    if (span >= fetch->span_count || fetch->is_cached) return QIM_MALFORMED;
    buffer scratch = {0};
    int status = QIM_OK;
    for (size_t i = fetch->first_blocks[span]; i < fetch->first_blocks[span + 1] && !status; i++) {
        qim_miss block = fetch->places[i];
        uint64_t at = block.offset - fetch->spans[span].offset;
        frame_place place = {run->salt, run->file_number, block.offset};
        if (at > len || block.len > len - at) status = QIM_CORRUPT; /* the file is too short */
        else if (!fetch->blocks[i])
            status = block_load((slice){data + at, block.len}, place, &scratch, &fetch->blocks[i]);
        if (status) fetch->failed_offset = block.offset;
    }
    buffer_free(&scratch);
    return status;
}

int qim_fetch_cache(qim_fetch *fetch, qim_cache *cache) {
    for (size_t i = 0; i < fetch->block_count; i++)
        if (!fetch->blocks[i] || fetch->is_cached) return QIM_MALFORMED;
    for (size_t i = 0; i < fetch->block_count; i++)
        fetch->blocks[i] = cache_pin(cache, fetch->blocks[i]);
    fetch->is_cached = 1;
    return QIM_OK;
}

void qim_fetch_release(qim_fetch *fetch) {
    for (size_t i = 0; i < fetch->block_count && !fetch->is_cached; i++) free(fetch->blocks[i]);
    fetch->block_count = fetch->span_count = 0;
}
