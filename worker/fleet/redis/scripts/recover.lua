-- Brings Redis up to date with the journal of the guest in args.sandbox, on args.site, and marks it as checked. The
-- caller has verified the notes, which task/notes.c wrote. Without args.count, there is no journal.
--   args.gone         the sandbox has exited
--   args.count        how many jobs the guest has had
--   args.pending      it still has the last of them, running or with a result that nobody has acknowledged
--   args.description  the session that it was bound to
--   args.jobs         its latest jobs, oldest first. Each has a `start` and may have an `ending`, whose result is the
--                     part of ARGV[2] from `result_at` to `result_to`
-- `session` in the answer names the session, if it was behind.
--
-- From prelude.lua: allow_when_full, args, is_alive, is_sessionless, key, now, order_destruction, read, reply
-- From prelude.lua: LEVEL
-- From admission.lua: exclude_old_workers
-- From state.lua: has_sandbox, state_of
-- From records.lua: FIRST, is_answered, pin, pin_name, remember
-- From sessions.lua: add_to_history, drop_sandbox, keep_until, lose, release_job, remove_session, result_lost, rewrite
-- From sessions.lua: change_session, make_fork, note_live, with_lasting_fields, withdraw_job
-- From snapshots.lua: note_snapshot
-- From eras.lua: ANSWERED, check_surveyor, GONE

local refusal, era, surveying = check_surveyor()
if refusal then
    return reply({ verdict = refusal })
end
allow_when_full()
if redis.call('ZREM', key('unchecked', args.site), args.sandbox) == 0 then
    return reply({ verdict = 'checked' })
end
local listed = cmsgpack.unpack(redis.call('HGET', key('survey'), 'sandbox:' .. args.sandbox))
redis.call('HSET', key('survey'), 'sandbox:' .. args.sandbox, args.gone and GONE or ANSWERED)
if surveying then
    redis.call('HSET', key('fleet'), 'surveying', now)
end

local description, jobs = args.description, args.jobs
local name = listed.session or description and description.session
if not args.count or not name then
    return reply({ verdict = 'checked' })
