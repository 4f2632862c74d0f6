#!lua flags=no-writes,no-cluster
-- Arguments: a shard's unit.
-- Returns: the next log offset to project.
--#include basics
--#include guard

return answer(tonumber(call('HGET', root .. take() .. '/projection', 'checkpoint') or 0))
