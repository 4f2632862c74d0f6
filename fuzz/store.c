#include "store.h"

enum { MAX_PINS = 1 << 14, MAX_SOURCE_FILES = sizeof(sources){0}.files / sizeof(run_file *) };

store *store_new(size_t cache_bytes) {
    store *disk = calloc(1, sizeof *disk);
    while (CORE((disk->cache = qim_cache_new(cache_bytes)) ? QIM_OK : QIM_NO_MEMORY)) continue;
    return disk;
}

void store_free(store *disk) {
    for (size_t i = 0; i < disk->file_count; i++) {
        qim_run_free(disk->files[i].run);
        buffer_free(&disk->files[i].bytes);
    }
    qim_reply_release(&disk->reply);
    qim_cache_free(disk->cache);
    free(disk);
}

run_file *store_create(store *disk) {
    CHECK(disk->file_count < MAX_FILES);
    run_file *file = &disk->files[disk->file_count++];
    file->number = disk->file_count;
    return file;
}

/* Short at the end of the file, as a real read is. */
static slice read_file(const run_file *file, uint64_t offset, uint64_t len) {
    if (offset >= file->bytes.len) return (slice){NULL, 0};
    size_t left = file->bytes.len - offset;
    return (slice){file->bytes.data + offset, len < left ? len : left};
}

int64_t store_open(run_file *file) {
    slice top = read_file(file, file->top_offset, UINT64_MAX);
    uint8_t *copy = exact_copy(top);
    int64_t status =
        CORE(qim_run_open(SALT, file->number, file->top_offset, copy, top.len, &file->run));
    CHECK(status == QIM_OK || status == QIM_CORRUPT || status == QIM_NO_MEMORY);
    free(copy);
    return status;
}

static int64_t run_merge(qim_merge *merge, sources from, size_t feed_bytes, run_file *into) {
    struct {
        const run_file *file;
        size_t fed;
    } inputs[1 + MAX_SOURCE_FILES] = {0};
    size_t count = from.table != NULL;
    int64_t result = from.table ? CORE(qim_merge_add_memtable(merge, from.table)) : QIM_OK;
    for (size_t i = 0; i < MAX_SOURCE_FILES && !result; i++) {
        const run_file *file = from.files[i];
        if (!file || !file->bytes.len) continue;
        inputs[count++].file = file;
        result = CORE(qim_merge_add_run(merge, file->number, file->bytes.len));
    }
    qim_merge_status status = {0};
    while (result >= 0 && result != QIM_MERGE_DONE) {
        result = CORE(qim_merge_step(merge, &status));
        if (result == QIM_MERGE_HUNGRY || result == QIM_CORRUPT)
            CHECK(status.source < count && inputs[status.source].file);
        if (result == QIM_MERGE_HUNGRY) {
            slice next =
                read_file(inputs[status.source].file, inputs[status.source].fed, feed_bytes);
            CHECK(next.len);
            inputs[status.source].fed += next.len;
            result = CORE(qim_merge_feed(merge, status.source, next.at, next.len));
        } else if (result > 0) write_bytes(&into->bytes, (slice){status.output, status.output_len});
    }
    if (result < 0) return result;
    CHECK(status.sample_count <= QIM_MAX_SAMPLES && !status.rows == !into->bytes.len);
    into->top_offset = status.top_offset;
    return QIM_OK;
}

int64_t store_merge(qim_merge_settings settings, sources from, size_t feed_bytes, run_file *into) {
    settings.salt = SALT;
    settings.file_number = into->number;
    qim_merge *merge;
    int64_t status = CORE((merge = qim_merge_new(&settings)) ? QIM_OK : QIM_NO_MEMORY);
    if (!status) status = run_merge(merge, from, feed_bytes, into);
    qim_merge_free(merge);
    CHECK(status == QIM_OK || status == QIM_CORRUPT || status == QIM_NO_MEMORY);
    if (!status && into->bytes.len) CHECK((status = store_open(into)) != QIM_CORRUPT);
    return status;
}

