-- Notices that Redis may have lost writes, and says what can be trusted since.
--
-- Redis has a new replication id after each failover and each restart. That begins an era, which is named by the time
-- of its start. The workers then survey their sites: survey.lua lists the sandboxes as unchecked, and recover.lua
-- brings Redis up to date with each guest's journal. docs/internals/reliability.md has the whole account.
--
-- From prelude.lua: allow_when_full, args, is_alive, key, LOST_TTL_MS, now, read, workers_on

-- In the hash `survey`, `site:SITE` is AWAITED and then the time of its listing. `sandbox:ID` is what survey.lua found,
-- and then ANSWERED or GONE.
local AWAITED, ANSWERED, GONE = 'awaited', 'answered', 'gone'

-- Empty if the server does not say.
local function replication_id()
    local info = redis.pcall('INFO', 'replication')
    return type(info) == 'string' and info:match('master_replid:(%x+)') or ''
end

local function note_in_survey(era, field, value)
    allow_when_full()
    redis.call('HSET', key('survey'), field, value)
    redis.call('PEXPIRE', key('survey'), era + LOST_TTL_MS - now)
end

local function await_sites(era, sites)
    for _, site in ipairs(sites) do
        if redis.call('HEXISTS', key('survey'), 'site:' .. site) == 0 then
            note_in_survey(era, 'site:' .. site, AWAITED)
        end
    end
end

local function begin_era(era)
    redis.call('DEL', key('survey'))
    redis.call('HSET', key('fleet'), 'era', era, 'surveying', now, 'answering_since', now)
    for worker, packed in pairs(read(key('members'))) do
        redis.call('DEL', key('spares', worker)) -- A session may have taken any of them.
        local member = cmsgpack.unpack(packed)
        await_sites(era, member.listed and member.sites or {}) -- Release 0.1 surveys nothing.
    end
end

-- The era, which is 0 until the first change, and while its survey goes on, the time of the survey's last progress.
-- Call it before anything else is read. `served`: the caller has used this namespace, so it should not be new.
local unchanged_era
local function current_era(served)
    if unchanged_era then
        return unchanged_era
    end
    local stored, actual = redis.call('HMGET', key('fleet'), 'replication_id', 'era', 'surveying'), replication_id()
    local era = tonumber(stored[2] or 0)
    if stored[1] == actual then
        unchanged_era = not stored[3] and era -- For the rest of a batch.
        return era, tonumber(stored[3])
    end
    allow_when_full()
    redis.call('HSET', key('fleet'), 'replication_id', actual)
    if not stored[1] and not served then
        return era
    end
    era = math.max(now, era + 1)
    begin_era(era)
    return era, now
end

-- Returns 'fenced' for a dead caller, 'stale' if args.era is not the current era, or else nil. Unless the caller is
-- dead, the results of current_era() follow.
local function check_surveyor()
    if not is_alive(args.worker) then
        return 'fenced'
    end
    local era, surveying = current_era()
    return era ~= args.era and 'stale' or nil, era, surveying
end

-- Whether the era began less than LOST_TTL_MS ago. A sandbox affected by a lost write is assumed not to live longer.
local function is_recent(era)
    return now < era + LOST_TTL_MS
end

local function listed_at(site)
    return tonumber(redis.call('HGET', key('survey'), 'site:' .. site))
end

local function is_left_to_old_workers(site)
    local workers = workers_on(site)
    for _, worker in ipairs(workers) do
        if cmsgpack.unpack(redis.call('HGET', key('members'), worker)).listed then
            return false
        end
    end
    return workers[1] ~= nil
end

-- Whether Redis knows all that the sandbox's guest does.
local function is_checked(era, site, sandbox)
    if not is_recent(era) then
        return true
    elseif listed_at(site) then
        return not redis.call('ZSCORE', key('unchecked', site), sandbox)
    end
    return is_left_to_old_workers(site)
end

-- Whether the session's guest has answered the survey, so that the session may go on before the survey ends. A session
-- whose sandbox is gone must wait, since a lost write may have given it another sandbox.
local function has_answered(session)
    return session.sandbox and redis.call('HGET', key('survey'), 'sandbox:' .. session.sandbox) == ANSWERED
end

-- Whether the session's current job may have ended in a write that was lost.
local function may_have_ended(era, session)
    return session.started == session.job or tonumber(session.claimed_at or now) < era
end

local function is_site_checked(site)
    return listed_at(site) and redis.call('EXISTS', key('unchecked', site)) == 0
end

-- Each worker must have listed its sites itself, since it may have used the old primary for longer than the others.
-- One that is cut off from its engine cannot, and has started nothing either.
local function is_survey_complete(era)
    if now - era < args.lease_ms / 2 then -- Lets a worker rejoin if Redis lost its membership.
        return false
    end
    for _, packed in ipairs(redis.call('HVALS', key('members'))) do
        local member = cmsgpack.unpack(packed)
        if member.listed and member.listed ~= era and not member.unhealthy then
            return false
        end
        for _, site in ipairs(member.listed and member.sites or {}) do
            if not is_site_checked(site) then
                return false
            end
        end
    end
    for _, field in ipairs(redis.call('HKEYS', key('survey'))) do
        if field:sub(1, 5) == 'site:' and not is_site_checked(field:sub(6)) then
            return false
        end
    end
    return true
end

-- For a heartbeat. The survey ends once it is complete, or has made no progress for args.unreachable_ms.
local function follow_survey(era, surveying)
    if not surveying then
        return
    end
    await_sites(era, args.sites)
    local since = math.max(surveying, redis.call('HGET', key('fleet'), 'answering_since'))
    if now - since >= args.unreachable_ms or is_survey_complete(era) then
        redis.call('HDEL', key('fleet'), 'surveying')
    end
end
