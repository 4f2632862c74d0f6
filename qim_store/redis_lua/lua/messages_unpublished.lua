#!lua flags=no-writes,no-cluster
-- Arguments: a limit, then the units to look in.
-- Returns: events that are not confirmed, each conversation's from its oldest.
--#include basics
--#include guard
--#include conversation

local limit = take_number()

local events = {}
while more() and #events < limit do
  local bucket = root .. take() .. '/'
  for _, name in ipairs(call('SRANDMEMBER', bucket .. 'waiting', limit - #events)) do
    if #events == limit then break end
    local key = key_of({bucket = bucket, name = name}, 'unpublished')
    for _, event in ipairs(call('ZRANGE', key, 0, limit - #events - 1)) do
      events[#events + 1] = event
    end
  end
end
return answer(events)
