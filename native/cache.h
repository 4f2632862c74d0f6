/* The block cache, and the runs whose blocks it holds. Only unpinning evicts, so a
 * block that a read has found stays put until that read returns. */
#ifndef QIM_CACHE_H
#define QIM_CACHE_H

#include "block.h"

struct qim_run {
    uint64_t salt, file_number;
    qim_block *top;
};

const qim_block *cache_find(qim_cache *cache, uint64_t file_number, uint64_t offset);
/* Takes over the block, and returns it pinned, or the copy that another read has added first. */
qim_block *cache_pin(qim_cache *cache, qim_block *block);

#endif