end
local session = read(key(name))
local last = jobs[#jobs]
local current = args.pending and last and not last.ending and last.start

local function result_of(job)
    local ending = job.ending
    return ending and ending.result_at and ARGV[2]:sub(ending.result_at + 1, ending.result_to) or result_lost()
end

-- Does what finish.lua did for the job's id and its record.
local function restore_result(job)
    local start, ending, result = job.start, job.ending or { uses_id = true }, result_of(job)
    local known = read(key('job', start.id))
    if known.result or known.session then
        return
    end
    if ending.uses_id then
        redis.call('HSET', key('job', start.id), 'caption', ending.caption or '')
        remember(start.id, start.hash, result)
    end
    if not is_answered(start.record) then
        pin(start.record.log, pin_name(start.record.offset, start.record.time), start.id, FIRST, result)
    end
end

local function restore_results(after)
    for _, job in ipairs(jobs) do
        if job.start.count > after and job.start ~= current then
            restore_result(job)
        end
    end
end

-- Does what finish.lua did for the job's session.
local function restore_ending(job)
    local ending = job.ending or { uses_id = true }
    if job.ending then
        note_live(name, read(key(name)), ending.live, ending.checkpoint)
    end
    if ending.uses_id then
        add_to_history(name, ending.history, result_of(job))
        redis.call('HDEL', key(name), 'found', 'unrestored')
    end
    change_session(name, session, ending.changes)
    session.live = ending.live
    note_snapshot(name, session, ending.snapshot and ending.checkpoint, now)
    for _, copy in ipairs(ending.into or {}) do
        if surveying and redis.call('EXISTS', key('session', copy)) == 0 then
            make_fork(copy, session, ending.checkpoint)
        end
    end
end

-- Does what offer.lua did when it granted the claim.
local function restore_claim()
    redis.call('HSET', key(name), 'job', current.id, 'started', current.id, 'log', current.record.log,
        'offset', current.record.offset, 'time', current.record.time, 'claimant', '',
        'may_rerun', current.may_rerun and 1 or 0, 'patience_ms', current.patience_ms, 'claimed_at', now)
    redis.call('HSET', key('job', current.id), 'hash', current.hash, 'session', name, 'user', session.user,
        'runs', current.attempt - 1)
    redis.call('PERSIST', key('job', current.id))
    keep_until(name, now + math.min(session.idle_ms, 2 * current.patience_ms + args.lease_ms))
end

local function bring_forward()
    local known = tonumber(session.count)
    redis.call('HDEL', key(name), 'holder', 'held', 'held_log', 'held_token', 'held_era', 'stranded_at',
        'stranded_seen')
    if session.job then
        withdraw_job(session.job)
        release_job(name)
    end
    restore_results(known)
    for _, job in ipairs(jobs) do
        if job.start.count > known and job.start ~= current then
            restore_ending(job)
        end
    end
    local record = last.start.record -- See is_overtaken() in offer.lua.
    redis.call('HSET', key(name), 'recovered',
        cmsgpack.pack({ log = record.log, offset = record.offset, time = math.max(record.time, now) }))
    if jobs[1].start.count > known + 1 then
        redis.call('HDEL', key(name), 'found', 'unrestored')
    end
    -- The checkpoint that Redis had is left to expire, because a fork that nobody remembers may share its pieces.
    local checkpoint = (current or last.ending or {}).checkpoint
    if checkpoint then
        redis.call('HSET', key(name), 'checkpoint', checkpoint)
    else
        redis.call('HDEL', key(name), 'checkpoint')
    end
    if last.start.epoch > tonumber(session.epoch) then
        redis.call('HSET', key(name), 'epoch', last.start.epoch,
            'owner', is_alive(last.start.worker) and last.start.worker or '')
    end
    redis.call('HSET', key(name), 'count', args.count - (current and 1 or 0))
    keep_until(name, now + session.idle_ms)
    if current then
        restore_claim()
    elseif is_sessionless(name) then
        remove_session(name, session)
    end
end

local function is_doomed()
    local orders = key('doomed', args.site)
    return redis.call('ZSCORE', orders, listed.ref) or redis.call('ZSCORE', orders, description.ref)
end

-- Whether this sandbox was bound later than anything that Redis knows of the session, and restoring it would contradict
-- nothing that a caller has been told since.
local function is_newer()
    if current and redis.call('HEXISTS', key('job', current.id), 'result') == 1 then
        return false
    elseif not surveying then
        return state_of(session) == 'absent'
    end
    return redis.call('HEXISTS', key('survey'), name) == 0 and description.epoch > tonumber(session.epoch or 0)
end

local function has_job(id)
    for _, job in ipairs(jobs) do
        if job.start.id == id then
            return true
        end
    end
    return false
end

-- Does what bind() in offer.lua did, and before that, whatever ended the session's last sandbox.
local function restore_binding()
    session.checkpoint = nil
    if session.job and not has_job(session.job) then
        lose(name, session, 'SandboxGone')
    elseif has_sandbox(session) then
        withdraw_job(session.job)
        drop_sandbox(name, session)
    end
    local options = cjson.decode(description.options)
    local earlier = description.found == 'new' and {} or session
    session = {
        user = description.user or '',
        options = description.options,
        sandbox = args.sandbox,
        ref = description.ref,
        site = args.site,
        idle_ms = math.floor(options.idle_timeout_s * 1000),
        count = 0,
        epoch = 0,
        level = LEVEL,
        found = description.found,
        unrestored = description.lost,
        durable = options.durable and not is_sessionless(name) and 1 or nil,
        network = (options.network or options.hosts) and 1 or nil,
    }
    with_lasting_fields(session, earlier).created = earlier.created or description.epoch
    exclude_old_workers(options)
    rewrite(name, session)
    redis.call('SADD', key('site', args.site), name)
    redis.call('SADD', key('sandboxes'), args.sandbox)
    redis.call(description.found == 'restored' and 'PERSIST' or 'DEL', key('history', name))
end

if session.sandbox ~= args.sandbox then
    if not description or not last then
        return reply({ verdict = 'checked' })
    elseif is_doomed() or not is_newer() then
        restore_results(0)
        order_destruction(description.ref)
        return reply({ verdict = 'checked' })
    end
    restore_binding()
end

if args.count == tonumber(session.count) and session.job and tonumber(session.claimed_at or 0) < era then
    -- The guest never saw this job, and now refuses the claim. It may have ended in a refusal that Redis has lost.
    withdraw_job(session.job)
    release_job(name)
    keep_until(name, now + session.idle_ms)
end
if args.count <= tonumber(session.count) or not last then
    return reply({ verdict = 'checked' })
end
local behind = not current or current.id ~= session.job
bring_forward()
return reply({ verdict = 'checked', session = behind and name or nil })
