#include "cache.h"

#include <stdlib.h>

/* Blocks queue from oldest to newest, and one that was used gets a second turn. */
struct qim_cache {
    size_t capacity, bytes, count, bucket_count;
    qim_block **buckets;
    qim_block *oldest, *newest;
};

int qim_run_open(uint64_t salt, uint64_t file_number, uint64_t top_offset, const uint8_t *top,
                 size_t len, qim_run **run) {
    buffer scratch = {0};
    qim_block *block = NULL;
    frame_place place = {salt, file_number, top_offset};
    int status = block_load((slice){top, len}, place, &scratch, &block);
    buffer_free(&scratch);
    if (!status && block->kind != FRAME_TOP) status = QIM_CORRUPT;
    if (!status && !(*run = malloc(sizeof **run))) status = QIM_NO_MEMORY;
    if (status) free(block);
    else **run = (qim_run){salt, file_number, block};
    return status;
}

void qim_run_free(qim_run *run) {
    if (run) free(run->top);
    free(run);
}

int qim_run_verify(const qim_run *run, uint64_t offset, const uint8_t *data, size_t len,
                   size_t *good) {
    buffer scratch = {0};
    int status = QIM_OK;
    for (*good = 0; !status && len - *good >= FRAME_HEADER_BYTES;) {
        slice frame = {data + *good, frame_length(data + *good)};
        if (frame.len > len - *good) break;
        frame_place place = {run->salt, run->file_number, offset + *good};
        qim_block *block = NULL;
        if (!(status = block_load(frame, place, &scratch, &block))) *good += frame.len;
        free(block);
    }
    buffer_free(&scratch);
    return status;
}

qim_cache *qim_cache_new(size_t capacity) {
    size_t bucket_count = 64;
    while (bucket_count < capacity / 2048) bucket_count *= 2;
    qim_cache *cache = malloc(sizeof *cache);
    qim_block **buckets = calloc(bucket_count, sizeof *buckets);
    if (cache && buckets) {
        *cache =
            (qim_cache){.capacity = capacity, .bucket_count = bucket_count, .buckets = buckets};
        return cache;
    }
    free(cache);
    free(buckets);
    return NULL;
}

void qim_cache_free(qim_cache *cache) {
    if (!cache) return;
    for (qim_block *block = cache->oldest, *newer; block; block = newer) {
        newer = block->newer;
        free(block);
    }
    free(cache->buckets);
    free(cache);
}

size_t qim_cache_bytes(const qim_cache *cache) { return cache->bytes; }

/* The link that points at the block, or the null one at the end of its bucket. */
static qim_block **locate(const qim_cache *cache, uint64_t file_number, uint64_t offset) {
    uint64_t mixed = (offset + (file_number << 36)) * 0x9E3779B97F4A7C15u;
    qim_block **link = &cache->buckets[(size_t)(mixed >> 36) & (cache->bucket_count - 1)];
    while (*link && ((*link)->offset != offset || (*link)->file_number != file_number))
        link = &(*link)->same_bucket;
    return link;
}

const qim_block *cache_find(qim_cache *cache, uint64_t file_number, uint64_t offset) {
    qim_block *block = *locate(cache, file_number, offset);
    if (block) block->used = true;
    return block;
}

static void enqueue(qim_cache *cache, qim_block *block) {
    block->newer = NULL;
    *(cache->oldest ? &cache->newest->newer : &cache->oldest) = block;
    cache->newest = block;
}

static void evict(qim_cache *cache) {
    for (size_t turns = 2 * cache->count; turns && cache->bytes > cache->capacity; turns--) {
        qim_block *block = cache->oldest;
        cache->oldest = block->newer;
        if (block->used || block->pins) {
            block->used = false;
            enqueue(cache, block);
            continue;
        }
        *locate(cache, block->file_number, block->offset) = block->same_bucket;
        cache->bytes -= block->bytes;
        cache->count--;
        free(block);
    }
}

qim_block *cache_pin(qim_cache *cache, qim_block *block) {
    qim_block **link = locate(cache, block->file_number, block->offset);
    if (*link) free(block);
    else {
        enqueue(cache, *link = block);
        cache->bytes += block->bytes;
        cache->count++;
    }
    (*link)->pins++;
    return *link;
}

void qim_cache_unpin(qim_cache *cache, qim_block **pinned, size_t count) {
    for (size_t i = 0; i < count; i++) pinned[i]->pins--;
    evict(cache);
}
