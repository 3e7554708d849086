-- Decides what the caller does with the job at the head of a session's queue. Safe to repeat. The verdicts:
--   fenced     the caller's lease is over
--   answered   the broker has this record's reply already
--   result     here is the record's result
--   wait       not yet; `blocker` is the session's current job, `worker` should be handed this one, and `ref` is a
--              sandbox that the caller cannot reach
--   provision  come back with a sandbox that has these options, restored from `checkpoint` if there is one,
--              and if possible from its `snapshot`
--   slot       come back with a slot to run it in
--   exclusive  this is the job's last attempt; come back when the caller runs no other job's
--   capped     the job's user is at the `cap` of jobs or sandboxes. If that is `passing`, no session has to be closed
--   run        the job is the caller's
--
-- From prelude.lua: allow_when_full, args, contains, is_alive, is_sessionless, is_steady, key, now, read, reply
-- From prelude.lua: is_caller_alive, LEVEL, workers_on
-- From state.lua: has_sandbox, state_of
-- From records.lua: conclude, earlier_use, failure, has_expired, outcome, settle, signal
-- From sessions.lua: CAUSES, keep_until, lose, mark_lost, MAX_ATTEMPTS, remove_session, rewrite
-- From sessions.lua: end_forgotten_job, has_live_state, result_lost, with_unsaved
-- From sessions.lua: is_overdue, release_hold, suspend_until_used, with_lasting_fields
-- From snapshots.lua: can_snapshot, has_snapshot, lost_since_snapshot, lost_without_snapshot, with_snapshot
-- From admission.lua: exclude_old_workers, find_conflict
-- From caps.lua: cancel_reservations, end_reservations, reserve_permits
-- From eras.lua: current_era, has_answered, is_checked, may_have_ended, note_in_survey

local name = args.session
local era, surveying
local job, session
local is_current -- Whether the job is its session's current one, which some worker has claimed.

local function member(worker)
    local packed = worker and redis.call('HGET', key('members'), worker)
    return packed and cmsgpack.unpack(packed) or nil
end

-- Replies with `answer`, and records that the caller holds a waiting job, so that reap.lua does not end the session as
-- idle. The hold lapses when the partition is next opened, since the job's record may be gone by then. It also lapses
-- with the era, since the job's result may have been lost.
local function keep_alive(answer)
    if has_sandbox(session) and not is_current then
        local token = redis.call('HGET', key('progress', args.record.log), 'token') or ''
        if session.holder ~= args.worker or session.held ~= args.id or session.held_token ~= token
            or tonumber(session.held_era) ~= era then
            allow_when_full()
            redis.call('HSET', key(name), 'holder', args.worker, 'held', args.id, 'held_log', args.record.log,
                'held_token', token, 'held_era', era)
        end
    end
    return reply(answer)
end

local function stop_keeping_alive()
    cancel_reservations()
    release_hold(name, session)
end

local function refuse(result)
    stop_keeping_alive()
    redis.call('DEL', key('job', args.id)) -- An attempt that left no trace does not use up the id.
    return settle(result)
end

local function next_epoch()
    return math.max((session.epoch or 0) + 1, now) -- The clock keeps it above any epoch that Redis has lost.
end

-- Whether a second run of the job would have no effect that anybody could see.
local function may_rerun()
    return not args.tools and not session.network and not has_live_state(session)
        and (is_sessionless(name) or (session.durable and (session.checkpoint or session.found)))
end

local function grant()
    local history = args.history_limit and redis.call('LRANGE', key('history', name), 0, args.history_limit - 1)
    return reply({
        verdict = 'run',
        sandbox = session.sandbox,
        ref = session.ref,
        options = session.options,
        epoch = tonumber(session.epoch),
        era = era,
        record = is_current and { log = session.log, offset = tonumber(session.offset), time = tonumber(session.time) }
            or nil,
        may_rerun = may_rerun() and true,
        count = session.count + 1,
        attempt = (job.runs or 0) + 1,
        found = session.found or 'kept',
        lost = session.unrestored,
        durable = session.durable ~= nil,
        checkpoint = session.checkpoint,
        moved = session.moved,
        inherited = session.claimant ~= args.claimant,
        cancelled = is_current and signal('cancel') ~= false,
    }, history)
