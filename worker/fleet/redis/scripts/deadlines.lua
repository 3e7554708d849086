-- Closes or suspends the sessions whose deadlines have passed. It is a part of reap.lua. An overdue session starts
-- no job until then. A session's score in `deadlines` is when it should next be looked at.
-- It also saves and suspends the idle sessions of suspend_after_snapshot(), which may start a job meanwhile.
--   args.saving  the sessions that the caller is saving
--   args.saved   checkpoints that it has written, as in upkeep/rescues.h
--   args.failed  the sessions whose saves have failed in a way that would happen again
--   args.saves   how many more sessions it can save
--
-- From prelude.lua: args, contains, FORMAT, key, LOST_TTL_MS, now, read, workers_on
-- From state.lua: has_sandbox, state_of
-- From sessions.lua: is_overdue, lose, mark_lost, MAX_ATTEMPTS, order_save, set_deadline, suspend_until_used
-- From sessions.lua: retire_later, take_save

local MAX_OVERDUE = 100 -- In one call.
local LOOK_AGAIN_MS = 250
local SAVING_MAX_MS = 15 * 60 * 1000 -- An outage of the store that is shorter costs no session.

local function look_again(name, after_ms)
    redis.call('ZADD', key('deadlines'), now + after_ms, name)
end

-- As control.lua does.
local function cancel_current_job(session)
    if redis.call('HSETNX', key('signals', session.job), 'cancel', '') == 1 then
        redis.call('PEXPIRE', key('signals', session.job), LOST_TTL_MS)
        local mail = cmsgpack.pack({ v = FORMAT, type = 'signal', id = session.job })
        redis.call('PUBLISH', key('mail', (session.owner or ''):match('^[^+]+')), mail)
    end
end

-- Since when the session has been due, or nil.
local function due_since(session)
    local idle_since = state_of(session) == 'idle' and session.idle_since or nil
    return tonumber(is_overdue(session) and session.deadline or idle_since)
end

-- Whether to keep trying to save the session. The time limit counts from the first call here, not from the deadline,
-- since the whole fleet may have been down then.
local function can_be_saved(name, session)
    if not has_sandbox(session) or tonumber(session.deadline_saves or 0) >= MAX_ATTEMPTS then
        return false
    end
    redis.call('HSETNX', key(name), 'deadline_seen', now)
    return now - (session.deadline_seen or now) < (workers_on(session.site)[1] and SAVING_MAX_MS or args.unreachable_ms)
end

-- Closes or suspends a session that is due. Adds {session, action} to `passed` if its deadline has passed, and
-- otherwise adds the idle session's name to `reaped`.
local function end_session(name, session, passed, reaped)
    if not is_overdue(session) then
        set_deadline(name, session, session.deadline)
        lose(name, session, 'SessionIdle')
        return table.insert(reaped, name)
    end
    local suspends = session.on_deadline == 'suspend' and session.checkpoint
    if suspends then
        suspend_until_used(name, session, session.checkpoint, session.suspended_by or 'deadline')
    else
        mark_lost(name, session, 'DeadlinePassed')
    end
    table.insert(passed, { session = name, action = suspends and 'suspend' or 'close' })
end

-- This call may be a repeat. So a checkpoint is deleted only while the session shows that it was never taken.
local function take_saves(passed, reaped)
    for _, name in ipairs(args.saving or {}) do
        if due_since(read(key(name))) then
            look_again(name, args.lease_ms)
        end
    end
    for _, name in ipairs(args.failed or {}) do
        if is_overdue(read(key(name))) then
            redis.call('HINCRBY', key(name), 'deadline_saves', 1)
        end
    end
    for _, save in ipairs(args.saved or {}) do
        local session = read(key(save.session))
        local since = due_since(session)
        if since and save.began >= since and state_of(session) == 'idle' and session.sandbox == save.sandbox
            and tonumber(session.count) == save.count then
            take_save(save.session, session, save)
            end_session(save.session, session, passed, reaped)
        elseif tonumber(session.save_began) == save.began then
            retire_later(save.checkpoint)
        end
    end
end

-- Returns `passed`, the sessions that the caller is to save, and sandboxes whose engines it should dial. Each is nil if
-- it is empty.
local function pass_deadlines(reaped)
    local passed, to_save, unreached = {}, {}, {}
    take_saves(passed, reaped)
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', key('deadlines'), '-inf', now, 'LIMIT', 0, MAX_OVERDUE)) do
        local session = read(key(name))
        if not due_since(session) then -- It has been used, its key has expired, or Redis's clock has gone back.
            set_deadline(name, session, session.deadline)
        elseif state_of(session) == 'busy' then
            cancel_current_job(session)
            look_again(name, LOOK_AGAIN_MS)
        elseif (is_overdue(session) and session.on_deadline ~= 'suspend') or not can_be_saved(name, session) then
            end_session(name, session, passed, reaped)
        elseif contains(args.sites, session.site) and #to_save < args.saves then
            -- An idle session has a checkpoint to fall back on, so each of its attempts counts.
            redis.call('HINCRBY', key(name), 'deadline_saves', is_overdue(session) and 0 or 1)
            look_again(name, args.lease_ms)
            table.insert(to_save, order_save(name, session))
        else
            look_again(name, 0) -- Requeue the session behind the others, for a worker that can save it.
            unreached[#unreached + 1] = not workers_on(session.site)[1] and session.ref or nil
        end
    end
    return passed[1] and passed, to_save[1] and to_save, unreached[1] and unreached
end
