#!lua flags=no-cluster
-- Have the floors of the server's later runs count from sequences that another store gave out.
-- Arguments: the highest of them.
--#include basics
--#include guard

local carried = math.max(take_number(), tonumber(call('HGET', META, 'carried') or 0))

begin_writes()
call('HSET', META, 'carried', decimal(carried))
return answer_written(1)
