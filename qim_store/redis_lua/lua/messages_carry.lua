#!lua flags=no-cluster
-- Have the floor of the server's next run start from sequences that another store gave out.
-- Arguments: the highest of them.
--#include basics
--#include guard

begin_writes()
call('HSET', META, 'carried', take())
return answer_written(1)
