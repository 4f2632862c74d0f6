#!lua flags=no-cluster
-- Store one chunk of a begun dispatch, and its progress. Chunks may come in any order.
-- Arguments: the change (see shard.lua), the cap, the bucket's header, the tenant, the dispatch's
-- id, progress, ref and payload, and packed users with no repeats.
-- Returns: 1, or 0 if nothing was written because the shard has changed.
--#include basics
--#include guard
--#include hashes
--#include positions
--#include shard
--#include mailbox
--#include retention
--#include delivery

local shard, cap, header = take_change(), take_number(), take()
if not shard then return answer(0) end
local batch = open_batch(shard, take(), header)
local name, progress, ref, payload, users = take(), take(), take(), take(), take()
local place = position(batch.epoch .. ref)

-- For a user who has a later entry already.
local function insert(box)
  local buckets, at = box.buckets, 1
  while buckets[at] and buckets[at].number < batch.bucket.number do at = at + 1 end
  local bucket = buckets[at]
  if not bucket or not below(box.floor, place) then return end
  if bucket.number > batch.bucket.number then
    bucket = bucket_of(batch.keys, header)
    bucket.key, bucket.last, bucket.count = bucket.prefix .. box.user, place[2], 1
    table.insert(buckets, at, bucket)
    call('SET', bucket.key, ref)
    expire_with(bucket, bucket.key)
  elseif is_whole(bucket) then
    local count = count_through(bucket, place)
    if count > 0 and entry(bucket, count)[2] == place[2] then return end
    local later = call('GETRANGE', bucket.key, count * REF_BYTES, -1)
    call('SETRANGE', bucket.key, count * REF_BYTES, ref .. later)
    bucket.last, bucket.count = math.max(bucket.last, place[2]), bucket.count + 1
  else
    box.lost = higher(box.lost, place)
  end
  save_mailbox(box)
end

begin_writes()
store_payloads(batch.bucket, {ref, payload})
for at = 1, #users, 8 do
  local user = sub(users, at, at + 7)
  local newest = call('HGET', batch.keys.newest, user)
  if not newest or below(position(newest), place) then
    add_entries(batch, ref, user)
  else
    insert(open_mailbox(batch.keys, user, newest))
  end
end
close_batch(batch, cap)
call('HSET', shard.progress, name, progress)
save_change(shard)
return answer_written(1)
