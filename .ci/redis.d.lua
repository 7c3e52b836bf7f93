---@meta
-- What Redis gives a script, for the type checker.

---@type string[]
KEYS = {}

---@type string[]
ARGV = {}

redis = {}

---@param command string
---@param ... string|number
---@return any
function redis.call(command, ...) end

---@param command string
---@param ... string|number
---@return any
function redis.pcall(command, ...) end

struct = {}

---@param format string
---@param ... string|number
---@return string
function struct.pack(format, ...) end

---@param format string
---@param bytes string
---@param position? integer
---@return any ...
function struct.unpack(format, bytes, position) end
