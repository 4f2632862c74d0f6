#!lua flags=no-writes,no-cluster
-- Some of the keys of mailboxes' tags. Each shard has one for each tenant, and nothing lists them.
-- Arguments: a cursor (0 at first), and about how many of the server's keys to look at.
-- Returns: the next cursor (0 at the end), and the keys without the store's prefix.
--#include basics
--#include guard

local reply = call('SCAN', take(), 'MATCH', root .. 's*/tags/*', 'COUNT', take())

local keys = {}
for _, key in ipairs(reply[2]) do
  -- Another key may have a user id that spells the pattern.
  keys[#keys + 1] = string.match(sub(key, #root + 1), '^s%d+/tags/%d+$')
end
return answer({reply[1], keys})
