-- The queries of view.h, over the keys that the worker's scripts keep. ARGV[1] is a MessagePack map. The reply is
-- another, followed by the results of a job and of its refusal.
--
-- From state.lua: state_of

local FORMAT = 1
local SESSION = 'session:'

local args = cmsgpack.unpack(ARGV[1])

-- On a cluster, the declared keys have a hash tag.
local function key(name)
    return (KEYS[1]:match('^{.*}:') or args.namespace .. ':') .. name -- luacheck: read globals KEYS
end

local function read(name)
    local flat, fields = redis.call('HGETALL', key(name)), {}
    for i = 1, #flat, 2 do
        fields[flat[i]] = flat[i + 1] ~= '' and flat[i + 1] or nil
    end
    return fields
end

local function describe(name)
    local session = read(name)
    local state = state_of(session)
    return state ~= 'absent' and {
        session = name:sub(#SESSION + 1),
        state = state,
        user = session.user,
        sandbox = session.options,
        job = session.job,
        worker = session.owner,
        idle_at = state ~= 'busy' and tonumber(redis.call('ZSCORE', key('idle'), name)) or nil,
        cause = session.lost,
    } or nil
end

local queries = {}

function queries.fleet()
    local clock, workers = redis.call('TIME'), {}
    local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
        local packed = redis.call('HGET', key('members'), id)
        local worker = packed and cmsgpack.unpack(packed) or {}
        worker.id = id
        table.insert(workers, worker)
    end
    return {
        workers = workers,
        sessions = redis.call('ZCARD', key('sessions')),
        sandboxes = redis.call('SCARD', key('sandboxes')),
    }
end

function queries.sessions()
    local from = args.after == '' and '[' .. SESSION .. args.prefix or '(' .. SESSION .. args.after
    local to = '(' .. SESSION .. args.prefix .. '\255' -- No UTF-8 text has that byte.
    local names, sessions = redis.call('ZRANGEBYLEX', key('sessions'), from, to, 'LIMIT', 0, args.limit + 1), {}
    for i = 1, math.min(#names, args.limit) do
        sessions[#sessions + 1] = describe(names[i])
    end
    return { sessions = sessions, next = names[args.limit + 1] and names[args.limit]:sub(#SESSION + 1) }
end

function queries.session()
    return { sessions = { describe(SESSION .. args.name) } }
end

function queries.job()
    local job, refusal = read('job:' .. args.id), read('refusal:' .. args.id)
    return {
        v = FORMAT,
        job = job.hash and { hash = job.hash, running = job.session ~= nil, caption = job.caption },
        refusal = refusal.hash and { hash = refusal.hash, time = tonumber(refusal.time), caption = refusal.caption },
    }, job.result, refusal.result
end

if tonumber(redis.call('HGET', key('fleet'), 'format') or FORMAT) > FORMAT then
    return redis.error_reply('ERR a later release of sandfleet wrote these keys')
end
local answer, result, refused = queries[args.query]()
return { cmsgpack.pack(answer), result or '', refused or '' }
