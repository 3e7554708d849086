-- Closes or suspends the sessions whose deadlines have passed. It is a part of reap.lua. Until it has dealt with a
-- session, that starts no job. A session's score in `deadlines` is when it should next be looked at.
--   args.saving  the sessions that the caller is saving
--   args.saved   checkpoints that it has written, as {session, sandbox, count, checkpoint}
--   args.saves   how many more sessions it can save
--
-- From prelude.lua: args, contains, FORMAT, key, LOST_TTL_MS, now, read, workers_on
-- From state.lua: has_sandbox, state_of
-- From sessions.lua: is_overdue, mark_lost, MAX_ATTEMPTS, retire_later, set_deadline, suspend_until_used

local MAX_OVERDUE = 100 -- In one call.
local LOOK_AGAIN_MS = 250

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

local function can_be_saved(session)
    return has_sandbox(session) and tonumber(session.deadline_saves or 0) < MAX_ATTEMPTS
        and (workers_on(session.site)[1] or now - session.deadline < args.unreachable_ms)
end

-- `passed` lists {session, action} for those that it is done with.
local function end_session(name, session, passed)
    local suspends = session.on_deadline == 'suspend' and session.checkpoint
    if suspends then
        suspend_until_used(name, session, session.checkpoint, session.suspended_by or 'deadline')
    else
        mark_lost(name, session, 'DeadlinePassed')
    end
    table.insert(passed, { session = name, action = suspends and 'suspend' or 'close' })
end

-- A checkpoint that is not taken is left to expire, as in evict.lua.
local function take_saves(passed)
    for _, name in ipairs(args.saving or {}) do
        if is_overdue(read(key(name))) then
            look_again(name, args.lease_ms)
        end
    end
    for _, save in ipairs(args.saved or {}) do
        local session = read(key(save.session))
        if is_overdue(session) and state_of(session) == 'idle' and session.sandbox == save.sandbox
            and tonumber(session.count) == save.count then
            retire_later(session.checkpoint, save.checkpoint)
            session.checkpoint, session.written_during = save.checkpoint, nil
            end_session(save.session, session, passed)
        end
    end
end

-- Returns `passed`, and the sessions that the caller is to save. Each is nil if it is empty.
local function pass_deadlines()
    local passed, to_save = {}, {}
    take_saves(passed)
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', key('deadlines'), '-inf', now, 'LIMIT', 0, MAX_OVERDUE)) do
        local session = read(key(name))
        if not is_overdue(session) then -- Its key has expired, or Redis's clock has gone back.
            set_deadline(name, session, session.deadline)
        elseif state_of(session) == 'busy' then
            cancel_current_job(session)
            look_again(name, LOOK_AGAIN_MS)
        elseif session.on_deadline ~= 'suspend' or not can_be_saved(session) then
            end_session(name, session, passed)
        elseif contains(args.sites, session.site) and #to_save < args.saves then
            redis.call('HINCRBY', key(name), 'deadline_saves', 1)
            look_again(name, args.lease_ms)
            table.insert(to_save, {
                session = name,
                ref = session.ref,
                options = session.options,
                epoch = tonumber(session.epoch),
                count = tonumber(session.count),
            })
        else
            look_again(name, 0) -- Behind the others, for a worker that can save it.
        end
    end
    return passed[1] and passed, to_save[1] and to_save
end
