-- Begins every script. ARGV[1] is a MessagePack map; the reply is another, followed by any blobs.
-- docs/internals/redis-keys.md lists the keys. A failed script does not roll back, so each checks before it writes.

local FORMAT = 1 -- Of mail, and of a namespace until it has a session that needs LEVEL. See admission.lua.
local LEVEL = 2
local LOST_TTL_MS = 7 * 24 * 3600 * 1000
local HISTORY_LENGTH = 50
local DESTROY_CLAIM_MS = 10000

local args = cmsgpack.unpack(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local to_destroy, retired = {}, {}

-- For each call of a batch. See batch.lua.
local function begin_call(own)
    args, to_destroy, retired = own, {}, {}
end

-- On a cluster, the declared keys have a hash tag. common/net/redis/primary.h says why the others are not declared.
local key_prefix = KEYS[1]:match('^{.*}:') or args.namespace .. ':' -- luacheck: read globals KEYS

local function key(name, suffix)
    return suffix and key_prefix .. name .. ':' .. suffix or key_prefix .. name
end

local function read(hash)
    local flat, fields = redis.call('HGETALL', hash), {}
    for i = 1, #flat, 2 do
        fields[flat[i]] = flat[i + 1]
    end
    return fields
end

local function reply(answer, blobs)
    answer.destroy = to_destroy[1] and to_destroy
    answer.retired = retired[1] and retired
    return { cmsgpack.pack(answer), unpack(blobs or {}) }
end

-- At maxmemory, Redis refuses a write that takes memory, unless the script has already written something. So
-- allow_when_full() deletes an unused key, which lets the script's later writes through.
local is_allowed_when_full
local function allow_when_full()
    is_allowed_when_full = is_allowed_when_full or redis.call('DEL', key('nothing'))
end

-- A job with no session is a session of one job, named `solo:ID`.
local function is_sessionless(name)
    return name:sub(1, 5) == 'solo:'
end

local function is_alive(worker)
    return worker and redis.call('ZSCORE', key('leases'), worker) ~= false
end

-- is_caller_alive() caches its answer. So heartbeat.lua, which changes who is alive, must not use it.
local known_alive
local function is_caller_alive()
    if known_alive ~= args.worker and is_alive(args.worker) then
        known_alive = args.worker
    end
    return known_alive == args.worker
end

-- Whether Redis has been answering for a whole lease. Only then is a missed heartbeat the worker's fault, and not an
-- outage of Redis.
local function is_steady()
    local seen = redis.call('HMGET', key('fleet'), 'answering_since', 'answered_at')
    return seen[1] and now - seen[1] >= args.lease_ms and now - seen[2] <= args.lease_ms / 2
end

local function contains(list, wanted)
    for _, item in ipairs(list) do
        if item == wanted then
            return true
        end
    end
    return false
end

-- The workers that reach the site and are not draining. They are sorted, so that a repeated hand-over goes to the same
-- worker as the first.
local function workers_on(site)
    local workers = {}
    for worker, packed in pairs(read(key('members'))) do
        local info = cmsgpack.unpack(packed)
        if not info.draining and contains(info.sites, site) then
            table.insert(workers, worker)
        end
    end
    table.sort(workers)
    return workers
end

-- Lets the caller delete a checkpoint that no session names any more.
local function retire(checkpoint, successor)
    if checkpoint and checkpoint ~= successor then
        table.insert(retired, { checkpoint, successor })
    end
end

-- Orders a sandbox destroyed. Workers of a fleet destroy none without an order, and an order is never withdrawn. If the
-- caller reaches the site, it has DESTROY_CLAIM_MS to do so before other workers get the order.
local function order_destruction(ref)
    local sandbox = cjson.decode(ref)
    local orders, mine = key('doomed', sandbox.site), contains(args.sites, sandbox.site)
    redis.call('SREM', key('sandboxes'), sandbox.id)
    redis.call('ZADD', orders, mine and now + DESTROY_CLAIM_MS or now, ref)
    redis.call('PEXPIRE', orders, LOST_TTL_MS)
    if mine then
        table.insert(to_destroy, ref)
    end
end
