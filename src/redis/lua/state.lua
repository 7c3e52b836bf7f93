-- Reading, converting and writing a key. docs/redis.md states the format.

local SIGNATURE, STATE, STATE_BYTES, HOLD_BYTES = '<c2Bdddd', '<c35ddddddddd', 107, 24
local FOREVER = 2 ^ 53

---@type table<string, Rate|false>
local rates = {}
---@type Algorithm?, Algorithm?
local window, log

---@param signature string
---@return Rate|false
local function rate_of(signature)
  if rates[signature] == nil then
    local magic, shape, count, period, capacity, detail = unpack_bytes(SIGNATURE, signature)
    local is_window = shape == ANCHORED or shape == CLOCK or (shape > MONTH and shape <= MONTH + 31)
    window = window or is_window and make_window() or nil
    log = log or shape == LOG and make_log() or nil
    local algorithm = shape == BUCKET and bucket or shape == LOG and log or is_window and window
    local is_sane = count >= 1 and period > 0 and capacity >= 0
      and count + period + capacity + math.abs(detail) < FOREVER
    rates[signature] = magic == 'W1' and is_sane and algorithm and {
      signature = signature, shape = shape, algorithm = algorithm,
      count = count, period = period, capacity = capacity, detail = detail,
    }
  end
  return rates[signature]
end

---@param key string
---@param rate Rate
---@param now number
---@return State
local function fresh(key, rate, now)
  return {
    key = key, rate = rate, at = now, x = 0, y = 0, z = 0, w = 0,
    total = 0, banned_until = 0, surplus = 0, surplus_until = 0, held = 0,
  }
end

---@param key string
---@param value string
---@return State|false
local function parse(key, value)
  local length = #value
  if length < STATE_BYTES or (length - STATE_BYTES) % HOLD_BYTES ~= 0 then
    return false
  end
  local signature, at, x, y, z, w, total, banned_until, surplus, surplus_until =
    unpack_bytes(STATE, value)
  local rate = rates[signature] or rate_of(signature)
  -- A sum is NaN if any part is, and then no comparison holds.
  local is_sane = at + z + w < 3 * FOREVER and x + y + total + banned_until + surplus < 2 ^ 200
    and x >= 0 and y >= 0
  if not (rate and is_sane) then
    return false
  end
  ---@type State
  local s = {
    key = key, rate = rate, at = at, x = x, y = y, z = z, w = w, total = total,
    banned_until = banned_until, surplus = surplus, surplus_until = surplus_until, held = 0,
  }
  for offset = STATE_BYTES + 1, length, HOLD_BYTES do
    local node, amount, lapses_at = unpack_bytes('<ddd', value, offset)
    if not (node >= 0 and amount >= 0 and amount + lapses_at < 2 * FOREVER) then
      return false
    end
    s.holds = s.holds or {}
    s.holds[node], s.held = { amount, lapses_at }, s.held + amount
  end
  return s
end

---The key's state, or false if what is there is not ours. That is left as it is.
---@param key string
---@param rate Rate
---@param now number
---@return State|false
local function read_other_type(key, rate, now)
  local kind = call('TYPE', key).ok
  if kind == 'none' then
    return fresh(key, rate, now)
  end
  local header = kind == 'zset' and call('ZRANGEBYSCORE', key, -1, -1, 'LIMIT', 0, 1)[1]
  local s = header and parse(key, header)
  if s then
    s.is_set, s.has_hits = true, true
  end
  return s or false
end

---@param s State
---@param cost number
---@param turn number
local function charge(s, cost, turn)
  s.rate.algorithm.charge(s, cost, turn)
  s.total, s.changed = s.total + cost, true
end

---Moves to `now`. With `leases`, a hold that has lapsed is taken to have been spent.
---@param s State
---@param now number
---@param leases boolean
local function advance(s, now, leases)
  if now > s.at then
    s.rate.algorithm.advance(s, now)
    s.at = now
  end
  if s.holds then
    for node, hold in pairs(s.holds) do
      if hold[2] <= s.at then
        s.holds[node], s.held = nil, s.held - hold[1]
        charge(s, leases and hold[1] or 0, s.at)
      end
    end
  end
end

---Carries what was spent over to another quota, as `Usage::convert` does in memory.
---@param s State
---@param new Rate
local function convert(s, new)
  local old, algorithm, now = s.rate, new.algorithm, s.at
  local spent, lapses_at = old.algorithm.spent(s), old.algorithm.fresh_at(s)
  s.rate, s.changed = new, true
  if algorithm ~= old.algorithm then
    s.x, s.y, s.z, s.w, s.has_hits = 0, 0, 0, 0, false
    algorithm.charge(s, min(spent, new.capacity), now)
  else
    algorithm.convert(s, old)
  end

  local kept = algorithm.spent(s)
  local surplus = now < s.surplus_until and s.surplus or 0
  local restored = max(0, min(surplus, new.capacity - kept))
  algorithm.charge(s, restored, now)
  s.surplus = surplus - restored + max(0, spent - kept)
  s.surplus_until = s.surplus > 0 and max(s.surplus_until, spent > kept and lapses_at or 0) or 0
end

---Printing a number is slow, and the keys of a batch mostly expire alike.
---@type table<number, string>
local expiries = {}

---@param s State
---@param keep_for number how long to keep the key after it has nothing more to say
local function write(s, keep_for)
  local rate = s.rate
  local value = pack(STATE, rate.signature,
    s.at, s.x, s.y, s.z, s.w, s.total, s.banned_until, s.surplus, s.surplus_until)
  local ends_at = max(rate.algorithm.fresh_at(s), s.banned_until, s.surplus_until)
  if s.holds then
    for node, hold in pairs(s.holds) do
      value, ends_at = value .. pack('<ddd', node, hold[1], hold[2]), max(ends_at, hold[2])
    end
  end
  local seconds = min(floor((ends_at - s.at + keep_for) / 1e6) + 1, 2 ^ 36)
  local expiry = expiries[seconds] or whole(seconds)
  expiries[seconds] = expiry
  if s.has_hits then
    call('ZREMRANGEBYSCORE', s.key, -1, whole(s.lapsed_at or -1))
    call('ZADD', s.key, -1, value)
    call('EXPIRE', s.key, expiry)
  else
    call('SET', s.key, value, 'EX', expiry)
  end
end

