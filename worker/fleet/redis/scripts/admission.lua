-- Whether a session may take a job: its user, its options, and what its guest and the other workers understand.
--
-- A level names what a release understands. args.level is the job's, if that is above 1. A member and a session have
-- the level of the worker that wrote them, and none if that was of release 0.1.
--
-- From prelude.lua: allow_when_full, args, key, LEVEL
-- From state.lua: has_sandbox
-- From records.lua: failure
-- From sessions.lua: merged_labels

local LABELS_MAX_COUNT, LABELS_MAX_BYTES = 64, 16384

local function same_option(a, b)
    if type(a) ~= 'table' or type(b) ~= 'table' then
        return a == b
    end
    for _, side in ipairs({ a, b }) do
        for field in pairs(side) do
            if a[field] ~= b[field] then
                return false
            end
        end
    end
    return true
end

local function find_old_worker()
    local flat = redis.call('HGETALL', key('members'))
    for i = 1, #flat, 2 do
        if (cmsgpack.unpack(flat[i + 1]).level or 1) < LEVEL then
            local message = 'the job needs a later release than worker %s has; send it again after the upgrade'
            return failure('unavailable', 'FleetNotUpgraded', message:format(flat[i]))
        end
    end
end

-- A worker of release 0.1 would misunderstand a session with these options, or the state that this job leaves. So the
-- job is refused while such a worker is a member. Otherwise the namespace's format is raised, which keeps such workers
-- from joining. Returns a refusal, or nil.
local function exclude_old_workers(options)
    if (args.outlasts_job or options.writable or options.workdir or options.env or options.hosts)
        and tonumber(redis.call('HGET', key('fleet'), 'format')) < LEVEL then
        local refusal = find_old_worker()
        if refusal then
            return refusal
        end
        allow_when_full()
        redis.call('HSET', key('fleet'), 'format', LEVEL)
    end
end

local function has_too_many_labels(session)
    local count, bytes = 0, 0
    for label, value in pairs(merged_labels(session, args.changes.labels)) do
        count, bytes = count + 1, bytes + #label + #value
    end
    return count > LABELS_MAX_COUNT or bytes > LABELS_MAX_BYTES
end

-- Returns a refusal, or nil.
local function find_conflict(session)
    if session.user and session.user ~= (args.user or '') then
        return failure('rejected', 'WrongUser', 'user: the session belongs to another user')
    elseif not args.stated and not args.level then
        return nil
    end
    local stated = cjson.decode(args.options)
    local options = session.options and session.options ~= '' and cjson.decode(session.options) or stated
    for _, option in ipairs(args.stated or {}) do
        if not same_option(options[option], stated[option]) then
            local text = cjson.encode(options[option] == nil and cjson.null or options[option]):gsub('\\/', '/')
            local shown = option ~= 'env' and #text < 300 and text or 'another' -- A variable may be a secret.
            local message = 'sandbox.%s: the session has %s, and keeps its options until it is closed'
            return failure('rejected', 'OptionConflict', message:format(option, shown))
        end
    end
    if not args.level then
        return nil
    elseif args.fails_if_suspended and session.suspended_by then
        return failure('rejected', 'SessionSuspended', 'if_suspended: the session is suspended')
    elseif args.changes and args.changes.labels and has_too_many_labels(session) then
        local message = 'labels: a session may have at most %d, with %d bytes of names and values'
        return failure('rejected', 'InvalidJob', message:format(LABELS_MAX_COUNT, LABELS_MAX_BYTES))
    elseif args.needs_writable and not options.writable then
        return failure('rejected', 'InvalidJob', args.needs_writable .. ': needs sandbox.writable')
    elseif args.outside_default_roots and not options.writable and not options.workdir then
        return failure('rejected', 'InvalidJob', args.outside_default_roots)
    elseif has_sandbox(session) and tonumber(session.level or 1) < args.level then
        return failure('rejected', 'NotAllowed', 'the job needs a later release than the one that created the ' ..
            "session's sandbox; fork the session, or use a new one")
    end
    return find_old_worker() or args.outlasts_job and exclude_old_workers(options) or nil
end
