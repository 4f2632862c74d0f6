-- One user's mailbox: ascending refs, in a string for each time bucket. A bucket's log offsets
-- share their high 3 bytes, and a ref is the low 3.
--
-- The last few refs wait in the user's tail, a hash field, since one command can write hundreds
-- of those. A tail is its bucket's number, the count of refs in that bucket's string, and at
-- least one ref; or just EMPTIED, once every bucket is gone.
--
-- Buckets expire. The tail and the retention proof never do, and tell expiry from loss. A proof
-- is the floor, the position through which entries were lost, and a record for each bucket: its
-- header, then its last ref and its count, which the tail overrides for the newest.

local REF_BYTES, TAG_BYTES, TAIL_HEAD_BYTES = 3, 4, 7
local PROOF_HEAD_BYTES, RECORD_BYTES, HEADER_BYTES = 16, 27, 21
local EMPTIED = '\255\255\255\255'

local function tenant_keys(shard, tenant)
  local base = shard.base
  return {
    tails = base .. 'tails/' .. tenant,
    proofs = base .. 'proofs/' .. tenant,
    entries = base .. 'e/' .. tenant .. '/',
    payloads = base .. 'p/',
  }
end

local function bucket_of(keys, header)
  local number, seq_high, opened, expires = struct.unpack('>I4c5I6I6', header)
  return {
    header = sub(header, 1, HEADER_BYTES), tag = sub(header, 1, TAG_BYTES), tail = '',
    number = number, seq_high = seq_high, opened = opened, expires = expires,
    prefix = keys.entries .. number .. '/', payloads = keys.payloads .. number .. '/',
  }
end

local function position_in(bucket, ref)
  return position(bucket.seq_high .. ref)
end

local function end_of(bucket)
  return position_in(bucket, bucket.last)
end

local function expire_with(bucket, key)
  if bucket.expires ~= 0 then call('PEXPIREAT', key, decimal(bucket.expires)) end
end

local function set_in(bucket, key, value)
  if bucket.expires == 0 then return call('SET', key, value) end
  bucket.deadline = bucket.deadline or decimal(bucket.expires)
  call('SET', key, value, 'PXAT', bucket.deadline)
end

-- Payloads are split by their refs' first byte: Redis stalls while a huge key expires.
local function payloads_key(bucket, ref)
  return bucket.payloads .. string.byte(ref)
end

-- Whether a user's two fields agree. Returns the newest bucket's record too, if there is one.
local function agree(tail, proof)
  if not tail or not proof or #proof % RECORD_BYTES ~= PROOF_HEAD_BYTES then return false end
  if #proof == PROOF_HEAD_BYTES then return tail == EMPTIED end
  local record = sub(proof, -RECORD_BYTES)
  return sub(record, 1, TAG_BYTES) == sub(tail, 1, TAG_BYTES) and #tail > TAIL_HEAD_BYTES
    and (#tail - TAIL_HEAD_BYTES) % REF_BYTES == 0, record
end

-- The position of the last entry, if there is one and it is known.
local function newest_in(tail, proof)
  local sound, record = agree(tail, proof)
  return sound and record and position(sub(record, TAG_BYTES + 1, 9) .. sub(tail, -REF_BYTES))
end

local function fields_of(keys, user)
  return call('HGET', keys.tails, user), call('HGET', keys.proofs, user)
end

local function open_mailbox(keys, user, tail, proof)
  local box = {keys = keys, user = user, floor = START, lost = START, buckets = {}}
  if not tail and not proof then return box end
  if not agree(tail, proof) then
    fail('CORRUPT', 'a field of ' .. keys.tails .. ' or ' .. keys.proofs .. ' is missing')
  end
  box.exists, box.floor, box.lost = true, position(proof), position(proof, 9)
  local now = server_ms()
  for at = PROOF_HEAD_BYTES + 1, #proof, RECORD_BYTES do
    local bucket = bucket_of(keys, sub(proof, at, at + HEADER_BYTES - 1))
    bucket.key = bucket.prefix .. user
    if at + RECORD_BYTES <= #proof then
      bucket.last, bucket.stored = struct.unpack('>c3I3', proof, at + HEADER_BYTES)
    else
      bucket.last, bucket.stored = sub(tail, -REF_BYTES), struct.unpack('>I3', tail, TAG_BYTES + 1)
      bucket.tail = sub(tail, TAIL_HEAD_BYTES + 1)
    end
    bucket.count = bucket.stored + #bucket.tail / REF_BYTES
    if bucket.expires ~= 0 and bucket.expires <= now then
      box.floor = higher(box.floor, end_of(bucket))
    else
      box.buckets[#box.buckets + 1] = bucket
    end
  end
  return box
end

local function save_mailbox(box)
  local parts, tail = {packed_position(box.floor), packed_position(box.lost)}, EMPTIED
  for _, bucket in ipairs(box.buckets) do
    parts[#parts + 1] = bucket.header .. pack('>c3I3', bucket.last, bucket.stored)
    tail = bucket.tag .. pack('>I3', bucket.stored) .. bucket.tail
  end
  call('HSET', box.keys.proofs, box.user, table.concat(parts))
  call('HSET', box.keys.tails, box.user, tail)
end

local function is_whole(bucket)
  bucket.whole = bucket.whole or bucket.stored == 0
    or redis.pcall('STRLEN', bucket.key) == bucket.stored * REF_BYTES
  return bucket.whole
end

-- Entries `first` through `last`, counted from 1.
local function refs(bucket, first, last)
  local stored, found = bucket.stored, ''
  if first <= math.min(last, stored) then
    if not is_whole(bucket) then fail('CORRUPT', 'mailbox entries are missing') end
    local through = math.min(last, stored) * REF_BYTES - 1
    found = call('GETRANGE', bucket.key, (first - 1) * REF_BYTES, through)
  end
  if last <= stored then return found end
  local skipped = math.max(0, first - 1 - stored)
  return found .. sub(bucket.tail, skipped * REF_BYTES + 1, (last - stored) * REF_BYTES)
end

-- Give a bucket other refs, one at least. Save the mailbox afterwards.
local function replace_refs(bucket, joined)
  bucket.count, bucket.last = #joined / REF_BYTES, sub(joined, -REF_BYTES)
  if bucket.tail ~= '' then joined, bucket.tail = sub(joined, 1, -REF_BYTES - 1), bucket.last end
  bucket.stored = #joined / REF_BYTES
  set_in(bucket, bucket.key, joined)
end

local function entry(bucket, index)
  return position_in(bucket, refs(bucket, index, index))
end

-- How many entries pass a test that only a leading run of them can pass.
local function count_leading(bucket, test)
  local low, high = 0, bucket.count
  -- The tail is tried first: most readers are nearly up to date.
  local middle = math.min(high, bucket.stored + 1)
  while low < high do
    if test(entry(bucket, middle)) then low = middle else high = middle - 1 end
    middle = math.ceil((low + high) / 2)
  end
  return low
end

local function count_through(bucket, limit)
  if below(limit, position_in(bucket, '\0\0\0')) then return 0 end
  return count_leading(bucket, function(place) return not below(limit, place) end)
end
