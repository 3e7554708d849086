-- What is known of Kafka records and job ids. A record's result is pinned, with no expiry, until the broker has the
-- reply; from then on the record's offset lies in an answered range.
--
-- From prelude.lua: allow_when_full, args, key, now, reply

local FIRST, REPEAT = 'F', 'R' -- A pin's first byte.

local function pin_name(offset, time)
    return string.format('%d:%.0f', offset, time)
end

-- Beside each pin is the time when it was made and its job's id, since a replaced partition can have another record
-- under the same name. Release 0.1 wrote the pin alone.
local function pin_owner_field(name)
    return name .. ':owner'
end

local function read_pin(log, name, id)
    local found = redis.call('HMGET', key('pins', log), name, pin_owner_field(name))
    return (not found[2] or found[2]:match('^%d+:(.*)$') == id) and found[1]
end

-- The first result wins.
local function pin(log, name, id, kind, result)
    if not read_pin(log, name, id) then
        redis.call('HSET', key('pins', log), name, kind .. result, pin_owner_field(name),
            string.format('%d:', now) .. id)
    end
end

-- Returns the name, start and exclusive end of the last answered range that starts at or before offset.
local function range_from(log, offset)
    local name = redis.call('ZREVRANGEBYSCORE', key('answered', log), offset, '-inf', 'LIMIT', 0, 1)[1]
    if name then
        local from, to = string.match(name, '^(%d+):(%d+)$')
        return name, tonumber(from), tonumber(to)
    end
end

local function is_answered(record)
    local _, _, to = range_from(record.log, record.offset)
    if record.replaced or not to or record.offset >= to then
        return false
    end
    -- Release 0.1 left no anchors. For its ranges, a record newer than all that was answered shows a new topic.
    if record.time > tonumber(redis.call('HGET', key('answered-until'), record.log) or record.time) then
        redis.call('DEL', key('answered', record.log))
        return false
    end
    return true
end

-- The reply for the caller's record if it has been dealt with, else nil.
local function outcome()
    local record = args.record
    local pinned = read_pin(record.log, pin_name(record.offset, record.time), args.id)
    if pinned then
        return reply({ verdict = 'result', repeated = pinned:sub(1, 1) == REPEAT }, { pinned:sub(2) })
    end
    return is_answered(record) and reply({ verdict = 'answered' }) or nil
end

local function failure(status, name, message)
    return { status = status, error = { name = name, message = message } }
end

-- A refusal, or nil.
local function has_expired()
    if args.expires_at_ms and args.expires_at_ms <= now then
        return failure('expired', 'Expired', 'expires_at: the job had not started by then')
    end
end

-- Keeps a result that does not use up its id, for a caller who polls.
local function note_refusal(result)
    if not args.invalid then
        redis.call('HSET', key('refusal', args.id), 'hash', args.hash, 'time', args.record.time, 'result', result,
            'caption', args.caption or '')
        redis.call('PEXPIRE', key('refusal', args.id), args.result_ttl_ms)
    end
end

-- Gives the caller's record a result without using up the job's id. Pass a table for a refusal, or a packed string for
-- the result that is already stored under the id.
local function settle(result, kind)
    allow_when_full()
    if type(result) == 'table' then
        result = cmsgpack.pack(result)
        note_refusal(result)
    end
    pin(args.record.log, pin_name(args.record.offset, args.record.time), args.id, kind or FIRST, result)
    return outcome()
end

-- Stores the result under the job's id, so that a repeat of the job gets this result and does not run.
local function remember(id, hash, result)
    local caption = redis.call('HGET', key('job', id), 'caption') or id == args.id and args.caption or ''
    redis.call('DEL', key('job', id), key('signals', id))
    redis.call('HSET', key('job', id), 'hash', hash, 'result', result, 'caption', caption)
    redis.call('PEXPIRE', key('job', id), args.result_ttl_ms)
end

local function conclude(result)
    allow_when_full()
    result = cmsgpack.pack(result)
    remember(args.id, args.hash, result)
    return settle(result)
end

-- The reply if the id is taken or used up, else nil.
local function earlier_use(job)
    if job.hash and job.hash ~= args.hash then
        return settle(failure('rejected', 'IdConflict', 'id: already used for a job with other content'))
    end
    return job.result and settle(job.result, REPEAT)
end

-- A signal that names a user is only for that user's job.
local function signal_field(name, user)
    return user and name .. '\n' .. user or name
end

local function signal(name)
    local found = redis.call('HMGET', key('signals', args.id), name, signal_field(name, args.user))
    return found[1] or found[2]
end
