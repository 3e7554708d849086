-- Chooses the sessions that a draining worker must save, and records their checkpoints. A save is not a job and needs
-- no claim: it is accepted only if no job has started since it began.
--   args.saved        checkpoints that the caller has written, as in upkeep/rescues.h
--   args.limit        how many more sessions it can take. It gets each once, and only if nobody else could adopt it
--   args.names        the sessions to look at, or else all on its sites. The answer's `rest` has those that it did
--                     not get to, for later calls. So a call's time does not grow with the number of sessions
--   args.draining_ms  how long it has been draining
--   args.may_wait     it can still wait to hear from another worker. If it should, the answer has `waiting`
--   args.may_snapshot it still has time for snapshots
--   args.last         the drain is over. The answer is `unsaved`, the number of idle sessions that it left
--
-- From prelude.lua: allow_when_full, args, contains, is_alive, key, now, read, reply, workers_on
-- From state.lua: state_of
-- From sessions.lua: order_save, retire_later, take_save
-- From snapshots.lua: can_snapshot
-- From eras.lua: current_era, is_site_checked

local MAX_READS = 32

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
allow_when_full()
local _, surveying = current_era()

for _, save in ipairs(args.saved) do
    local session = read(key(save.session))
    if session.sandbox == save.sandbox and tonumber(session.count) == save.count and state_of(session) == 'idle'
        and (not session.checkpoint or (save.snapshot and tonumber(session.save_began) == save.began)) then
        take_save(save.session, session, save)
    elseif session.checkpoint ~= save.checkpoint then
        retire_later(save.checkpoint)
    end
end

-- A worker that has just died still has its lease, so only a heartbeat since the drain began counts.
local function has_heard_from(workers)
    for _, worker in ipairs(workers) do
        local lease = redis.call('ZSCORE', key('leases'), worker)
        if worker == args.worker or (lease and lease - args.lease_ms >= now - args.draining_ms) then
            return true
        end
    end
    return false
end

local function is_unsaved(session)
    -- A session with `found` is new or restarted and has run nothing, so there is nothing to save.
    return state_of(session) == 'idle' and not session.checkpoint and not session.found
        and cjson.decode(session.ref).address == ''
end

-- Processes go on between jobs, so an earlier snapshot is not enough.
local function needs_saving(session)
    local wants_snapshot = args.may_snapshot and can_snapshot(session) and state_of(session) == 'idle'
        and not session.found
    return (is_unsaved(session) or wants_snapshot) and not has_heard_from({ session.rescuer })
end

local function count_unsaved(site)
    for _, peer in ipairs(workers_on(site)) do
        if peer ~= args.worker then
            return 0
        end
    end
    local count = 0
    for _, name in ipairs(redis.call('SMEMBERS', key('site', site))) do
        local session = redis.call('HEXISTS', key(name), 'checkpoint') == 0 and read(key(name)) or {}
        local left_to_another = session.rescuer ~= args.worker and has_heard_from({ session.rescuer })
        if is_unsaved(session) and not left_to_another then
            count = count + 1
        end
    end
    return count
end

if args.last then
    local unsaved = 0
    for _, site in ipairs(args.sites) do
        unsaved = unsaved + count_unsaved(site)
    end
    return reply({ verdict = 'counted', unsaved = unsaved })
end

-- Those that have no checkpoint at all come first.
local function add_sessions_on(site, names)
    local later = {}
    for _, name in ipairs(redis.call('SMEMBERS', key('site', site))) do
        table.insert(redis.call('HEXISTS', key(name), 'checkpoint') == 0 and names or later, name)
    end
    for _, name in ipairs(later) do
        table.insert(names, name)
    end
end

local sessions, names, lone_sites = {}, args.names or {}, {}
for _, site in ipairs(args.sites) do
    local peers = workers_on(site)
    if contains(peers, args.worker) then
        -- No heartbeat has marked the caller as draining yet. Until one does, the caller would count on itself to adopt
        -- its sessions, or two draining workers would count on each other.
        return reply({ verdict = 'save', waiting = true })
    end
    if surveying and not is_site_checked(site) then -- Redis may not know all that there is to save.
        return reply({ verdict = 'save', waiting = true })
    end
    if not has_heard_from(peers) then
        lone_sites[site] = peers
        if not args.names then
            add_sessions_on(site, names)
        end
    end
end

local rest = {}
for index, name in ipairs(names) do
    local session = #sessions < args.limit and index <= MAX_READS and read(key(name))
    if not session then
        table.insert(rest, name)
    elseif lone_sites[session.site] and needs_saving(session) then
        if args.may_wait and (lone_sites[session.site][1] or is_alive(session.rescuer)) then
            return reply({ verdict = 'save', sessions = sessions, waiting = true })
        end
        redis.call('HSET', key(name), 'rescuer', args.worker)
        table.insert(sessions, order_save(name, session))
    end
end
return reply({ verdict = 'save', sessions = sessions, rest = rest })
