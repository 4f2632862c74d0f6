-- A mailbox_seq is too large for a double, so here it is a position: {shard epoch, log offset}.

local START = {0, 0}

local function position(packed, at)
  local epoch, offset = struct.unpack('>I2I6', packed, at or 1)
  return {epoch, offset}
end

local function packed_position(place)
  return pack('>I2I6', place[1], place[2])
end

local function below(a, b)
  return a[1] < b[1] or (a[1] == b[1] and a[2] < b[2])
end

local function higher(a, b)
  return below(a, b) and b or a
end

local function lower(a, b)
  return below(a, b) and a or b
end