end

local function claim()
    if session.owner ~= args.worker then
        session.epoch, session.moved = next_epoch(), session.owner ~= nil
    end
    session.claimant = args.claimant
    redis.call('HSET', key(name), 'job', args.id, 'owner', args.worker, 'epoch', session.epoch,
        'log', args.record.log, 'offset', args.record.offset, 'time', args.record.time, 'claimant', args.claimant,
        'may_rerun', may_rerun() and 1 or 0, 'patience_ms', args.patience_ms, 'claimed_at', now)
    if session.holder or session.stranded_at or session.rescuer then
        redis.call('HDEL', key(name), 'holder', 'held', 'held_log', 'held_token', 'held_era', 'stranded_at',
            'stranded_seen', 'rescuer') -- A drain that has saved the session must save it again.
    end
    if session.idle_since then
        redis.call('HDEL', key(name), 'idle_since', 'deadline_saves')
    end
    redis.call('HSET', key('job', args.id), 'hash', args.hash, 'session', name, 'user', args.user or '',
        'caption', args.caption or '')
    if job.hash then
        redis.call('PERSIST', key('job', args.id))
    end
    end_reservations()
    return grant()
end

-- Gives the caller's spare sandbox to a session that has none.
local function bind()
    local options = session.options and session.options ~= '' and session.options or args.options
    local spare, checkpoint = args.spare, session.checkpoint
    local decoded = cjson.decode(options)
    local refusal = exclude_old_workers(decoded)
    local capped = not refusal and reserve_permits(true)
    if refusal then
        return refuse(refusal)
    elseif capped then
        return reply(capped)
    elseif not spare or spare.options ~= options or spare.checkpoint ~= checkpoint
        or redis.call('SISMEMBER', key('spares', args.worker), spare.id) == 0 then
        return reply({ verdict = 'provision', options = options, checkpoint = checkpoint,
            snapshot = has_snapshot(session) or nil })
    end
    local expected = (state_of(session) == 'lost' or args.continues) and not is_sessionless(name)
    local earlier = session
    session = {
        user = args.user or '',
        options = options,
        sandbox = spare.id,
        ref = spare.ref,
        site = spare.site,
        idle_ms = spare.idle_ms,
        count = 0,
        found = checkpoint and 'restored' or expected and 'restarted' or 'new',
        checkpoint = checkpoint,
        unrestored = with_unsaved(spare.lost, session),
        level = LEVEL,
        durable = decoded.durable and not is_sessionless(name) and 1 or nil,
        network = (decoded.network or decoded.hosts) and 1 or nil,
    }
    with_lasting_fields(session, earlier).created = earlier.created or now
    if spare.snapshot then
        with_snapshot(session, earlier)
        session.live, session.unrestored = earlier.snapshot_live, lost_since_snapshot(earlier)
    elseif checkpoint and can_snapshot(session) then
        session.unrestored = lost_without_snapshot(session.unrestored)
    end
    redis.call('SADD', key('site', spare.site), name) -- First, as a full Redis must refuse this.
    rewrite(name, session)
    redis.call('PERSIST', key('history', name))
    redis.call('SMOVE', key('spares', args.worker), key('sandboxes'), spare.id)
    keep_until(name, now + spare.idle_ms)
    return claim()
end

local decide

local function start_over(cause)
    lose(name, session, cause)
    return decide()
end

-- The caller holds the claim already, and has lost track of it.
local function resume()
    allow_when_full()
    if args.renew_epoch then
        session.epoch = next_epoch()
    end
    if session.claimant ~= args.claimant then
        session.claimant = ''
    end
    redis.call('HSET', key(name), 'epoch', session.epoch, 'claimant', session.claimant, 'claimed_at', now)
    return grant()
end

