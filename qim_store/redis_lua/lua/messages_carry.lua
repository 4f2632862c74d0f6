#!lua flags=no-cluster
-- In the server's later runs, have the sequences' floor count from those of another store.
-- Arguments: the highest of them.
--#include basics
--#include guard

local carried = math.max(take_number(), tonumber(call('HGET', META, 'carried') or 0))

begin_writes()
call('HSET', META, 'carried', decimal(carried))
return answer_written(1)
