-- Orders the destruction of those listed sandboxes that belong to no session and no live worker. The list was made
-- before this call, and a sandbox is registered before it is created, so one that is unknown now will never be known,
-- unless Redis has lost writes. So a sandbox is spared until its guest has been checked, or has had its time to answer.
--
-- From prelude.lua: allow_when_full, args, is_alive, key, LOST_TTL_MS, now, reply
-- From eras.lua: current_era, is_checked, listed_at

if not is_alive(args.worker) or redis.call('HGET', key('fleet'), 'id') ~= args.fleet then
    return reply({ verdict = 'fenced' })
end

local era, surveying = current_era()

local function may_be_forgotten(sandbox)
    return surveying or (not is_checked(era, sandbox.site, sandbox.id)
        and now - (listed_at(sandbox.site) or now) < args.unreachable_ms)
end

local spares -- Of all workers. They are read only for a sandbox that is neither a session's nor the caller's.

local function is_spare(id)
    if not spares and redis.call('SISMEMBER', key('spares', args.worker), id) == 1 then
        return true
    elseif not spares then
        spares = {}
        for _, worker in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
            for _, spare in ipairs(redis.call('SMEMBERS', key('spares', worker))) do
                spares[spare] = true
            end
        end
    end
    return spares[id]
end

allow_when_full()
local orphans = {}
for _, ref in ipairs(args.listed) do
    local sandbox = cjson.decode(ref)
    if redis.call('SISMEMBER', key('sandboxes'), sandbox.id) == 0 and not is_spare(sandbox.id)
        and not may_be_forgotten(sandbox)
        and redis.call('ZADD', key('doomed', sandbox.site), 'NX', now, ref) == 1 then
        redis.call('PEXPIRE', key('doomed', sandbox.site), LOST_TTL_MS)
        table.insert(orphans, sandbox.id)
    end
end
return reply({ verdict = 'swept', orphans = orphans })
