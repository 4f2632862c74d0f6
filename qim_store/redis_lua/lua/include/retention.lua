-- Raising a mailbox's floor, and letting go of what is below it.

local function raise_floor(box, bucket, count)
  if count > 0 then box.floor = higher(box.floor, entry(bucket, count)) end
end

local function apply_cap(box, cap)
  for i = #box.buckets, 1, -1 do
    local bucket = box.buckets[i]
    if bucket.count > cap then return raise_floor(box, bucket, bucket.count - cap) end
    cap = cap - bucket.count
  end
end

-- A payload is stored behind the time that it arrived. None expires before every lane shows it.
local function apply_age(box, shard, cutoff)
  for _, bucket in ipairs(box.buckets) do
    if bucket.opened > cutoff then return end
    if below(box.floor, end_of(bucket)) then
      local shown = visible_to_all(shard)
      raise_floor(box, bucket, count_leading(bucket, function(place)
        if below(shown, place) then return false end
        local ref = sub(packed_position(place), -REF_BYTES)
        local payload = call('HGET', payloads_key(bucket, ref), ref)
        if not payload then fail('CORRUPT', "a mailbox entry's payload is missing") end
        return struct.unpack('>I6', payload) <= cutoff
      end))
    end
  end
end

local function apply_bound(box, through)
  for _, bucket in ipairs(box.buckets) do
    if below(through, end_of(bucket)) then
      return raise_floor(box, bucket, count_through(bucket, through))
    end
    box.floor = higher(box.floor, end_of(bucket))
  end
end

local function free_below_floor(box)
  local buckets = box.buckets
  while buckets[1] and not below(box.floor, end_of(buckets[1])) do
    call('UNLINK', table.remove(buckets, 1).key)
  end
  local oldest = buckets[1]
  local dead = oldest and is_whole(oldest) and count_through(oldest, box.floor) or 0
  -- Rewriting a bucket only once half of it is dead keeps the cost per entry constant.
  if dead > 0 and 2 * dead >= oldest.count then
    replace_refs(oldest, refs(oldest, dead + 1, oldest.count))
  end
  save_mailbox(box)
end
