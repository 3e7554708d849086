-- Offers or finishes a job that runs beside its session's current one. It takes no claim on the session, and several
-- workers may run it at once: the guest gives it its effect once, and here the first result wins. Safe to repeat.
--
-- Without args.sandbox, it is an offer. Its verdicts are those of offer.lua, and:
--   ordinary  nothing runs that the job could overtake. Offer it with offer.lua, which restores and saves the session
--
-- With args.sandbox, the job has been sent there, and the arguments are those of finish.lua. args.count is the one
-- that the offer gave.
--
-- From prelude.lua: allow_when_full, args, contains, is_alive, key, LOST_TTL_MS, now, read, reply, workers_on
-- From state.lua: has_sandbox, state_of
-- From records.lua: conclude, earlier_use, failure, FIRST, note_refusal, outcome, pin, pin_name, remember, settle
-- From records.lua: has_expired, signal
-- From sessions.lua: CAUSES, change_session, is_overdue, keep_until, lose, note_activity, note_live, release_hold
-- From snapshots.lua: has_snapshot, note_change
-- From admission.lua: find_conflict
-- From eras.lua: current_era, has_answered

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
local _, surveying = current_era()
local name, job_key = args.session, key('job', args.id)
local job = read(job_key)
local session = read(key(name))
release_hold(name, session) -- The job may have waited as an ordinary one.
local known = outcome() or earlier_use(job)
if known then
    return args.sandbox and reply({ verdict = 'stale' }) or known
end
if surveying and not has_answered(session) then
    return reply({ verdict = args.sandbox and 'later' or 'wait' })
end

local function refuse(result)
    redis.call('DEL', job_key)
    return settle(result)
end

local function finish()
    allow_when_full()
    local is_same_sandbox = session.sandbox == args.sandbox
    if args.cause then
        if args.unstarted and job.grants == '1' then
            redis.call('DEL', job_key)
        end
        if is_same_sandbox and state_of(session) == 'idle' then -- Otherwise the current job's owner finds out.
            lose(name, session, 'SandboxGone')
        end
        return reply({ verdict = 'lost' })
    end
    if args.changes and not is_same_sandbox then
        return reply({ verdict = 'lost' })
    end
    change_session(name, session, args.changes)
    local result = ARGV[2] or cmsgpack.pack(args.refusal)
    if args.uses_id then
        remember(args.id, args.hash, ARGV[3] or result)
    else
        redis.call('DEL', job_key)
        note_refusal(ARGV[3] or result)
    end
    if is_same_sandbox then
        note_activity(name, session)
    end
    -- If the count has moved on, a later job has already reported the running programs.
    if is_same_sandbox and ARGV[2] and session.count + 1 == args.count then
        note_live(name, session, args.live)
        note_change(name, session, args.live ~= session.live and now or 0)
    end
    pin(args.record.log, pin_name(args.record.offset, args.record.time), args.id, FIRST, result)
    return reply({ verdict = 'result' })
end

local function grant()
    if job.concurrent_in then
        allow_when_full()
    end
    redis.call('HSET', job_key, 'hash', args.hash, 'user', args.user or '', 'caption', args.caption or '',
        'concurrent_in', session.sandbox)
    redis.call('PEXPIRE', job_key, LOST_TTL_MS)
    local grants = redis.call('HINCRBY', job_key, 'grants', 1)
    if args.has_effect and args.is_optional then
        redis.call('HSET', key(name), 'written_during', session.job or '')
    end
    if args.has_effect then
        note_change(name, session, now)
    end
    note_activity(name, session, args.wait_ms)
    return reply({
        verdict = 'run',
        sandbox = session.sandbox,
        ref = session.ref,
        options = session.options,
        count = session.count + 1,
        inherited = grants > 1,
        cancelled = signal('cancel') ~= false,
    })
end

-- The session's sandbox is on a site that the caller does not reach.
local function hand_over()
    local workers = workers_on(session.site)
    local worker = contains(workers, session.owner) and session.owner or workers[1]
    if worker or args.waited_ms < args.unreachable_ms then
        return reply({ verdict = 'wait', worker = worker, ref = session.ref })
    elseif job.concurrent_in and args.has_effect then
        return conclude(failure('interrupted', 'SandboxUnreachable', CAUSES.SandboxUnreachable))
    end
    return refuse(failure('unavailable', 'SandboxUnreachable', CAUSES.SandboxUnreachable))
end

-- Answers a job whose session has no sandbox, and so no programs. The job may wait, since the `spawn` that it refers to
-- may still be on its way.
local function answer_without_sandbox()
    local state = state_of(session)
    local is_gone = args.continues and (state == 'absent' or (state == 'lost' and not session.resetting))
    if args.waited_ms < args.wait_ms and not job.concurrent_in and not is_gone then
        return reply({ verdict = 'wait' })
    elseif (state == 'lost' and not session.resetting)
        or (state == 'absent' and (args.continues or job.concurrent_in)) then
        local cause = session.lost or 'SessionUnknown'
        return refuse(failure('session_lost', cause, CAUSES[cause] or 'the session was lost'))
    elseif args.op == 'update' then
        allow_when_full()
        change_session(name, session, args.changes)
        if redis.call('ZSCORE', key('idle'), name) then
            keep_until(name, now + session.idle_ms)
        end
        return conclude({ status = 'ok' })
    elseif args.op == 'list_processes' then
        return conclude({ status = 'ok', value = {} })
    end
    local why = state == 'absent' and 'there is no such session' or 'the session has no sandbox, so nothing runs in it'
    return refuse(failure('rejected', 'ProcessNotFound', 'process: ' .. why))
end

-- A suspended session's programs may live on in its snapshot, which only offer.lua restores.
local function is_ordinary()
    local state = state_of(session)
    return (args.is_optional and state ~= 'busy')
        or (state == 'suspended' and has_snapshot(session) and args.op ~= 'update')
end

local function offer()
    if job.session then -- offer.lua has claimed it.
        return reply({ verdict = 'ordinary' })
    elseif job.concurrent_in and job.concurrent_in ~= session.sandbox and args.has_effect then
        return conclude(failure('interrupted', 'SandboxGone', CAUSES.SandboxGone .. '; the outcome is unknown'))
    end
    if not job.concurrent_in or job.concurrent_in ~= session.sandbox then
        local refusal = find_conflict(session) or has_expired()
        if refusal then
            return refuse(refusal)
        elseif signal('cancel') then
            return conclude(failure('cancelled', 'Cancelled', 'the job was cancelled before it started'))
        elseif is_overdue(session) then
            return reply({ verdict = 'wait' }) -- Until reap.lua has closed or suspended it.
        elseif is_ordinary() and not args.early then
            redis.call('HDEL', job_key, 'concurrent_in', 'grants')
            return reply({ verdict = 'ordinary' })
        end
    end
    if args.early then
        return reply({ verdict = 'wait' })
    elseif not has_sandbox(session) then
        return answer_without_sandbox()
    end
    return contains(args.sites, session.site) and grant() or hand_over()
end

return args.sandbox and finish() or offer()
