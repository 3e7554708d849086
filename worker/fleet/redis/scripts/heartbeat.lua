-- Joins, renews or leaves, and declares the death of workers whose lease has run out. Death is final.
--
-- From prelude.lua: allow_when_full, args, FORMAT, is_alive, is_steady, key, LEVEL, LOST_TTL_MS, now, read, reply
-- From eras.lua: current_era, follow_survey

local function remove_worker(worker)
    redis.call('ZREM', key('leases'), worker)
    redis.call('HDEL', key('members'), worker)
    redis.call('DEL', key('spares', worker)) -- The sweep will destroy the worker's spares.
    if redis.call('EXISTS', key('retired', worker)) == 1 then -- Let any worker delete its retired checkpoints.
        redis.call('ZUNIONSTORE', key('retired'), 2, key('retired'), key('retired', worker), 'AGGREGATE', 'MAX')
        redis.call('PEXPIRE', key('retired'), LOST_TTL_MS)
        redis.call('DEL', key('retired', worker))
    end
end

local fleet = read(key('fleet'))
if fleet.format and tonumber(fleet.format) > LEVEL then
    return reply({ verdict = 'too_new', format = tonumber(fleet.format) })
end

allow_when_full()
if not fleet.id then
    -- A worker that outlived Redis's data brings the old id back, so the sweep finds the sandboxes that bear it.
    fleet.id = args.fleet
    redis.call('HSET', key('fleet'), 'format', FORMAT, 'id', fleet.id, 'answering_since', 0)
elseif now - fleet.answered_at > args.lease_ms / 2 then
    redis.call('HSET', key('fleet'), 'answering_since', now)
end
redis.call('HSET', key('fleet'), 'answered_at', now)
redis.call('HSETNX', key('fleet'), 'secret', args.secret)
local era, surveying = current_era(args.served)
follow_survey(era, surveying)

local dead = is_steady() and redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now) or {}
for _, worker in ipairs(dead) do
    remove_worker(worker)
end

if not args.joining and not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end

if args.leaving then
    -- A job that is given up like this does not count as having killed its worker.
    for _, name in ipairs(args.leaving) do
        if redis.call('HGET', key(name), 'owner') == args.worker then
            redis.call('HSET', key(name), 'owner', '')
        end
    end
    remove_worker(args.worker)
    return reply({ verdict = 'left' })
end

redis.call('ZADD', key('leases'), now + args.lease_ms, args.worker)
redis.call('HSET', key('members'), args.worker,
    cmsgpack.pack({ sites = args.sites, draining = args.draining, unhealthy = args.unhealthy or nil,
        listed = args.listed, level = LEVEL, address = args.address }))
return reply({ verdict = 'alive', fleet = fleet.id, workers = redis.call('ZCARD', key('leases')), dead = dead,
    era = era, secret = fleet.secret or args.secret })
