-- How a session and its current job end.
--
-- From prelude.lua: allow_when_full, args, HISTORY_LENGTH, is_sessionless, key, LOST_TTL_MS, now, read
-- From prelude.lua: order_destruction
-- From state.lua: has_sandbox, state_of
-- From records.lua: failure, FIRST, pin, pin_name, remember
-- From snapshots.lua: can_snapshot, note_snapshot, with_snapshot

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
    DeadlinePassed = "the session's deadline has passed",
}

-- The one cause that is the code's fault. A session records it as SandboxGone, which every release can explain.
local OUT_OF_MEMORY = 'SandboxOutOfMemory'

local function keep_until(name, deadline)
    redis.call('ZADD', key('idle'), deadline, name)
end

-- Undoes keep_alive() of offer.lua, if that was for the job that is offered.
local function release_hold(name, session)
    if session.held == args.id then
        redis.call('HDEL', key(name), 'holder', 'held', 'held_log', 'held_token', 'held_era')
    end
end

-- Keeps a session from falling idle during a concurrent job or, with `forwarded`, a connection to a port. The activity
-- is expected to last for `lasting_ms`.
local function note_activity(name, session, lasting_ms, forwarded)
    local ends = now + (lasting_ms or 0)
    if session.idle_since then
        redis.call('HDEL', key(name), 'idle_since', 'deadline_saves')
    end
    if tonumber(redis.call('ZSCORE', key('idle'), name) or 0) < ends + session.idle_ms then
        keep_until(name, ends + session.idle_ms)
    end
    if forwarded then
        redis.call('HSET', key(name), 'forwarded_until', ends)
    elseif ends > math.max(now, session.awaited_until or 0) then
        redis.call('HSET', key(name), 'awaited_until', ends) -- For finish.lua, which sets the deadline anew.
    end
end

-- `live` is a JSON list of the spawned programs that are running, or nil. Unless the session has just been `saved`, its
-- checkpoint may lack the files of those that have ended.
local function note_live(name, session, live, saved)
    if session.live and live ~= session.live and session.checkpoint and not saved then
        redis.call('HSETNX', key(name), 'written_during', '')
    end
    if live and live ~= session.live then
        redis.call('HSET', key(name), 'live', live)
    elseif session.live and not live then
        redis.call('HDEL', key(name), 'live')
    end
end

-- Whether the sandbox holds something that its checkpoint may lack.
local function has_live_state(session)
    return session.live or session.written_during or (session.forwarded_until and session.forwarded_until - now > 0)
end

local function may_rerun_unnoticed(session)
    return session.may_rerun == '1' and not has_live_state(session)
end

-- Adds the names of what its checkpoint may lack to a JSON list, which may be nil.
local function with_unsaved(list, session)
    if not has_live_state(session) and not session.unsaved then
        return list
    end
    local names = cjson.decode(list or '[]')
    for _, unsaved in ipairs(cjson.decode(session.unsaved or '[]')) do
        table.insert(names, unsaved)
    end
    for _, process in ipairs(cjson.decode(session.live or '[]')) do
        table.insert(names, 'process ' .. process)
    end
    if session.written_during then
        table.insert(names, 'any file change after the checkpoint')
    end
    if tonumber(session.forwarded_until or 0) > now then
        table.insert(names, 'forwarded connections')
    end
    return cjson.encode(names)
end

-- Queues a checkpoint that no session names any more. reap.lua has it deleted only after a delay, because the session
-- would name it again if Redis lost this write.
local function retire_later(checkpoint, successor)
    if checkpoint and checkpoint ~= successor then
        redis.call('ZADD', key('retired', args.worker), 'NX', now, checkpoint .. '\n' .. (successor or ''))
        redis.call('PEXPIRE', key('retired', args.worker), LOST_TTL_MS)
    end
end

-- Describes an idle session to the worker that is to save it outside a job. See upkeep/rescues.h.
local function order_save(name, session)
    redis.call('HSET', key(name), 'save_began', now)
    return {
        session = name,
        ref = session.ref,
        options = session.options,
        epoch = tonumber(session.epoch),
        count = tonumber(session.count),
        began = now,
    }
end

-- Makes such a save the session's checkpoint.
local function take_save(name, session, save)
    retire_later(session.checkpoint, save.checkpoint)
    redis.call('HSET', key(name), 'checkpoint', save.checkpoint)
    redis.call('HDEL', key(name), 'written_during')
    session.checkpoint, session.written_during = save.checkpoint, nil
    note_snapshot(name, session, save.snapshot and save.checkpoint, save.began)
end

-- Schedules a snapshot and then a suspension for an idle durable session whose backend has snapshots. deadlines.lua
-- does both, unless the session is used first. Returns false for any other session.
local function suspend_after_snapshot(name, session)
    if state_of(session) ~= 'idle' or not session.durable or not can_snapshot(session) then
        return false
    end
    if redis.call('HSETNX', key(name), 'idle_since', now) == 1 then
        redis.call('ZADD', key('deadlines'), now, name)
    end
    return true
end

-- `change` is `add`, `clear` or nil.
local function add_to_history(name, change, result)
    if change == 'clear' then
        redis.call('DEL', key('history', name))
    elseif change == 'add' and redis.call('LPUSH', key('history', name), result) > HISTORY_LENGTH then
        redis.call('RPOP', key('history', name))
    end
end

-- Copies into `to` what a session keeps whatever becomes of its sandbox, and returns it.
local function with_lasting_fields(to, session)
    to.labels, to.created, to.deadline = session.labels, session.created, session.deadline
    to.on_deadline = session.on_deadline
    return to
end

local function is_overdue(session)
    return session.deadline and session.deadline - now <= 0
