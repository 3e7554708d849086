-- Keeps how far the partition args.log has been answered. kafka/progress.h explains the anchors. args.step is one of:
--   open    the caller becomes the reader, under args.token. It gets the anchors, newest first
--   note    the broker has the replies to args.records, a list of offsets and times in turn, and to all from args.from
--           to args.floor. args.anchor is the last record that the caller had read by then. With args.deferring, it
--           keeps some jobs outside memory
--   rewind  the partition differs from what was read, somewhere after the offset args.keep
-- With `restart_at`, the caller must read from there and not from the committed offset. The verdict `stale` means that
-- args.token is no longer the reader's.
--
-- From prelude.lua: allow_when_full, args, key, LOST_TTL_MS, now, read, reply
-- From records.lua: pin_name, pin_owner_field, range_from

local MAX_OLD_RANGES = 1000 -- Below the floor. Each change of reader can leave a gap there.

local progress_key, ranges, pins = key('progress', args.log), key('answered', args.log), key('pins', args.log)
local progress = read(progress_key)
local floor = tonumber(progress.floor or 0)

local function anchors()
    local found = {}
    for field, text in pairs(progress) do
        if field:sub(1, 7) == 'anchor:' then
            local offset, fingerprint = text:match('^(%d+):(.*)$')
            table.insert(found, { field = field, offset = tonumber(offset), fingerprint = fingerprint })
        end
    end
    table.sort(found, function(a, b) return a.offset > b.offset end)
    return found
end

-- The Nth anchor replaces the last one whose number had as many trailing zero bits. So few are kept, and their ages
-- double from one to the next.
local function add_anchor(anchor)
    local newest = -1
    for field, text in pairs(progress) do
        newest = field:find('^anchor:') and math.max(newest, text:match('^%d+')) or newest
    end
    if anchor.offset <= newest then
        return
    end
    local number, zeros = redis.call('HINCRBY', progress_key, 'anchors', 1), 0
    while number % 2 == 0 do
        number, zeros = number / 2, zeros + 1
    end
    redis.call('HSET', progress_key, 'anchor:' .. zeros, string.format('%d:%s', anchor.offset, anchor.fingerprint))
end

local function add_range(from, to)
    while true do
        local name, other_from, other_to = range_from(args.log, to)
        if not name or other_to < from then
            break
        end
        redis.call('ZREM', ranges, name)
        from, to = math.min(from, other_from), math.max(to, other_to)
    end
    redis.call('ZADD', ranges, from, string.format('%d:%d', from, to))
end

-- Removes the pins that no `note` step will remove: those of deleted records, and owner fields whose pin a worker of
-- release 0.1 has removed.
local function remove_stray_pins()
    for _, field in ipairs(redis.call('HKEYS', pins)) do
        local name = field:match('^%d+:%-?%d+')
        if field == pin_owner_field(name) then
            local age_ms = now - redis.call('HGET', pins, field):match('^%d+')
            if redis.call('HEXISTS', pins, name) == 0 or (progress.replaced_floor and age_ms > LOST_TTL_MS) then
                redis.call('HDEL', pins, name, field)
            end
        end
    end
end

-- A record is noted only once. So after Redis has lost writes, it may keep the pins of answered records, which this
-- removes.
local function remove_pins_below(offset)
    for _, field in ipairs(redis.call('HKEYS', pins)) do
        if tonumber(field:match('^%d+')) < offset then
            redis.call('HDEL', pins, field)
        end
    end
end

local steps = {}

function steps.open()
    redis.call('HSET', progress_key, 'token', args.token)
    remove_stray_pins()
    -- A commit from before the partition was replaced may have reached Kafka late, and would skip new records.
    local suspect = floor < tonumber(progress.replaced_floor or 0)
    return { verdict = 'opened', anchors = anchors(), restart_at = suspect and floor or nil }
end

function steps.note()
    local newest = tonumber(redis.call('HGET', key('answered-until'), args.log) or -1)
    local records, fields = args.records, {}
    for i = 1, #records, 2 do
        local offset, time = records[i], records[i + 1]
        newest = time > newest and time or newest
        fields[i] = pin_name(offset, time)
        fields[i + 1] = pin_owner_field(fields[i])
        if offset >= args.floor then
            add_range(offset, offset + 1)
        end
    end
    if fields[1] then
        redis.call('HDEL', pins, unpack(fields))
    end
    redis.call('HSET', key('answered-until'), args.log, newest)
    -- The floor may have passed the markers of transactions, but no range passes the last anchor.
    local to = math.min(args.floor, args.anchor.offset + 1)
    if args.from >= 0 and args.from < to then
        add_range(args.from, to)
        local excess = redis.call('ZCOUNT', ranges, '-inf', args.from) - MAX_OLD_RANGES
        if excess > 0 then
            redis.call('ZREMRANGEBYRANK', ranges, 0, excess - 1)
        end
    end
    redis.call('HSET', progress_key, 'floor', math.max(floor, args.floor))
    add_anchor(args.anchor)
    if args.deferring then
        redis.call('SADD', key('deferring'), args.log)
        redis.call('PEXPIRE', key('deferring'), LOST_TTL_MS)
    else
        redis.call('SREM', key('deferring'), args.log)
    end
    if not progress.replaced_floor and redis.call('HEXISTS', key('fleet'), 'era') == 1 then
        remove_pins_below(args.floor)
    end
    return { verdict = 'noted' }
end

function steps.rewind()
    local kept_to = args.keep + 1
    redis.call('ZREMRANGEBYSCORE', ranges, kept_to, '+inf')
    local name, from, to = range_from(args.log, kept_to)
    if name and to > kept_to then
        redis.call('ZREM', ranges, name)
        add_range(from, kept_to)
    end
    for _, anchor in ipairs(anchors()) do
        if anchor.offset > args.keep then
            redis.call('HDEL', progress_key, anchor.field)
        end
    end
    local restart_at = math.min(floor, kept_to)
    redis.call('HSET', progress_key, 'floor', restart_at,
        'replaced_floor', math.max(floor, progress.replaced_floor or 0))
    return { verdict = 'rewound', restart_at = restart_at }
end

if args.step ~= 'open' and progress.token ~= args.token then
    return reply({ verdict = 'stale' })
end
allow_when_full()
return reply(steps[args.step]())
