-- Takes the caller's report, ends sessions that are due, and hands out orders to destroy.
--   args.destroyed  refs that are gone; only this removes an order
--   args.discarded  the caller's sandboxes that no session took, as {id, ref}
--   args.limit      how many more orders it can take
--   args.retired_ms how long a replaced checkpoint is kept
--   args.forget     results to forget before their time, as the times when their jobs were sent, by id
-- With `deferred` in the answer, the caller must report its discarded sandboxes again. With `passed` or `to_save`,
-- see deadlines.lua. The caller's saves have been processed only if the answer has `looked`.
--
-- From prelude.lua: allow_when_full, args, DESTROY_CLAIM_MS, is_alive, is_steady, key, now, order_destruction, read
-- From prelude.lua: is_sessionless, reply, retire, to_destroy
-- From state.lua: state_of
-- From sessions.lua: end_forgotten_job, is_overdue, keep_until, lose, suspend_after_snapshot
-- From deadlines.lua: pass_deadlines
-- From eras.lua: current_era, has_answered, is_checked, listed_at, may_have_ended

local MAX_RETIRED = 200

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
allow_when_full()
-- During a survey, any sandbox may belong to a session, and any session may be in use.
local era, surveying = current_era()

for _, ref in ipairs(args.destroyed) do
    local sandbox = cjson.decode(ref)
    redis.call('ZREM', key('doomed', sandbox.site), ref)
    redis.call('ZREM', key('unchecked', sandbox.site), sandbox.id) -- A journal that was read before must not revive it.
end

if args.forget then
    local until_ms = tonumber(redis.call('HGET', key('fleet'), 'forgotten_until')) or 0
    for id, sent_at in pairs(args.forget) do
        if redis.call('HEXISTS', key('job', id), 'result') == 1 then -- Otherwise another job may run under that id.
            redis.call('DEL', key('job', id))
        end
        redis.call('DEL', key('refusal', id))
        until_ms = math.max(until_ms, sent_at)
    end
    redis.call('HSET', key('fleet'), 'forgotten_until', until_ms)
end

for _, spare in ipairs(surveying and {} or args.discarded) do
    redis.call('SREM', key('spares', args.worker), spare.id)
    -- A session may have taken the spare, in an offer whose reply never reached the caller.
    if spare.ref and redis.call('SISMEMBER', key('sandboxes'), spare.id) == 0 then
        order_destruction(spare.ref)
    end
end

-- The worker that holds a waiting job of the session. See keep_alive() in offer.lua.
local function holder_of(session)
    local token = session.held_log and (redis.call('HGET', key('progress', session.held_log), 'token') or '')
    return token == session.held_token and tonumber(session.held_era or era) == era and session.holder
end

-- Whether Redis has probably lost the current job's finish: the job is long overdue, yet its owner is alive and would
-- have reported its end.
local function is_finish_lost(session)
    return may_have_ended(era, session) and is_alive(session.owner)
        and now - math.max(session.claimed_at, redis.call('HGET', key('fleet'), 'answering_since'))
        > 2 * session.patience_ms
end

-- Whether the survey found the current job's sandbox gone. A session whose owner is dead is left to be adopted.
local function has_vanished(name, session)
    return may_have_ended(era, session) and listed_at(session.site) and is_checked(era, session.site, session.sandbox)
        and not has_answered(session) and (is_sessionless(name) or is_alive(session.owner))
end

local reaped = {}
local may_reap = is_steady() and not surveying
local due = may_reap and redis.call('ZRANGEBYSCORE', key('idle'), '-inf', now, 'LIMIT', 0, args.limit) or {}
for _, name in ipairs(due) do
    local session = read(key(name))
    local state = state_of(session)
    if state == 'absent' or state == 'lost' then
        redis.call('ZREM', key('idle'), name)
    elseif state == 'busy' and has_vanished(name, session) and session.vanished ~= session.job then
        redis.call('HSET', key(name), 'vanished', session.job)
        keep_until(name, now + args.lease_ms) -- Its owner may have a result, which had to wait for the survey.
    elseif state == 'busy' and (has_vanished(name, session) or is_finish_lost(session)) then
        end_forgotten_job(name, session)
    elseif is_alive(state == 'busy' and session.owner or holder_of(session)) then
        keep_until(name, now + math.max(session.idle_ms, 1000))
    elseif state == 'busy' and not session.orphaned then
        -- The job's next reader will adopt it, if one comes while the guest still waits.
        redis.call('HSET', key(name), 'orphaned', 1)
        keep_until(name, now + session.patience_ms + session.idle_ms)
    elseif (state ~= 'busy' and is_overdue(session)) or suspend_after_snapshot(name, session) then
        keep_until(name, now + args.lease_ms)
    else
        lose(name, session, state == 'busy' and 'SandboxUnreachable' or 'SessionIdle')
        table.insert(reaped, name)
    end
end

local passed, to_save, unreached
if may_reap then
    passed, to_save, unreached = pass_deadlines(reaped)
end

for _, site in ipairs(args.sites) do
    local limit = math.max(args.limit - #to_destroy, 0)
    for _, ref in ipairs(redis.call('ZRANGEBYSCORE', key('doomed', site), '-inf', now, 'LIMIT', 0, limit)) do
        redis.call('ZADD', key('doomed', site), now + DESTROY_CLAIM_MS, ref)
        table.insert(to_destroy, ref)
    end
end

-- Hands out retired checkpoints for deletion, oldest first. A worker gets the checkpoints that it replaced itself,
-- since it has their manifests in memory, and those of workers that have gone.
local more = #due > 0 and #due == args.limit
for _, queue in ipairs({ key('retired'), key('retired', args.worker) }) do
    local pairs_due = redis.call('ZRANGEBYSCORE', queue, '-inf', now - args.retired_ms, 'LIMIT', 0, MAX_RETIRED)
    for _, pair in ipairs(pairs_due) do
        local checkpoint, successor = pair:match('^(.*)\n(.*)$')
        retire(checkpoint, successor ~= '' and successor or nil)
        redis.call('ZREM', queue, pair)
    end
    more = more or #pairs_due == MAX_RETIRED
end
return reply({ verdict = 'reaped', reaped = reaped, more = more, deferred = surveying ~= nil, looked = may_reap or nil,
    passed = passed, to_save = to_save, unreached = unreached })
