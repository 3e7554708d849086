-- The caps on what one user has in the whole fleet. args.caps maps `jobs` and `sandboxes` to a number, where there is a
-- cap. A hash for each user and cap has the sessions that hold one of its permits, each with the time until which the
-- permit is reserved for a job that has yet to start. After that time the session's own state says whether it still
-- holds the permit, so nothing has to give one back: not a worker that dies, and not one of release 0.1.
--
-- From prelude.lua: allow_when_full, args, is_sessionless, key, LOST_TTL_MS, now
-- From state.lua: has_sandbox, state_of

local TURN_MS = 300 -- A worker that waits for a permit asks again on each of its ticks.

local function permits(cap)
    return key('permits', cap .. ':' .. (args.user or ''))
end

local function holds_permit(cap, name, reserved_until)
    local fields = redis.call('HMGET', key(name), 'ref', 'job', 'user')
    local session = fields[3] == (args.user or '') and { ref = fields[1], job = fields[2] } or {}
    return tonumber(reserved_until) > now or (cap == 'jobs' and state_of(session) == 'busy')
        or (cap == 'sandboxes' and has_sandbox(session))
end

local function set_permit(cap, reserved_until)
    if args.caps and args.caps[cap] then
        redis.call('HSET', permits(cap), args.session, reserved_until)
        redis.call('PEXPIRE', permits(cap), LOST_TTL_MS)
    end
end

-- How many permits are free, and whether one will come free without a session being closed.
local function count_free(cap)
    local free, passing = args.caps[cap] - redis.call('HLEN', permits(cap)), cap == 'jobs'
    local flat = free <= 1 and redis.call('HGETALL', permits(cap)) or {}
    for i = 1, #flat, 2 do
        if not holds_permit(cap, flat[i], flat[i + 1]) then
            free = free + redis.call('HDEL', permits(cap), flat[i])
        elseif is_sessionless(flat[i]) then
            passing = true
        end
    end
    return free, passing or free > 0
end

-- Whether the session may have a permit. The last free permit goes to the worker that was refused first. Otherwise the
-- worker whose job has just ended would always win it.
local function ask_for(cap)
    local reserved_until = redis.call('HGET', permits(cap), args.session)
    if reserved_until and holds_permit(cap, args.session, reserved_until) then
        return true
    end
    local free, passing = count_free(cap)
    local turn = key('permit-turn', cap .. ':' .. (args.user or ''))
    local first, asked_at = unpack(redis.call('HMGET', turn, 'worker', 'at'))
    local may = not first or first == args.worker or now - asked_at > TURN_MS
    if free > 1 or (free == 1 and may) then
        return true, first == args.worker and redis.call('DEL', turn)
    elseif may then
        redis.call('HSET', turn, 'worker', args.worker, 'at', now)
        redis.call('PEXPIRE', turn, 60000)
    end
    return false, passing
end

-- Reserves the permits that the job needs, or else returns the verdict.
local function reserve_permits(needs_sandbox)
    local needed = args.caps and (needs_sandbox and { 'sandboxes', 'jobs' } or { 'jobs' }) or {}
    for _, cap in ipairs(needed) do
        if args.caps[cap] then
            allow_when_full()
            local granted, passing = ask_for(cap)
            if not granted then
                return { verdict = 'capped', cap = cap, passing = passing }
            end
        end
    end
    for _, cap in ipairs(needed) do
        set_permit(cap, now + args.patience_ms)
    end
end

-- From now on the session's state tells what it holds.
local function end_reservations()
    set_permit('jobs', 0)
    set_permit('sandboxes', 0)
end

local function cancel_reservations()
    for cap in pairs(args.caps or {}) do
        if redis.call('HEXISTS', permits(cap), args.session) == 1 then
            allow_when_full()
            set_permit(cap, 0)
        end
    end
end

-- A job that waits for a tool's answer does not count as running, since the tool may need to run another.
local function lend_job_permit(lent)
    if args.caps and args.caps.jobs then
        allow_when_full()
        return lent and redis.call('HDEL', permits('jobs'), args.session) or set_permit('jobs', 0)
    end
end
