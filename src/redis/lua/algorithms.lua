-- The algorithms of src/algorithm, in microseconds. The files here run as one script.
--
-- Unlike in memory, a request that waits is charged on arrival, as of its turn.
--
-- Redis makes every function anew on each call, so those that few calls need are made on demand.

---@class Rate
---@field signature string the packed form, which starts a key's value
---@field shape integer
---@field count number
---@field period number
---@field capacity number
---@field detail number the offset from UTC, or the length of a slot
---@field algorithm Algorithm

---One key. What `x`, `y`, `z` and `w` mean is up to its algorithm.
---@class State
---@field key string
---@field rate Rate
---@field at number the present, which never goes back
---@field x number
---@field y number
---@field z number
---@field w number
---@field total number all that was ever charged
---@field banned_until number
---@field surplus number
---@field surplus_until number
---@field holds? table<number, number[]> each node's amount, and when it lapses
---@field held number
---@field is_set? boolean whether the key is a sorted set in Redis
---@field has_hits? boolean whether that set holds hits that count
---@field lapsed_at? number hits up to this time are to be removed
---@field changed? boolean

---@class Algorithm
---@field advance fun(s: State, now: number)
---@field spent fun(s: State): number
---@field earliest fun(s: State, cost: number): number
---@field charge fun(s: State, cost: number, turn: number)
---@field refund fun(s: State, amount: number, lapses_at: number)
---@field fresh_at fun(s: State): number
---@field convert fun(s: State, old: Rate) from another quota of the same algorithm
---@field open? fun(s: State) starts the span within which a lease counts

local call, pack, unpack_bytes = redis.call, struct.pack, struct.unpack
local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min

local BUCKET, LOG, ANCHORED, CLOCK, MONTH = 1, 2, 3, 4, 100

---Lua prints only 14 digits by itself.
---@param number number
---@return string
local function whole(number)
  return string.format('%.0f', number)
end

-- `x` is what is missing from the bucket, in parts of which a token has `period`.
---@type Algorithm
local bucket = {
  advance = function(s, now)
    local missing = s.x - (now - s.at) * s.rate.count
    s.x = missing > 0 and missing or 0
  end,
  spent = function(s)
    return ceil(s.x / s.rate.period)
  end,
  earliest = function(s, cost)
    local rate = s.rate
    local short = s.x - (rate.capacity - cost) * rate.period
    return short > 0 and s.at + ceil(short / rate.count) or s.at
  end,
  charge = function(s, cost, _)
    s.x = s.x + cost * s.rate.period
  end,
  refund = function(s, amount, lapses_at)
    s.x = max(0, s.x - min(amount * s.rate.period, max(0, lapses_at - s.at) * s.rate.count))
  end,
  fresh_at = function(s)
    return s.at + ceil(s.x / s.rate.count)
  end,
  convert = function(s, old)
    s.x = min(ceil(s.x / old.period * s.rate.period), s.rate.capacity * s.rate.period)
  end,
}

---@return Algorithm
local function make_window()
  local DAY = 86400e6

  ---The day since 1970 on which a month starts, with months counted from March of the year 0.
  ---@param month number
  ---@return number
  local function first_day(month)
    local year = floor(month / 12)
    local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    return 365 * year + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468
  end

  ---@param rate Rate
  ---@param time number
  ---@return number
  local function end_of_window(rate, time)
    if rate.shape == ANCHORED then
      return ceil(time + rate.period)
    elseif rate.shape == CLOCK then
      return ceil(time + rate.period - math.fmod(time + rate.detail, rate.period))
    end
    local today = floor((time + rate.detail) / DAY)
    local month, start = floor((today + 719468) / 30.436875) - 2, today
    while start <= today do
      month = month + 1
      start = min(first_day(month) + rate.shape - MONTH, first_day(month + 1)) - 1
    end
    return start * DAY - rate.detail
  end

  -- `y` is spent in the window that ends at `x`. Waiters may have opened it ahead of time, for `z`.
  return {
    advance = function(s, now)
      if now >= s.x then
        -- Leases end with their window.
        s.x, s.y, s.z, s.holds, s.held = 0, 0, 0, nil, 0
      end
    end,
    spent = function(s)
      return s.z > s.at and max(s.y, s.rate.count) or s.y
    end,
    earliest = function(s, cost)
      return max(s.at, s.y + cost <= s.rate.count and s.z or s.x)
    end,
    charge = function(s, cost, turn)
      if turn >= s.x and cost > 0 then
        s.x, s.y, s.z = end_of_window(s.rate, turn), 0, turn
      end
      s.y = s.y + cost
    end,
    refund = function(s, amount, lapses_at)
      if lapses_at == s.x then
        s.y = max(0, s.y - amount)
        if s.y + s.held == 0 and s.z <= s.at then
          s.x = 0
        end
      end
    end,
    fresh_at = function(s)
      return s.x > s.at and s.x or s.at
    end,
    convert = function(s, _)
      if s.x > 0 then
        local ends_at = end_of_window(s.rate, max(s.at, s.z))
        s.x = s.rate.shape == ANCHORED and min(s.x, ends_at) or ends_at
      end
    end,
    open = function(s)
      s.x = s.x > 0 and s.x or end_of_window(s.rate, s.at)
    end,
  }
