-- Takes the caller's report, ends sessions that are due, and hands out orders to destroy.
--   args.destroyed  refs that are gone; only this removes an order
--   args.discarded  the caller's sandboxes that no session took, as {id, ref}
--   args.limit      how many more orders it can take
--
-- From prelude.lua: allow_when_full, args, DESTROY_CLAIM_MS, is_alive, is_steady, key, now, order_destruction, read
-- From prelude.lua: reply, to_destroy
-- From state.lua: state_of
-- From sessions.lua: keep_until, lose

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
allow_when_full()

for _, ref in ipairs(args.destroyed) do
    redis.call('ZREM', key('doomed', cjson.decode(ref).site), ref)
end

for _, spare in ipairs(args.discarded) do
    redis.call('SREM', key('spares', args.worker), spare.id)
    -- A session may have taken it, with the answer lost on its way to the caller.
    if spare.ref and redis.call('SISMEMBER', key('sandboxes'), spare.id) == 0 then
        order_destruction(spare.ref)
    end
end

-- The worker that holds a waiting job of the session. See keep_alive() in offer.lua.
local function holder_of(session)
    local token = session.held_log and (redis.call('HGET', key('progress', session.held_log), 'token') or '')
    return token == session.held_token and session.holder
end

local reaped = {}
local due = is_steady() and redis.call('ZRANGEBYSCORE', key('idle'), '-inf', now, 'LIMIT', 0, args.limit) or {}
for _, name in ipairs(due) do
    local session = read(key(name))
    local state = state_of(session)
    if state == 'absent' or state == 'lost' then
        redis.call('ZREM', key('idle'), name)
    elseif is_alive(state == 'busy' and session.owner or holder_of(session)) then
        keep_until(name, now + math.max(session.idle_ms, 1000))
    elseif state == 'busy' and not session.orphaned then
        -- The job's next reader will adopt it, if one comes while the guest still waits.
        redis.call('HSET', key(name), 'orphaned', 1)
        keep_until(name, now + session.patience_ms + session.idle_ms)
    else
        lose(name, session, state == 'busy' and 'SandboxUnreachable' or 'SessionIdle')
        table.insert(reaped, name)
    end
end

for _, site in ipairs(args.sites) do
    local limit = math.max(args.limit - #to_destroy, 0)
    for _, ref in ipairs(redis.call('ZRANGEBYSCORE', key('doomed', site), '-inf', now, 'LIMIT', 0, limit)) do
        redis.call('ZADD', key('doomed', site), now + DESTROY_CLAIM_MS, ref)
        table.insert(to_destroy, ref)
    end
end
return reply({ verdict = 'reaped', reaped = reaped, more = #due > 0 and #due == args.limit })
