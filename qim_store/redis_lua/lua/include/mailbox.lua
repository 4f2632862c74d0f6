-- One user's mailbox.
--
-- Entries are 6-byte log offsets, ascending, in a string for each time bucket. Buckets expire;
-- two hash fields that never do tell expiry from loss. `newest` is the last entry's position.
-- The retention proof has the floor, the position through which entries were lost, and a record
-- for each bucket: its header, then its last offset and count once a later bucket has begun.

local REF_BYTES, PROOF_HEAD_BYTES, RECORD_BYTES, HEADER_BYTES = 6, 16, 28, 18
local NO_PROOF, UNSEALED = string.rep('\0', PROOF_HEAD_BYTES), string.rep('\0', 10)

local function tenant_keys(shard, tenant)
  local base = shard.base
  return {
    newest = base .. 'newest/' .. tenant,
    proofs = base .. 'proofs/' .. tenant,
    entries = base .. 'e/' .. tenant .. '/',
    payloads = base .. 'p/',
  }
end

local function bucket_of(keys, header)
  local number, epoch, opened, expires = struct.unpack('>I4I2I6I6', header)
  return {
    header = header, number = number, epoch = epoch, opened = opened, expires = expires,
    prefix = keys.entries .. number .. '/', payloads = keys.payloads .. number .. '/',
  }
end

-- Payloads are split by their offsets' high bytes: Redis stalls while a huge key expires.
local function payloads_key(bucket, ref)
  return bucket.payloads .. sub(ref, 1, 4)
end

local function is_proof(proof)
  return proof and #proof % RECORD_BYTES == PROOF_HEAD_BYTES
end

local function size_of(key)
  local bytes = redis.pcall('STRLEN', key)
  return type(bytes) == 'number' and math.floor(bytes / REF_BYTES) or 0
end

local function end_of(bucket)
  return {bucket.epoch, bucket.last}
end

local function open_mailbox(keys, user, newest)
  local box = {keys = keys, user = user, floor = START, lost = START, buckets = {}}
  local proof = call('HGET', keys.proofs, user)
  if not newest then
    if proof then fail('CORRUPT', 'a field of ' .. keys.newest .. ' is missing') end
    return box
  end
  newest = position(newest)
  if is_proof(proof) then
    box.floor, box.lost = position(proof), position(proof, 9)
    local now = server_ms()
    for at = PROOF_HEAD_BYTES + 1, #proof, RECORD_BYTES do
      local bucket = bucket_of(keys, sub(proof, at, at + HEADER_BYTES - 1))
      bucket.key = bucket.prefix .. user
      if at + RECORD_BYTES <= #proof then
        bucket.last, bucket.count = struct.unpack('>I6I4', proof, at + HEADER_BYTES)
      else
        bucket.last, bucket.count = newest[2], size_of(bucket.key)
      end
      if bucket.expires ~= 0 and bucket.expires <= now then
        box.floor = higher(box.floor, end_of(bucket))
      else
        box.buckets[#box.buckets + 1] = bucket
      end
    end
  end
  if #box.buckets == 0 then box.lost = newest end -- which matters only above the floor
  return box
end

local function save_mailbox(box)
  local parts = {packed_position(box.floor), packed_position(box.lost)}
  for _, bucket in ipairs(box.buckets) do
    parts[#parts + 1] = bucket.header .. pack('>I6I4', bucket.last, bucket.count)
  end
  call('HSET', box.keys.proofs, box.user, table.concat(parts))
end

-- Entries `first` through `last`, counted from 1.
local function refs(bucket, first, last)
  return call('GETRANGE', bucket.key, (first - 1) * REF_BYTES, last * REF_BYTES - 1)
end

local function entry(bucket, index)
  return {bucket.epoch, (struct.unpack('>I6', refs(bucket, index, index)))}
end

local function is_whole(bucket)
  bucket.whole = bucket.whole or (bucket.count > 0 and size_of(bucket.key) == bucket.count
    and entry(bucket, bucket.count)[2] == bucket.last)
  return bucket.whole
end

local function need_whole(bucket)
  if not is_whole(bucket) then fail('CORRUPT', 'mailbox entries are missing before their time') end
end

-- How many entries pass a test that only a leading run of them can pass.
local function count_leading(bucket, test)
  need_whole(bucket)
  local low, high = 0, bucket.count
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if test(entry(bucket, middle)) then low = middle else high = middle - 1 end
  end
  return low
end

local function count_through(bucket, limit)
  if below(limit, {bucket.epoch, 0}) then
    need_whole(bucket)
    return 0
  end
  return count_leading(bucket, function(place) return not below(limit, place) end)
end