-- The current job's owner has died or is draining.
local function adopt()
    local died = session.owner ~= '' and not is_alive(session.owner)
    local deaths = (job.deaths or 0) + (died and 1 or 0)
    if deaths >= MAX_ATTEMPTS then
        return start_over('TooManyAttempts')
    elseif deaths == MAX_ATTEMPTS - 1 and not args.exclusive then
        return reply({ verdict = 'exclusive' })
    elseif not args.may_adopt then
        return reply({ verdict = 'slot' })
    end
    allow_when_full()
    session.epoch, session.claimant = next_epoch(), ''
    redis.call('HSET', key(name), 'owner', args.worker, 'epoch', session.epoch, 'claimant', '', 'claimed_at', now)
    redis.call('HDEL', key(name), 'orphaned', 'stranded_at', 'stranded_seen')
    redis.call('HSET', key('job', args.id), 'deaths', deaths)
    return grant()
end

-- No live worker reaches the sandbox. It may well exist still, so the session is given up only if it must be. With
-- `unchecked`, no worker has reached it since Redis may have lost writes, so the job may already have run.
local function wait_until_reached(unchecked)
    allow_when_full()
    local watched = session.stranded_seen and now - session.stranded_seen < args.unreachable_ms + args.lease_ms
    local since = watched and session.stranded_at or now
    redis.call('HSET', key(name), 'stranded_at', since, 'stranded_seen', now)
    local saved, patience = session.checkpoint and not is_current, args.unreachable_ms
    if saved and not unchecked then -- A checkpoint exists, so wait only long enough to dial the engine.
        patience = cjson.decode(session.ref).address == '' and 0 or math.min(args.lease_ms, patience)
    end
    if now - since < patience or (unchecked and surveying) then
        return keep_alive({ verdict = 'wait', ref = session.ref })
    elseif is_current or saved or args.restart then
        return start_over('SandboxUnreachable')
    elseif unchecked then
        local message = CAUSES.SandboxUnreachable .. ' since Redis failed over or restarted, so the job may have run'
        return refuse(failure('interrupted', 'SandboxUnreachable', message))
    end
    return refuse(failure('unavailable', 'SandboxUnreachable', CAUSES.SandboxUnreachable))
end

local function healthy_worker_on(site)
    for _, worker in ipairs(workers_on(site)) do
        if worker ~= args.worker and not member(worker).unhealthy then
            return worker
        end
    end
end

-- The session has a sandbox. Decides which worker runs the job in it.
local function place()
    if is_current and session.owner == args.worker then
        return resume()
    end
    local reached = contains(args.sites, session.site)
    local owner = session.owner ~= args.worker and member(session.owner)
    local worker = owner and not owner.draining and (is_current or not owner.unhealthy) and session.owner
        or (args.unhealthy or not reached) and healthy_worker_on(session.site)
    if reached and not is_current and (args.may_move or not worker) then
        return args.slot and claim() or keep_alive({ verdict = 'slot' })
    elseif reached and not worker then
        return adopt()
    end
    worker = worker or workers_on(session.site)[1]
    if worker or (owner and is_current) then
        return keep_alive({ verdict = 'wait', worker = worker, ref = not reached and session.ref or nil })
    end
    return wait_until_reached()
end

-- Ends an unstarted job that is refused, cancelled or expired, which need not wait for its turn. Returns nil for any
-- other job.
local function dismiss()
    if args.refusal then
        return refuse(args.refusal)
    elseif signal('cancel') then
        stop_keeping_alive()
        return conclude(failure('cancelled', 'Cancelled', 'the job was cancelled before it started'))
    end
    local expired = has_expired()
    return expired and refuse(expired)
end

-- Whether the session's current job will never end, because Redis has lost its finish or its record is gone. A lost
-- finish shows when the reader's floor has passed the job's record, but only if the partition was never replaced. In
-- all other cases only a timeout can tell, since the floor may belong to a partition whose replacement nobody has
-- noticed yet.
local function is_forgotten()
    if may_have_ended(era, session) and session.log == args.record.log and tonumber(session.offset) < args.record.floor
        and redis.call('HEXISTS', key('progress', session.log), 'replaced_floor') == 0 then
        return true
    end
    local since = math.max(session.claimed_at or now, redis.call('HGET', key('fleet'), 'answering_since'))
    return is_steady() and now - since > 2 * session.patience_ms
end

