/* A memtable holds every tree's recent writes, and is filled by applying logged operations. */
#ifndef QIM_MEMTABLE_H
#define QIM_MEMTABLE_H

#include "engine.h"
#include "inbox.h"
#include "rowtable.h"

struct qim_memtable {
    inbox postings;
    rowtable trees[QIM_TREE_COUNT]; /* that of QIM_POSTINGS stays empty */
    uint64_t hidden_bytes[QIM_TREE_COUNT];
    buffer scratch;
};

typedef struct {
    slice dispatch_id, digest, users, payload;
    uint64_t log_offset, tenant;
} delivery;

/* One item of a QIM_OP_DELIVER. */
delivery unpack_delivery(reader *in);

#endif