end

-- The session's labels with those of the JSON text `changes`, in which a null removes one.
local function merged_labels(session, changes)
    local labels = cjson.decode(session.labels or '{}')
    for label, value in pairs(cjson.decode(changes)) do
        labels[label] = value ~= cjson.null and value or nil
    end
    return labels
end

local function set_deadline(name, session, deadline)
    session.deadline = deadline
    redis.call('HDEL', key(name), 'deadline', 'deadline_saves', 'deadline_seen')
    if deadline then
        redis.call('HSET', key(name), 'deadline', deadline)
        redis.call('ZADD', key('deadlines'), deadline, name)
    else
        redis.call('ZREM', key('deadlines'), name)
    end
end

-- `changes` comes from task/session_changes.c, and may be nil.
local function change_session(name, session, changes)
    if not changes then
        return
    elseif changes.labels then
        session.labels = cjson.encode(merged_labels(session, changes.labels))
        redis.call('HSET', key(name), 'labels', session.labels)
    end
    if changes.on_deadline then
        session.on_deadline = changes.on_deadline
        redis.call('HSET', key(name), 'on_deadline', changes.on_deadline)
    end
    local deadline = changes.deadline_ms and changes.deadline_ms > 0 and now + changes.deadline_ms or nil
    local is_sooner = deadline and deadline < tonumber(session.deadline or 0)
    if changes.deadline_ms and not (changes.extend_only and is_sooner) then
        set_deadline(name, session, deadline)
    end
end

local function write_anew(name, session)
    local flat = {}
    for field, value in pairs(session) do
        table.insert(flat, field)
        table.insert(flat, value)
    end
    redis.call('DEL', key(name))
    redis.call('HSET', key(name), unpack(flat))
    if session.deadline then
        redis.call('ZADD', key('deadlines'), session.deadline, name)
    end
end

local function rewrite(name, session)
    write_anew(name, session)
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
    retire_later(session.checkpoint)
    redis.call('DEL', key(name), key('history', name))
    redis.call('ZREM', key('sessions'), name)
    redis.call('ZREM', key('idle'), name)
    if session.deadline then
        redis.call('ZREM', key('deadlines'), name)
    end
end

local function mark_lost(name, session, cause)
    remove_session(name, session)
    if not is_sessionless(name) then
        local kept = { lost = cause, user = session.user, options = session.options or '' }
        write_anew(name, cause == 'DeadlinePassed' and kept or with_lasting_fields(kept, session))
        redis.call('PEXPIRE', key(name), LOST_TTL_MS)
    end
end

-- Rewrites the session as a checkpoint with no sandbox. Its idle timeout still applies, unless the session is durable
-- or is suspended `by` a request or its deadline.
local function suspend(name, session, checkpoint, by)
    local kept = { user = session.user, options = session.options, idle_ms = session.idle_ms }
    with_lasting_fields(kept, session)
    kept.suspended_by, kept.suspended_at = by, now
    kept.durable, kept.checkpoint, kept.unsaved = session.durable, checkpoint, with_unsaved(nil, session)
    rewrite(name, with_snapshot(kept, session))
    if session.durable or by then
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

-- For a `suspend` job, and for a deadline. The session may be suspended already.
local function suspend_until_used(name, session, checkpoint, by)
    drop_sandbox(name, session)
    set_deadline(name, session, nil)
    suspend(name, session, checkpoint, by)
end

-- A fork has its parent's labels, but not its deadline.
local function make_fork(copy, session, checkpoint)
    local fork = {}
    for field, value in pairs(session) do
        fork[field] = value
    end
    fork.created, fork.deadline, fork.changed_at = now, nil, nil
    suspend('session:' .. copy, fork, checkpoint)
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
        'claimed_at', 'started', 'vanished')
end

-- Makes a claimed job, if there is one, a job that has not started.
local function withdraw_job(id)
    if id then
        redis.call('HDEL', key('job', id), 'session')
        redis.call('PEXPIRE', key('job', id), LOST_TTL_MS)
    end
end

local function result_lost()
    local message = 'the job has had its turn, but Redis has lost its result'
    return cmsgpack.pack(failure('interrupted', 'ResultLost', message))
end

local function interruption(session, job, cause)
    local result
    if cause == OUT_OF_MEMORY then
        result = failure('out_of_memory', cause, 'the job used up sandbox.memory_mb, and its sandbox was killed')
        result.exit_code = 137
    else
        result = failure('interrupted', cause, CAUSES[cause] .. '; the outcome of the job is unknown')
    end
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
        local final = cause == 'TooManyAttempts' or cause == OUT_OF_MEMORY
        again = unstarted or (may_rerun_unnoticed(session) and runs < MAX_ATTEMPTS and not final)
        if again then
            redis.call('HSET', job_key, 'runs', runs)
            withdraw_job(session.job)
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
        mark_lost(name, session, cause == OUT_OF_MEMORY and 'SandboxGone' or cause)
    end
end

-- Ends a current job that no worker will ever finish. If recover.lua has heard from the guest that it started the job,
-- only the result is lost. Otherwise nothing is known of the sandbox's state.
local function end_forgotten_job(name, session)
    if session.started ~= session.job or is_sessionless(name) then
        session.log = nil
        return lose(name, session, 'StateMismatch')
    end
    allow_when_full()
    remember(session.job, redis.call('HGET', key('job', session.job), 'hash') or '', result_lost())
    release_job(name)
    redis.call('HDEL', key(name), 'checkpoint', 'found', 'unrestored')
    redis.call('HINCRBY', key(name), 'count', 1)
    keep_until(name, now + session.idle_ms)
end
