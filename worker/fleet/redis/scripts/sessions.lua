-- How a session and its current job end.
--
-- From prelude.lua: allow_when_full, args, is_sessionless, key, LOST_TTL_MS, now, order_destruction, read, retire
-- From state.lua: has_sandbox, state_of
-- From records.lua: failure, FIRST, pin, pin_name, remember

local MAX_ATTEMPTS = 3

local CAUSES = {
    SessionUnknown = 'the job continues a session that does not exist',
    SessionIdle = 'the session was idle for longer than its idle timeout',
    SandboxGone = 'the sandbox exited or was removed',
    SandboxUnreachable = 'no worker could reach the sandbox',
    SandboxUnresponsive = 'the sandbox stopped answering',
    StateMismatch = 'Redis and the sandbox disagree about which jobs have run',
    CheckpointUnusable = 'the checkpoint has expired, is damaged or could not be loaded',
    TooManyAttempts = 'three workers died while they held one job',
}

local function keep_until(name, deadline)
    redis.call('ZADD', key('idle'), deadline, name)
end

local function rewrite(name, session)
    local flat = {}
    for field, value in pairs(session) do
        table.insert(flat, field)
        table.insert(flat, value)
    end
    redis.call('DEL', key(name))
    redis.call('HSET', key(name), unpack(flat))
    if not is_sessionless(name) then
        redis.call('ZADD', key('sessions'), 0, name) -- In the order of their names, for listing.
    end
end

local function drop_sandbox(name, session)
    if has_sandbox(session) then
        order_destruction(session.ref)
        redis.call('SREM', key('site', session.site), name)
    end
end

local function remove_session(name, session)
    drop_sandbox(name, session)
    retire(session.checkpoint)
    redis.call('DEL', key(name), key('history', name))
    redis.call('ZREM', key('sessions'), name)
    redis.call('ZREM', key('idle'), name)
end

local function mark_lost(name, session, cause)
    remove_session(name, session)
    if not is_sessionless(name) then
        redis.call('HSET', key(name), 'lost', cause, 'user', session.user, 'options', session.options or '')
        redis.call('PEXPIRE', key(name), LOST_TTL_MS)
    end
end

-- Leaves a session that is only a checkpoint. Unless it is durable, it still falls idle.
local function suspend(name, session, checkpoint)
    local kept = { user = session.user, options = session.options, idle_ms = session.idle_ms }
    kept.durable, kept.checkpoint = session.durable, checkpoint
    rewrite(name, kept)
    if session.durable then
        redis.call('ZREM', key('idle'), name)
        redis.call('PEXPIRE', key(name), args.checkpoint_ttl_ms + LOST_TTL_MS)
        redis.call('PEXPIRE', key('history', name), args.checkpoint_ttl_ms)
        -- A session that expires stays in the index, so each suspension checks the two names after its own.
        for _, other in ipairs(redis.call('ZRANGEBYLEX', key('sessions'), '(' .. name, '+', 'LIMIT', 0, 2)) do
            if redis.call('EXISTS', key(other)) == 0 then
                redis.call('ZREM', key('sessions'), other)
            end
        end
    else
        keep_until(name, now + session.idle_ms)
    end
end

-- Whether the checkpoint may stand in for the sandbox that is lost.
local function is_restorable(session, cause, unstarted)
    if not session.checkpoint or cause == 'StateMismatch' or cause == 'CheckpointUnusable' then
        return false
    end
    return session.durable or (cause ~= 'SessionIdle' and (unstarted or state_of(session) ~= 'busy'))
end

local function release_job(name)
    redis.call('HDEL', key(name), 'job', 'log', 'offset', 'time', 'claimant', 'may_rerun', 'patience_ms', 'orphaned',
        'claimed_at')
end

local function interruption(session, job, cause)
    local result = failure('interrupted', cause, CAUSES[cause] .. '; the outcome of the job is unknown')
    result.session_state = session.found or 'kept'
    result.ran_on = {
        worker = session.owner ~= '' and session.owner or nil,
        backend = cjson.decode(session.ref).backend,
        image = cjson.decode(session.options).image,
        sandbox = session.sandbox,
        attempt = (job.runs or 0) + 1,
    }
    return cmsgpack.pack(result)
end

-- Gives up the sandbox. The current job is offered again if a second run would go unnoticed, or else is interrupted.
local function lose(name, session, cause, unstarted)
    allow_when_full()
    local again = false
    if state_of(session) == 'busy' then
        local job_key = key('job', session.job)
        local job = read(job_key)
        local runs = (job.runs or 0) + (unstarted and 0 or 1)
        again = unstarted or (session.may_rerun == '1' and runs < MAX_ATTEMPTS and cause ~= 'TooManyAttempts')
        if again then
            redis.call('HDEL', job_key, 'session')
            redis.call('HSET', job_key, 'runs', runs)
            redis.call('PEXPIRE', job_key, LOST_TTL_MS)
        else
            local result = interruption(session, job, cause)
            remember(session.job, job.hash or '', result)
            if session.log then
                pin(session.log, pin_name(session.offset, session.time), session.job, FIRST, result)
            end
        end
    end
    if is_restorable(session, cause, unstarted) then
        drop_sandbox(name, session)
        suspend(name, session, session.checkpoint)
    elseif again and session.found == 'new' then
        remove_session(name, session) -- No caller has seen it.
    else
        mark_lost(name, session, cause)
    end
end
