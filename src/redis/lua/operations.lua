-- Runs one batch. src/store/redis/wire.rs writes ARGV[1] and reads the reply.

---What an operation asks of one key.
---@class Ask
---@field rate Rate
---@field now number
---@field amount number
---@field needed number a paced request may cost more than the capacity
---@field a number
---@field b number
---@field c number
---@field d number
---@field flag boolean

local DECIDE, PEEK, ADD, REFUND, RESTART, LEASE, PERMIT = 1, 2, 3, 4, 5, 6, 7
local FITS, WAITS, LIMITED, BANNED, FOREIGN = 0, 1, 2, 3, 4
local SETTLING_TIME = 1e5

local input = ARGV[1]
local deadline, node, serial, ask_count, position = unpack_bytes('<dddH', input)
local time = call('TIME')
local server_now = time[1] * 1e6 + time[2]
local replies = { pack('<d', server_now) }

-- The caller has stopped waiting, and has decided without us.
if deadline > 0 and server_now > deadline then
  return replies[1]
end

-- The cluster client sends a call again if it loses the reply. The last key remembers that reply.
local memo = serial > 0 and table.remove(KEYS)
if memo then
  local last = redis.pcall('GET', memo)
  local last_serial = type(last) == 'string' and #last >= 8 and unpack_bytes('<d', last) or 0
  if last_serial >= serial then
    return last_serial == serial and string.sub(last, 9) or replies[1]
  end
end

---@type Ask[]
local asks = {}
local keep_for = 0
for i = 1, ask_count do
  local signature, now, amount, a, b, c, d, flag
  signature, now, amount, a, b, c, d, flag, position = unpack_bytes('<c35ddddddB', input, position)
  local rate = assert(rate_of(signature)) --[[@as Rate]]
  asks[i] = {
    rate = rate, now = now >= 0 and now or server_now,
    amount = amount, needed = min(amount, rate.capacity),
    a = a, b = b, c = c, d = d, flag = flag == 1,
  }
  -- A test's clock does not move expiry times.
  keep_for = now >= 0 and 3600e6 or keep_for
end

---@param s State
---@return number
local function remaining(s)
  local left = s.rate.capacity - s.rate.algorithm.spent(s) - s.held
  return left > 0 and left or 0
end

---When `cost` fits beside what is leased out.
---@param s State
---@param cost number
---@return number
local function earliest(s, cost)
  local rate, needed = s.rate, cost + s.held
  if needed > rate.capacity then
    return max(rate.algorithm.earliest(s, rate.capacity), s.at + SETTLING_TIME)
  end
  return rate.algorithm.earliest(s, needed)
end

---As `Usage::judge` in memory. The ask's numbers are its floor, how long it may wait, how long
---its quota lets requests wait, and the length of a ban.
---@param s State
---@param ask Ask
---@return integer verdict
---@return number time the turn, or when to try again
local function judge(s, ask)
  local now, needed = s.at, ask.needed
  local turn = earliest(s, needed + ask.a)
  local accepted_at = turn - ask.b
  if now < s.banned_until then
    return BANNED, max(s.banned_until, accepted_at)
  elseif turn <= now then
    return FITS, now
  elseif accepted_at <= now then
    return WAITS, turn
  elseif ask.d > 0 and earliest(s, needed) - ask.c > now then
    s.banned_until, s.changed = now + ask.d, true
    return BANNED, max(s.banned_until, accepted_at)
  end
  return LIMITED, accepted_at
end