static qim_view view_of(const store *disk, int tree, sources *from, qim_run **runs) {
    qim_view view = {tree, disk->cache, from->table != NULL, &from->table, 0, runs};
    for (size_t i = 0; i < MAX_SOURCE_FILES; i++)
        if (from->files[i] && from->files[i]->run) runs[view.run_count++] = from->files[i]->run;
    return view;
}

static int64_t attempt(store *disk, sources from, query asked) {
    qim_run *runs[MAX_SOURCE_FILES], *payload_runs[MAX_SOURCE_FILES];
    qim_run *message_runs[MAX_SOURCE_FILES];
    qim_view view = view_of(disk, asked.tree, &from, runs);
    qim_view payloads = view_of(disk, QIM_PAYLOADS, &asked.payloads, payload_runs);
    qim_view messages = view_of(disk, QIM_MESSAGES, &asked.messages, message_runs);
    qim_reply *reply = &disk->reply;
    slice request = asked.request;
    switch (asked.kind) {
    case GET: return qim_get(&view, reply, asked.group, request.at, request.len);
    case SCAN:
        return qim_scan(&view, reply, asked.group, request.at, request.len, asked.limit,
                        asked.backward, asked.want_keys);
    case PAGE:
        return qim_page(&view, reply, asked.group, &payloads, asked.shard, asked.tenant, asked.user,
                        asked.after, asked.through, asked.horizon, asked.cap, asked.limit,
                        asked.max_bytes);
    case JOINED_PAGE:
        /* The store polls first, and that must leave nothing behind. */
        qim_poll(&view, reply, asked.group, 1, asked.tenant, asked.user, (uint64_t)asked.after);
        return qim_joined_page(&view, reply, asked.group, &payloads, &messages, asked.shard,
                               asked.tenant, asked.user, asked.after, asked.through, asked.horizon,
                               asked.cap, asked.limit, asked.max_bytes);
    case FLOOR:
        return qim_floor(&view, reply, asked.group, asked.shard, asked.tenant, asked.user,
                         asked.horizon, asked.cap);
    default:
        return qim_check_fresh(&view, reply, asked.group, request.at, request.len, asked.shards);
    }
}

static int64_t decode_span(store *disk, qim_fetch *fetch, size_t index) {
    qim_miss span = fetch->spans[index];
    CHECK(span.file_number - 1 < disk->file_count);
    const run_file *file = &disk->files[span.file_number - 1];
    slice data = read_file(file, span.offset, span.len);
    uint8_t *copy = exact_copy(data);
    int64_t status = CORE(qim_fetch_decode(fetch, index, file->run, copy, data.len));
    free(copy);
    return status;
}

/* Adds the blocks that the last read lacked to the cache, and to `pinned`. */
static int64_t load_blocks(store *disk, qim_block **pinned, size_t *pin_count) {
    qim_fetch fetch = {0};
    int64_t status = QIM_OK;
    qim_fetch_plan(&fetch, &disk->reply);
    for (size_t i = 0; i < fetch.span_count && !status; i++) status = decode_span(disk, &fetch, i);
    if (!status) {
        CHECK(qim_fetch_cache(&fetch, disk->cache) == QIM_OK);
        for (size_t i = 0; i < fetch.block_count; i++) pinned[(*pin_count)++] = fetch.blocks[i];
    }
    qim_fetch_release(&fetch);
    return status;
}

answer store_read(store *disk, sources from, const query *asked) {
    static qim_block *pinned[MAX_PINS];
    size_t pin_count = 0;
    query exact = *asked;
    uint8_t *request = exact_copy(asked->request);
    exact.request.at = request;
    int64_t result;
    while ((result = CORE(attempt(disk, from, exact))) == QIM_MISS) {
        /* Every round loads a new block, so only a read that never ends runs out of pins. */
        CHECK(disk->reply.miss_count && pin_count + disk->reply.miss_count <= MAX_PINS);
        if ((result = load_blocks(disk, pinned, &pin_count))) break;
    }
    answer given = {.status = result < 0 ? result : QIM_OK};
    if (result == QIM_EXPIRED) given.floor = disk->reply.floor;
    if (result > 0) write_bytes(&given.data, (slice){disk->reply.data, (size_t)result});
    qim_cache_unpin(disk->cache, pinned, pin_count);
    free(request);
    return given;
}
