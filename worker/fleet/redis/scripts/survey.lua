-- Hands out the sandboxes of args.site that have not been checked in the era args.era.
--   args.listed  the refs of all the site's sandboxes, if the caller has just listed them
--   args.held    ids that the caller has a link to. It gets those first, whoever else was given them
--   args.limit   how many it can take
-- Each of `due` has a `ref`, and in `after` the number of its jobs that Redis knows. `left` counts the unchecked.
--
-- From prelude.lua: allow_when_full, args, key, LOST_TTL_MS, now, reply
-- From eras.lua: check_surveyor, is_recent, listed_at, note_in_survey

local refusal, era, surveying = check_surveyor()
if refusal then
    return reply({ verdict = refusal })
elseif not is_recent(era) then
    return reply({ verdict = 'surveyed', left = 0 })
end
allow_when_full()

local unchecked = key('unchecked', args.site)

local function add_listed()
    local first = not listed_at(args.site)
    if first then
        redis.call('DEL', unchecked)
        note_in_survey(era, 'site:' .. args.site, now)
    end
    local sessions = {}
    for _, name in ipairs(redis.call('SMEMBERS', key('site', args.site))) do
        sessions[redis.call('HGET', key(name), 'sandbox') or ''] = name
        if first and redis.call('HEXISTS', key(name), 'job') == 1 then -- It may have ended, so the reaper looks.
            redis.call('ZADD', key('idle'), now, name)
        end
    end
    for _, ref in ipairs(args.listed) do
        local id = cjson.decode(ref).id
        local found = cmsgpack.pack({ ref = ref, session = sessions[id] })
        if redis.call('HSETNX', key('survey'), 'sandbox:' .. id, found) == 1 then
            redis.call('ZADD', unchecked, now, id)
        end
    end
    redis.call('PEXPIRE', unchecked, LOST_TTL_MS)
end

if args.listed and (surveying or not listed_at(args.site)) then
    add_listed()
end

local due = {}

local function hand_out(id)
    local found = cmsgpack.unpack(redis.call('HGET', key('survey'), 'sandbox:' .. id))
    local session = found.session and redis.call('HMGET', key(found.session), 'sandbox', 'count') or {}
    redis.call('ZADD', unchecked, now + args.lease_ms / 2, id) -- If it is not checked by then, it is handed out again.
    table.insert(due, { ref = found.ref, after = session[1] == id and tonumber(session[2]) or 0 })
end

for _, id in ipairs(args.held) do
    if redis.call('ZSCORE', unchecked, id) then
        hand_out(id)
    end
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', unchecked, '-inf', now, 'LIMIT', 0, args.limit - #args.held)) do
    hand_out(id)
end
return reply({ verdict = 'surveyed', due = due, left = redis.call('ZCARD', unchecked) })