local function wait_for_current()
    if is_forgotten() then
        end_forgotten_job(name, session)
        return decide()
    end
    return reply({ verdict = 'wait', blocker = session.job })
end

-- Whether the record had its turn in writes that were lost: it comes before one that the guest has run.
local function is_overtaken()
    local latest, record = session.recovered and cmsgpack.unpack(session.recovered), args.record
    return latest and not is_current and not args.refusal and record.log == latest.log and record.offset < latest.offset
        and record.time <= latest.time -- Otherwise the partition has been replaced.
end

-- The verdict if Redis may have lost, or has lost, what became of the job. Otherwise nil.
local function doubt()
    if has_sandbox(session) and not is_checked(era, session.site, session.sandbox) then
        return args.early and reply({ verdict = 'wait' }) or wait_until_reached(true)
    elseif surveying and not has_answered(session) then
        return reply({ verdict = 'wait' }) -- Any unchecked sandbox may turn out to be this session's.
    elseif surveying then
        note_in_survey(era, name, '') -- From now on, no other sandbox may turn out to be the session's.
    end
    if is_overtaken() then -- A close must not end the session that followed it.
        return args.op == 'close' and conclude({ status = 'ok' }) or settle(result_lost())
    end
end

-- The job has not started, and is first in its reader's queue.
local function admit()
    local state, refusal = state_of(session), find_conflict(session)
    if refusal then
        return refuse(refusal)
    elseif state == 'busy' then
        return wait_for_current()
    elseif args.op == 'close' then
        allow_when_full()
        remove_session(name, session)
        return conclude({ status = 'ok', session_state = state == 'idle' and 'kept' or nil })
    elseif is_overdue(session) then
        return keep_alive({ verdict = 'wait' }) -- Until reap.lua has closed or suspended it.
    elseif args.op == 'suspend' and state == 'suspended' then
        allow_when_full()
        suspend_until_used(name, session, session.checkpoint, session.suspended_by or 'request')
        return conclude({ status = 'ok' })
    elseif args.empties and (state == 'idle' or state == 'suspended')
        and cjson.decode(session.options).writable then
        allow_when_full()
        mark_lost(name, session, 'SandboxGone') -- A reset needs a new sandbox to get a clean image.
        redis.call('HSET', key(name), 'resetting', 1) -- Keeps concurrent.lua from reporting the session as lost.
        return decide()
    elseif state == 'idle' and session.evicted_until and session.evicted_until - now > 0 then
        return keep_alive({ verdict = 'wait' }) -- Until evict.lua has suspended it.
    elseif state == 'idle' then
        local capped = reserve_permits(false)
        return capped and keep_alive(capped) or place()
    elseif state == 'suspended' and session.checkpoint == args.unusable then
        return start_over('CheckpointUnusable')
    elseif state == 'suspended' then
        return bind()
    end
    local cause = session.lost or (args.continues and not is_sessionless(name) and 'SessionUnknown')
    if cause and not args.restart then
        if state == 'absent' and args.op ~= 'suspend' then
            mark_lost(name, { user = args.user or '' }, cause)
        end
        return refuse(failure('session_lost', cause, CAUSES[cause] or 'the session was lost'))
    end
    return bind()
end

function decide()
    local known = outcome()
    if known then
        return known
    end
    job = read(key('job', args.id))
    if args.invalid then
        -- A worker of a later release may have understood this record, and be running it.
        session = job.session and read(key(job.session)) or {}
        local running = session.log == args.record.log and tonumber(session.offset) == args.record.offset
        return running and reply({ verdict = 'wait' }) or settle(args.refusal)
    end
    session = read(key(name))
    known = earlier_use(job)
    if known then
        stop_keeping_alive()
        return known
    end
    if job.concurrent_in and not args.refusal then -- Another worker has offered it to concurrent.lua.
        return reply({ verdict = 'wait', blocker = args.id })
    end
    is_current = job.session ~= nil and session.job == args.id
    known = doubt() or not is_current and dismiss()
    if known or args.early then
        return known or reply({ verdict = 'wait' })
    end
    return is_current and place() or admit()
end

if not is_caller_alive() then
    return reply({ verdict = 'fenced' })
end
era, surveying = current_era()
return decide()