end

---@return Algorithm
local function make_log()
  -- A hit is a member of the sorted set: its running total, scored by its time. The newest one stays
  -- in the state, as `y` at `w`, while others may merge into it, which is until `z`. `x` is the
  -- running total of the hits that have lapsed.

  ---@param s State
  local function store_newest_hit(s)
    if not s.has_hits then
      call('DEL', s.key)
      s.is_set, s.has_hits = true, true
    end
    call('ZADD', s.key, whole(s.w), whole(s.y))
  end

  ---Takes `amount` off the running totals of the hits from `since` on, and drops hits left empty.
  ---@param s State
  ---@param since number
  ---@param amount number
  ---@param before number the running total before them, afterwards
  local function shift_hits(s, since, amount, before)
    store_newest_hit(s)
    local hits = call('ZRANGEBYSCORE', s.key, whole(since), '+inf', 'WITHSCORES')
    call('ZREMRANGEBYSCORE', s.key, whole(since), '+inf')
    for i = 1, #hits, 2 do
      if hits[i] - amount > before then
        call('ZADD', s.key, hits[i + 1], whole(hits[i] - amount))
      end
    end
    local newest = call('ZREVRANGEBYSCORE', s.key, '+inf', 0, 'WITHSCORES', 'LIMIT', 0, 1)
    if newest[1] then
      call('ZREM', s.key, newest[1])
      s.y, s.z, s.w = newest[1] + 0, newest[2] + 0 == s.w and s.z or 0, newest[2] + 0
    else
      s.x, s.y, s.z, s.w, s.has_hits = 0, 0, 0, 0, false
    end
  end

  ---The running total of the stored hits up to `time`.
  ---@param s State
  ---@param time number
  ---@return number
  local function total_at(s, time)
    local last = s.has_hits and call('ZREVRANGEBYSCORE', s.key, whole(time), 0, 'LIMIT', 0, 1)[1]
    return last and max(s.x, last + 0) or s.x
  end

  return {
    advance = function(s, now)
      local lapsed_at = floor(now - s.rate.period)
      if s.w <= lapsed_at then
        s.x, s.y, s.z, s.w, s.has_hits = 0, 0, 0, 0, false
      else
        local lapsed = total_at(s, lapsed_at)
        if lapsed > s.x then
          s.x, s.lapsed_at = lapsed, lapsed_at
        end
      end
    end,
    spent = function(s)
      return s.w > s.at and max(s.y - s.x, s.rate.count) or s.y - s.x
    end,
    earliest = function(s, cost)
      local must_lapse = s.y + cost - s.rate.count
      if must_lapse <= s.x then
        return max(s.at, s.w)
      end
      local time = s.w
      if s.has_hits then
        -- Only the state, at -1, and lapsed hits come first, and each hit costs at least 1.
        local low = call('ZCOUNT', s.key, '-inf', whole(s.lapsed_at or -1))
        local high = min(call('ZCARD', s.key), low + must_lapse - s.x) - 1
        while low <= high do
          local middle = floor((low + high) / 2)
          local hit = call('ZRANGE', s.key, middle, middle, 'WITHSCORES')
          if hit[1] + 0 >= must_lapse then
            time, high = hit[2] + 0, middle - 1
          else
            low = middle + 1
          end
        end
      end
      return max(s.w, ceil(time + s.rate.period))
    end,
    charge = function(s, cost, turn)
      if cost == 0 then
        return
      end
      -- Running totals start over before they lose digits.
      if s.x > 2 ^ 52 then
        shift_hits(s, 0, s.x, 0)
        s.x = 0
      end
      if turn > s.w and turn >= s.z then
        if s.y > s.x then
          store_newest_hit(s)
        end
        s.z = turn + s.rate.detail
      end
      s.y, s.w = s.y + cost, max(s.w, turn)
    end,
    refund = function(s, amount, lapses_at)
      local since = floor(lapses_at - s.rate.period)
      if lapses_at <= s.at or s.w < since then
        return
      end
      local hit = s.has_hits
        and call('ZRANGEBYSCORE', s.key, whole(since), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
      local total, time = hit and hit[1] or s.y, hit and hit[2] or s.w
      if time - since <= s.rate.detail then
        local before = total_at(s, since - 1)
        shift_hits(s, since, min(amount, total - before), before)
      end
    end,
    fresh_at = function(s)
      return s.y > s.x and ceil(s.w + s.rate.period) or s.at
    end,
    convert = function(s, _)
      s.z = 0
      s.rate.algorithm.advance(s, s.at)
    end,
  }
end

