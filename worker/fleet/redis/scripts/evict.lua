-- Moves sessions out of sandboxes that are about to end. Safe to repeat, and for any number of workers at once.
--   args.evicted  the ids of such sandboxes, of any namespace. Their sessions start no job while workers keep saying so
--   args.saving   those that the caller is saving, and args.gone those that it found gone
--   args.saved    checkpoints that the caller has written, as in upkeep/rescues.h
--   args.limit    how many more sessions it can save
-- The answer's `sessions` are for the caller to save, and `moved` lists {session, saved} for those that have left.
--
-- From prelude.lua: allow_when_full, args, contains, is_alive, key, now, read, reply
-- From state.lua: state_of
-- From sessions.lua: has_live_state, lose, order_save, take_save
-- From eras.lua: current_era, is_checked

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
allow_when_full()
local era = current_era()
local moved, sessions = {}, {}

local function is_movable(session, sandbox)
    return session.sandbox == sandbox and state_of(session) == 'idle' and is_checked(era, session.site, sandbox)
end

local function move(name, session)
    redis.call('DEL', key('eviction', session.sandbox))
    lose(name, session, 'SandboxGone')
    table.insert(moved, { session = name, saved = session.checkpoint ~= nil })
end

-- A checkpoint that is not accepted is left to expire rather than deleted. This call may be a repeat, and a later
-- checkpoint may build on that checkpoint by now.
for _, save in ipairs(args.saved) do
    local session = read(key(save.session))
    if is_movable(session, save.sandbox) and tonumber(session.count) == save.count then
        take_save(save.session, session, save)
        move(save.session, session)
    end
end

-- No index leads from a sandbox to its session. So this reads the sessions of the caller's sites, once for each batch
-- of evictions, and notes what it has found.
local names
local function find_session(sandbox)
    local name = redis.call('HGET', key('eviction', sandbox), 'session')
    if name or redis.call('SISMEMBER', key('sandboxes'), sandbox) == 0 then
        return name
    elseif not names then
        names = {}
        for _, site in ipairs(args.sites) do
            for _, each in ipairs(redis.call('SMEMBERS', key('site', site))) do
                names[redis.call('HGET', key(each), 'sandbox') or ''] = each
            end
        end
    end
    return names[sandbox]
end

local function evict(sandbox)
    local name, eviction = find_session(sandbox), key('eviction', sandbox)
    local session = name and read(key(name))
    if not session or session.sandbox ~= sandbox then
        return
    end
    redis.call('HSET', key(name), 'evicted_until', now + args.lease_ms)
    redis.call('HSET', eviction, 'session', name)
    redis.call('PEXPIRE', eviction, 2 * args.lease_ms)
    if contains(args.saving, sandbox) then
        redis.call('HSET', eviction, 'saving_until', now + args.lease_ms)
    elseif not is_movable(session, sandbox) then
        return
    elseif contains(args.gone, sandbox) or (session.checkpoint and not has_live_state(session)) then
        move(name, session)
    elseif #sessions < args.limit and tonumber(redis.call('HGET', eviction, 'saving_until') or 0) <= now then
        redis.call('HSET', eviction, 'saving_until', now + args.lease_ms)
        table.insert(sessions, order_save(name, session))
    end
end

for _, sandboxes in ipairs({ args.saving, args.gone, args.evicted }) do
    for _, sandbox in ipairs(sandboxes) do
        evict(sandbox)
    end
end
return reply({ verdict = 'evicting', sessions = sessions, moved = moved })
