-- The queries of view.h, over the keys that the worker's scripts keep. ARGV[1] is a MessagePack map. The reply is
-- another, followed by the results of a job and of its refusal.
--
-- From state.lua: has_sandbox, state_of

local FORMAT, LEVEL = 1, 2
local SESSION = 'session:'
local TICKET_TTL_MS = 30000
local MAX_EXAMINED = 5000 -- Sessions, for one page.
local MAX_LABEL_BYTES = 1024 * 1024 -- Of the sessions examined for one page.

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
        labels = session.labels,
        created_at = tonumber(session.created),
        deadline_at = tonumber(session.deadline),
        on_deadline = session.on_deadline,
        suspended_by = session.suspended_by,
        suspended_at = tonumber(session.suspended_at),
    } or nil
end

local queries = {}

-- What is asked of the fleet, over what it can give, in slots or in sandboxes, whichever is more. A worker that drains,
-- or whose backend is unhealthy, gives nothing. One of release 0.1 reports no room, and is left out.
local function demand_on(workers)
    local jobs, slots, sandboxes, room, reported = 0, 0, 0, 0, false
    for _, worker in ipairs(workers) do
        local has, gives = worker.room, not worker.draining and not worker.unhealthy
        if has then
            reported = true
            jobs = jobs + has.running + has.waiting
            sandboxes = sandboxes + has.sandboxes + has.wanted_sandboxes
            slots = slots + (gives and has.running + has.free_slots or 0)
            room = room + (gives and has.sandboxes + has.free_sandboxes or 0)
        end
    end
    return reported and math.max(jobs / math.max(slots, 1), sandboxes / math.max(room, 1)) or nil
end

function queries.fleet()
    local clock, workers, busy = redis.call('TIME'), {}, 0
    local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
        local packed = redis.call('HGET', key('members'), id)
        local worker = packed and cmsgpack.unpack(packed) or {}
        local room = redis.call('GET', key('room:' .. id))
        worker.id, worker.room = id, room and cmsgpack.unpack(room) or nil
        table.insert(workers, worker)
        if worker.room and worker.room.running > 0 and not worker.draining then
            busy = busy + 1
        end
    end
    return {
        workers = workers,
        demand = demand_on(workers),
        busy_workers = busy,
        sessions = redis.call('ZCARD', key('sessions')),
        sandboxes = redis.call('SCARD', key('sandboxes')),
    }
end

local label_bytes = 0 -- Of the sessions examined so far.

local function is_wanted(name)
    local ref, checkpoint, user, labels, suspended_by =
        unpack(redis.call('HMGET', key(name), 'ref', 'checkpoint', 'user', 'labels', 'suspended_by'))
    label_bytes = label_bytes + #(labels or '')
    if state_of({ ref = ref, checkpoint = checkpoint }) == 'absent' or (args.user and user ~= args.user)
        or (args.suspended ~= nil and args.suspended ~= (suspended_by ~= false)) then
        return false
    end
    labels = args.labels and cjson.decode(labels or '{}')
    for label, value in pairs(args.labels or {}) do
        if labels[label] ~= value then
            return false
        end
    end
    return true
end

-- The names that follow `after`, which may be nil.
local function names_after(after, count)
    local first, last = '[' .. SESSION .. args.prefix, '(' .. SESSION .. args.prefix .. '\255' -- Not in any UTF-8 text.
    if args.descending then
        return redis.call('ZREVRANGEBYLEX', key('sessions'), after and '(' .. after or last, first, 'LIMIT', 0, count)
    end
    return redis.call('ZRANGEBYLEX', key('sessions'), after and '(' .. after or first, last, 'LIMIT', 0, count)
end

-- It looks one past a full page, so that the last page has no `next`.
function queries.sessions()
    local sessions, examined, after = {}, 0, args.after and SESSION .. args.after
    repeat
        local names = names_after(after, math.max(args.limit + 1, 100))
        for _, name in ipairs(names) do
            local wanted = is_wanted(name)
            local is_spent = examined == MAX_EXAMINED or (examined > 0 and label_bytes > MAX_LABEL_BYTES)
            if is_spent or (wanted and #sessions == args.limit) then
                return { sessions = sessions, next = after:sub(#SESSION + 1) }
            end
            sessions[#sessions + 1] = wanted and describe(name) or nil
            examined, after = examined + 1, name
        end
    until not names[1]
    return { sessions = sessions }
end

function queries.session()
    return { sessions = { describe(SESSION .. args.name) } }
end

-- The session's owner if it can serve, or else the best of the others: one that reaches the sandbox's site before one
-- that would have to dial it, and one that stays before one that drains. Also whether any of them lacks an address.
local function choose_forwarder(session)
    local clock, tried, unaddressed = redis.call('TIME'), {}, nil
    local now, may_dial = clock[1] * 1000 + math.floor(clock[2] / 1000), (cjson.decode(session.ref).address or '') ~= ''
    for _, id in ipairs(args.tried) do
        tried[id] = true
    end
    local function consider(id)
        local packed = not tried[id] and redis.call('HGET', key('members'), id)
        local worker, reaches = packed and cmsgpack.unpack(packed), false
        for _, site in ipairs(worker and worker.sites or {}) do
            reaches = reaches or site == session.site
        end
        if worker and (reaches or may_dial) then
            unaddressed = unaddressed or not worker.address
            local rank = (reaches and 2 or 0) + (worker.draining and 0 or 1)
            return worker.address and { id = id, address = worker.address, rank = rank } or nil
        end
    end
    local owner_lives = session.owner and tonumber(redis.call('ZSCORE', key('leases'), session.owner) or 0) >= now
    local best = owner_lives and consider(session.owner) or nil
    for _, id in ipairs(best and best.rank == 3 and {} or redis.call('ZRANGEBYSCORE', key('leases'), now, '+inf')) do
        local other = consider(id)
        if other and (not best or other.rank > best.rank or (other.rank == best.rank and id < best.id)) then
            best = other
        end
    end
    return best, unaddressed
end

function queries.ticket()
    local name = SESSION .. args.name
    local session = read(name)
    if args.user ~= '' and session.user ~= args.user then
        return { state = 'absent' }
    elseif not has_sandbox(session) then
        return { state = state_of(session), cause = session.lost }
    end
    local worker, unaddressed = choose_forwarder(session)
    if worker then
        local ticket = cmsgpack.pack({ v = 1, session = name, sandbox = session.sandbox, port = args.port,
            key = args.key })
        redis.call('SET', key('ticket:' .. args.ticket), ticket, 'PX', TICKET_TTL_MS)
    end
    return { state = state_of(session), worker = worker, unaddressed = unaddressed }
end

function queries.job()
    local job, refusal = read('job:' .. args.id), read('refusal:' .. args.id)
    return {
        v = FORMAT,
        job = job.hash and { hash = job.hash, running = job.session ~= nil, caption = job.caption },
        refusal = refusal.hash and { hash = refusal.hash, time = tonumber(refusal.time), caption = refusal.caption },
        forgotten_until = tonumber(redis.call('HGET', key('fleet'), 'forgotten_until')),
    }, job.result, refusal.result
end

if tonumber(redis.call('HGET', key('fleet'), 'format') or FORMAT) > LEVEL then
    return redis.error_reply('ERR a later release of sandfleet wrote these keys')
end
local answer, result, refused = queries[args.query]()
return { cmsgpack.pack(answer), result or '', refused or '' }
