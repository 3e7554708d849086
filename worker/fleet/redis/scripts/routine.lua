-- The offer and the finish of a routine job: one that nobody has seen before, in a plain session that the caller owns.
-- Each function writes just what offer.lua or finish.lua would, which the simulation checks. If anything is otherwise,
-- it writes nothing and returns nil. Numbers come and go as text. redis/job_calls.c reads the replies.
--
-- From prelude.lua: args, contains, HISTORY_LENGTH, is_caller_alive, key, now
-- From eras.lua: current_era, is_checked

-- A plain session has only what bind() in offer.lua gives every session, an owner and an epoch, and while it is busy,
-- the fields of a claim. They are counted, so that a field which is not known here makes a session not plain.
local IDLE_FIELDS, BUSY_FIELDS = 11, 19

local call, format = redis.call, string.format
local worker, sites = args.worker, args.sites
local result_ttl_ms, now_text = format('%d', args.result_ttl_ms), format('%d', now)
local PREFIX, JOB, SIGNALS, PINS = key(''), key('job', ''), key('signals', ''), key('pins', '')
local ANSWERED_RANGES, HISTORY, IDLE = key('answered', ''), key('history', ''), key('idle')

-- The current era, or false while no call can be routine.
local function routine_era()
    if not is_caller_alive() then
        return false
    end
    local era, surveying = current_era()
    return not surveying and era
end

-- Whether the session has `fields` fields. It may also have the four below, which do not affect a job before the
-- deadline.
local function is_plain(session_key, fields)
    local others = call('HLEN', session_key) - fields
    if others > 0 and others <= 4 then
        local found = call('HMGET', session_key, 'deadline', 'on_deadline', 'labels', 'network')
        for i = 1, 4 do
            others = others - (found[i] and 1 or 0)
        end
        return others == 0 and not (found[1] and found[1] - now <= 0)
    end
    return others == 0
end

local function is_new(log, offset, time, id)
    if call('EXISTS', JOB .. id, SIGNALS .. id) > 0 or call('HEXISTS', PINS .. log, offset .. ':' .. time) > 0 then
        return false
    end
    local last = call('ZRANGE', ANSWERED_RANGES .. log, '-1', '-1')[1]
    if last and offset - last:match(':(%d+)') < 0 then -- Later records were answered before this one.
        last = call('ZREVRANGEBYSCORE', ANSWERED_RANGES .. log, offset, '-inf', 'LIMIT', '0', '1')[1]
        return not last or offset - last:match(':(%d+)') >= 0
    end
    return true
end

-- `options` is nil unless the job states some.
local function routine_offer(log, offset, time, id, name, hash, caption, claimant, user, patience_ms, options, expiry)
    local era, session_key = routine_era(), PREFIX .. name
    if not era or (expiry and expiry - now <= 0) or not is_plain(session_key, IDLE_FIELDS) then
        return nil
    end
    -- Only a session of this release has a level, and is sure to have all the fields that were counted.
    local found = call('HMGET', session_key, 'level', 'sandbox', 'ref', 'options', 'epoch', 'count', 'owner', 'user',
        'site')
    if not found[1] or found[7] ~= worker or found[8] ~= user or (options and options ~= found[4])
        or not contains(sites, found[9]) or not is_checked(era, found[9], found[2])
        or not is_new(log, offset, time, id) then
        return nil
    end
    call('HSET', session_key, 'job', id, 'log', log, 'offset', offset, 'time', time, 'claimant', claimant,
        'may_rerun', '0', 'patience_ms', patience_ms, 'claimed_at', now_text)
    call('HSET', JOB .. id, 'hash', hash, 'session', name, 'user', user, 'caption', caption)
    found[1], found[7], found[8], found[9] = era, nil, nil, nil
    return found
end

-- The claimant names one task, so the claim is for this job and this record, which has had no pin since it was made.
local function routine_finish(log, offset, time, id, name, hash, caption, claimant, epoch, result, kept)
    local session_key = PREFIX .. name
    if not routine_era() or not is_plain(session_key, BUSY_FIELDS) then
        return nil
    end
    local found = call('HMGET', session_key, 'level', 'claimant', 'owner', 'epoch', 'idle_ms')
    if not found[1] or found[2] ~= claimant or found[3] ~= worker or found[4] ~= epoch then
        return nil
    end
    local job_key, history = JOB .. id, HISTORY .. name
    call('DEL', job_key, SIGNALS .. id)
    call('HSET', job_key, 'result', kept, 'hash', hash, 'caption', caption)
    call('PEXPIRE', job_key, result_ttl_ms)
    if call('LPUSH', history, kept) > HISTORY_LENGTH then
        call('RPOP', history)
    end
    call('HDEL', session_key, 'job', 'log', 'offset', 'time', 'claimant', 'may_rerun', 'patience_ms', 'claimed_at')
    call('HINCRBY', session_key, 'count', '1')
    call('ZADD', IDLE, format('%d', now + found[5]), name)
    local pin = offset .. ':' .. time
    call('HSET', PINS .. log, pin, 'F' .. result, pin .. ':owner', now_text .. ':' .. id)
    return 1
end
