#!lua flags=no-writes,no-cluster
-- Arguments: 1 to include large bodies, then each message's unit, conversation and seq.
-- Returns: for each its record, or nil.
--#include basics
--#include guard
--#include conversation

local bodies = take() == '1'

local records = {}
while more() do
  local chat = {bucket = root .. take() .. '/'}
  chat.name = take()
  local seq = take()
  local record = bodies and call('HGET', key_of(chat, 'large'), seq)
  records[#records + 1] = record or call('ZRANGEBYSCORE', key_of(chat, 'messages'), seq, seq)[1]
    or false
end
return answer(records)