---@param s State
---@param granted number
---@param verdict integer
---@param at number
local function reply(s, granted, verdict, at)
  local left, fresh_at = remaining(s), s.rate.algorithm.fresh_at(s)
  local renews_at = fresh_at
  if left == 0 or s.at < s.banned_until then
    left, renews_at = 0, max(earliest(s, 1), s.banned_until)
  end
  replies[#replies + 1] =
    pack('<Bddddddd', verdict, granted, at, left, fresh_at, renews_at, s.total, s.at)
end

---@type State[], Ask[], integer[], number[]
local keys, wants, verdicts, turns = {}, {}, {}, {}

---Charges all the keys or none, for as many of `times` equal requests as fit. A charge may wait
---only if it is flagged.
---@param count integer
---@param times integer
local function decide(count, times)
  local granted = times
  for i = 1, count do
    local s, ask = keys[i], wants[i]
    verdicts[i], turns[i] = judge(s, ask)
    if verdicts[i] ~= FITS and not (verdicts[i] == WAITS and ask.flag) then
      granted = 0
    elseif granted > 1 and ask.amount > 0 then
      granted = max(1, min(granted, floor((remaining(s) - ask.a) / ask.amount)))
    end
  end
  for i = 1, count do
    local s, ask = keys[i], wants[i]
    if granted > 0 then
      charge(s, granted * ask.amount, turns[i])
      if granted < times then
        verdicts[i], turns[i] = judge(s, ask)
      end
    end
    reply(s, granted, verdicts[i], turns[i])
  end
end

---Gives the function that runs any operation but a decision.
---@return fun(kind: integer, count: integer)
local function make_others()
  local LEASE_LIFE, PERMIT_LIFE = 2e6, 5e6

  ---Sets what this node holds.
  ---@param s State
  ---@param amount number
  ---@param life number
  local function hold(s, amount, life)
    s.holds = s.holds or {}
    local old = s.holds[node]
    s.held, s.changed = s.held + amount - (old and old[1] or 0), true
    s.holds[node] = amount > 0 and { amount, s.at + life } or nil
  end

  ---@param s State
  ---@return number
  local function held_here(s)
    return s.holds and s.holds[node] and s.holds[node][1] or 0
  end

  ---Takes permits under all the limits or none. A flagged ask first says what this node holds.
  ---@param count integer
  local function permit(count)
    local granted = 1
    for i = 1, count do
      local s, ask = keys[i], wants[i]
      if ask.flag then
        hold(s, ask.b, PERMIT_LIFE)
      end
      verdicts[i] = s.held + ask.amount > ask.a and LIMITED or FITS
      granted = verdicts[i] == FITS and granted or 0
    end
    for i = 1, count do
      local s = keys[i]
      if granted * wants[i].amount > 0 then
        hold(s, held_here(s) + wants[i].amount, PERMIT_LIFE)
      end
      replies[#replies + 1] = pack('<Bddddddd', verdicts[i], granted, 0, s.held, 0, 0, 0, 0)
    end
  end

  ---Charges what this node has used of its lease, and tops the lease up. The ask's numbers are what
  ---the node still has, what it gives back, and by how much leases may overdraw the quota.
  ---@param s State
  ---@param ask Ask
  local function lease(s, ask)
    charge(s, max(0, held_here(s) - ask.a - ask.b), s.at)
    hold(s, ask.a, LEASE_LIFE)
    if s.rate.algorithm.open then
      s.rate.algorithm.open(s)
    end
    local capacity = s.rate.capacity
    local free = capacity - s.rate.algorithm.spent(s) - max(0, s.held - ask.c)
    -- Half of the burst stays out of leases, for exact requests and for nodes that join.
    local granted = max(0, min(ask.amount, free, floor(capacity / 2) - s.held))
    hold(s, ask.a + granted, LEASE_LIFE)
    reply(s, granted, granted < ask.amount and granted >= free and LIMITED or FITS, earliest(s, 1))
  end

  ---@param kind integer
  ---@param s State
  ---@param ask Ask
  local function adjust(kind, s, ask)
    local algorithm = s.rate.algorithm
    if kind == ADD then
      charge(s, ask.amount, s.at)
    elseif kind == REFUND then
      -- A turn that later turns were counted from cannot be given to someone else.
      local is_built_on = ask.flag and algorithm == bucket and algorithm.fresh_at(s) > ask.a + 1
      algorithm.refund(s, is_built_on and 0 or ask.amount, ask.a)
      s.changed = true
    elseif kind == RESTART then
      s.x, s.y, s.z, s.w, s.has_hits, s.banned_until, s.surplus_until = 0, 0, 0, 0, false, 0, 0
      charge(s, ask.amount, s.at)
    end
    reply(s, 1, FITS, max(earliest(s, 1), s.banned_until))
  end

  return function(kind, count)
    if kind == PERMIT then
      permit(count)
    elseif kind == LEASE then
      lease(keys[1], wants[1])
    else
      adjust(kind, keys[1], wants[1])
    end
  end
end

-- MGET gives nothing for a key of another type too. One more call tells whether there is any.
local values, unread = call('MGET', unpack(KEYS)), {}
for i = 1, #values do
  if not values[i] then
    unread[#unread + 1] = KEYS[i]
  end
end
local read_unread = unread[1] and call('EXISTS', unpack(unread)) > 0 and read_other_type or fresh

local run_other
---@type table<integer, State|false>
local states = {}

while position <= #input do
  local kind, times, count
  kind, times, count, position = unpack_bytes('<BHH', input, position)
  local is_foreign = false
  for i = 1, count do
    local key, ask
    key, ask, position = unpack_bytes('<HH', input, position)
    ask = asks[ask]
    local s = states[key]
    if s == nil then
      if values[key] then
        s = parse(KEYS[key], values[key])
      else
        s = read_unread(KEYS[key], ask.rate, ask.now)
      end
      states[key] = s
    end
    if s then
      advance(s, ask.now, kind ~= PERMIT)
      if s.rate ~= ask.rate then
        -- Adjustments, and flagged looks and restarts, leave a key under the quota that it has.
        local keeps = kind == ADD or kind == REFUND or (ask.flag and (kind == PEEK or kind == RESTART))
        if not keeps or s.rate.algorithm.fresh_at(s) == s.at then
          convert(s, ask.rate)
        end
      end
      keys[i], wants[i] = s, ask
    else
      is_foreign = true
    end
  end

  if is_foreign then
    replies[#replies + 1] = string.rep(pack('<Bddddddd', FOREIGN, 0, 0, 0, 0, 0, 0, 0), count)
  elseif kind == DECIDE then
    decide(count, times)
  else
    run_other = run_other or make_others()
    run_other(kind, count)
  end
end

for key = 1, #KEYS do
  local s = states[key]
  if s and s.changed then
    write(s, keep_for)
  end
end

local output = table.concat(replies)
if memo then
  call('SET', memo, pack('<d', serial) .. output, 'PX', 10000)
end
return output
