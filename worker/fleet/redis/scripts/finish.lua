-- Ends a claim. The first write wins, and only the current epoch's owner may make it. One of:
--   ARGV[2]       the result; ARGV[3], if there, points to a copy in the store and is what Redis keeps for long
--   args.refusal  the guest never saw the job, and the sandbox may be fine
--   args.cause    the sandbox is lost
--   args.detach   the job goes on in the guest with no owner, so this worker's death will not count against it
-- With a result, args.checkpoint is the state that the job left, and args.into names the forks to make of it. Without
-- one, the session's checkpoint is out of date, unless args.unchanged. args.history is `add`, `clear` or absent.
-- args.live lists the spawned programs that were running when the job ended, and args.changes is for change_session().
-- args.snapshot says that the checkpoint has one.
-- The verdict `later` means: call again. Any other but `result` means: offer the job again.
--
-- From prelude.lua: allow_when_full, args, is_caller_alive, is_sessionless, key, now, read, reply
-- From records.lua: failure, FIRST, note_refusal, pin, pin_name, remember, REPEAT
-- From sessions.lua: add_to_history, keep_until, lose, note_live, make_fork, release_job, remove_session, retire_later
-- From sessions.lua: change_session, suspend_until_used
-- From snapshots.lua: note_snapshot
-- From eras.lua: current_era, has_answered

if not is_caller_alive() then
    return reply({ verdict = 'stale' })
end
local _, surveying = current_era()
local name = args.session
local session = read(key(name))
if surveying and not has_answered(session) then
    return reply({ verdict = 'later' })
elseif session.job ~= args.id or session.owner ~= args.worker or tonumber(session.epoch) ~= args.epoch then
    return reply({ verdict = 'stale' })
end

allow_when_full()
if args.cause then
    lose(name, session, args.cause, args.unstarted)
    return reply({ verdict = 'lost' })
elseif args.detach then
    redis.call('HSET', key(name), 'owner', '')
    return reply({ verdict = 'detached' })
end

local function fork()
    for _, copy in ipairs(args.into) do
        if redis.call('EXISTS', key('session', copy)) == 1 then
            return failure('rejected', 'SessionExists', 'into: the session ' .. copy .. ' exists already')
        end
    end
    for _, copy in ipairs(args.into) do
        make_fork(copy, session, args.checkpoint)
    end
end

if args.checkpoint then
    retire_later(session.checkpoint, args.checkpoint)
    redis.call('HSET', key(name), 'checkpoint', args.checkpoint)
    if session.written_during and session.written_during ~= args.id then
        redis.call('HDEL', key(name), 'written_during')
        session.written_during = nil
    end
elseif session.checkpoint and not args.unchanged then
    retire_later(session.checkpoint)
    redis.call('HDEL', key(name), 'checkpoint')
end

if ARGV[2] then
    note_live(name, session, args.live, args.checkpoint)
    session.live = args.live
end
note_snapshot(name, session, args.snapshot and args.checkpoint, session.claimed_at or now)
local conflict = args.into and fork()
local result = not conflict and ARGV[2] or cmsgpack.pack(conflict or args.refusal)
if args.uses_id and not conflict then
    local kept = ARGV[3] or result
    remember(args.id, args.hash, kept)
    add_to_history(name, args.history, kept)
    if session.found then
        -- This result is the first to report these fields to a caller.
        redis.call('HDEL', key(name), 'found', 'unrestored')
    end
else
    redis.call('DEL', key('job', args.id))
    note_refusal(ARGV[3] or result)
end

if is_sessionless(name) then
    remove_session(name, session)
else
    release_job(name)
    if not args.refusal then
        redis.call('HINCRBY', key(name), 'count', 1)
    end
    keep_until(name, math.max(now, session.awaited_until or 0) + session.idle_ms)
    change_session(name, session, args.changes)
    if args.op == 'suspend' and args.checkpoint then
        suspend_until_used(name, session, args.checkpoint, 'request')
    end
end

-- If the job's id was sent twice, the caller's record may differ from the record that claimed the job.
local claimed, own = pin_name(session.offset, session.time), pin_name(args.record.offset, args.record.time)
local repeated = session.log ~= args.record.log or claimed ~= own
pin(session.log, claimed, args.id, FIRST, result)
if repeated then
    pin(args.record.log, own, args.id, REPEAT, result)
end
return reply({ verdict = conflict and 'refused' or 'result', repeated = repeated })
