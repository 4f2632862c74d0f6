#!lua flags=no-cluster,allow-oom
-- Note which stamps the archive has. It runs on a full server too, which only this can empty.
-- Arguments: the time, then for each message its unit, and its conversation, seq and stamp.
--#include basics
--#include guard

local now = take()

begin_writes()
while more() do
  local key = root .. take() .. '/archived'
  call('ZADD', key, 'NX', now, take())
end
return answer_written(1)
