-- Notes what the caller has free, and finds other workers for the jobs that need a new sandbox and should not wait for
-- the caller. It looks at a few workers, however many there are. capacity/placement.c is the caller.
--   args.report   the caller's room. `vacancies` maps each backend that it accepts sandboxes of to its vacancy, and
--                 `BACKEND:suspending` to the vacancy that it would have by suspending idle sessions
--   args.spent    tokens whose jobs the report includes
--   args.images   images that it has newly `held`, and those that are `gone`
--   args.request  `count` jobs that need `backend`, `image` and `memory_mb`. They go to workers whose vacancy is above
--                 `with_image` or `without_image`. If none is, and the first `may_wait`, it goes to the least busy.
--                 Failing that, with `may_suspend` they go to workers that can suspend sessions
-- The answer's `found` has the `grants`, the best vacancies that are left, and whether any worker has `accepted` such
-- jobs. `wake` lists readers that wait for a vacancy such as the caller now has.
--
-- From prelude.lua: allow_when_full, args, is_alive, key, LOST_TTL_MS, now, reply

local CANDIDATES = 8
local TOKEN_MS = 1000 -- A token that is not reported by then was lost with its mail.

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
allow_when_full()

local function add(set, score, member)
    redis.call('ZADD', set, score, member)
    redis.call('PEXPIRE', set, LOST_TTL_MS)
end

local function room_of(worker)
    local packed = redis.call('GET', key('room', worker))
    return packed and cmsgpack.unpack(packed) or { vacancies = {}, at = 0 }
end

local function count_tokens_on_their_way()
    local tokens = key('tokens', args.worker)
    if args.spent[1] then
        redis.call('ZREM', tokens, unpack(args.spent))
    end
    redis.call('ZREMRANGEBYSCORE', tokens, '-inf', now - TOKEN_MS)
    return redis.call('ZCARD', tokens)
end

local function note_report(report)
    local wake, coming = {}, count_tokens_on_their_way()
    for backend in pairs(room_of(args.worker).vacancies) do
        if not report.vacancies[backend] then
            redis.call('ZREM', key('vacancies', backend), args.worker)
        end
    end
    for backend, vacancy in pairs(report.vacancies) do
        local before = tonumber(redis.call('ZSCORE', key('vacancies', backend), args.worker) or 0)
        add(key('vacancies', backend), vacancy - coming, args.worker)
        if vacancy - coming > math.max(before, 0) then
            wake[#wake + 1] = redis.call('ZPOPMIN', key('waiting', backend))[1]
        end
    end
    report.at, report.free_mb = now, args.free_mb
    redis.call('SET', key('room', args.worker), cmsgpack.pack(report), 'PX', 60000 + args.lease_ms)
    return wake
end

local function note_images(images)
    for _, image in ipairs(images.gone) do
        redis.call('ZREM', key('holders', image), args.worker)
    end
    for _, image in ipairs(images.held) do
        add(key('holders', image), now, args.worker)
    end
end

-- The first few other workers of a sorted set. One that has stopped reporting is taken out of it.
local function first_of(set, order)
    local workers = {}
    for _, worker in ipairs(redis.call(order, set, 0, CANDIDATES)) do
        local room = worker ~= args.worker and room_of(worker)
        if room and now - room.at > args.lease_ms / 2 then
            redis.call('ZREM', set, worker)
        elseif room then
            workers[worker] = room
            table.insert(workers, worker)
        end
    end
    return workers
end

-- The candidates are the workers with the highest vacancies, and a few that have the image. Workers with the image take
-- turns at being considered.
local function find_candidates(request)
    local vacancies, holders = key('vacancies', request.backend), request.image and key('holders', request.image)
    local candidates, seen = {}, {}
    for _, workers in ipairs({ first_of(vacancies, 'ZREVRANGE'), holders and first_of(holders, 'ZRANGE') or nil }) do
        for _, worker in ipairs(workers) do
            local vacancy = not seen[worker] and tonumber(redis.call('ZSCORE', vacancies, worker))
            local has_image = not holders or redis.call('ZSCORE', holders, worker)
            if holders and has_image then
                redis.call('ZADD', holders, now, worker)
            end
            if vacancy and workers[worker].largest_mb >= request.memory_mb then
                local class = has_image and 'with_image' or 'without_image'
                table.insert(candidates, { worker = worker, vacancy = vacancy, class = class })
            end
            seen[worker] = true
        end
    end
    return candidates
end

local function best_of(candidates, class)
    local best
    for _, candidate in ipairs(candidates) do
        if (not class or candidate.class == class) and (not best or candidate.vacancy > best.vacancy) then
            best = candidate
        end
    end
    return best
end

local function choose(candidates, request, is_first)
    for _, class in ipairs({ 'with_image', 'without_image' }) do
        local best = best_of(candidates, class)
        if best and best.vacancy > request[class] then
            return best
        end
    end
    return is_first and request.may_wait and (best_of(candidates, 'with_image') or best_of(candidates)) or nil
end

local function find(request)
    local candidates, grants = find_candidates(request), {}
    local chosen = request.count > 0 and choose(candidates, request, true)
    while chosen do
        local token = string.format('%s:%.0f:%d:%d', args.worker, now, args.serial, #grants)
        chosen.vacancy = chosen.vacancy - 1
        redis.call('ZADD', key('vacancies', request.backend), chosen.vacancy, chosen.worker)
        redis.call('ZADD', key('tokens', chosen.worker), now, token)
        redis.call('PEXPIRE', key('tokens', chosen.worker), 60000)
        table.insert(grants, { worker = chosen.worker, token = token })
        chosen = #grants < request.count and choose(candidates, request, false)
    end
    if #grants < request.count and request.with_image == 0 then
        redis.call('ZADD', key('waiting', request.backend), 'NX', now, args.worker)
        redis.call('PEXPIRE', key('waiting', request.backend), 60000)
    end
    local found = { grants = grants, accepted = candidates[1] ~= nil }
    for _, class in ipairs({ 'with_image', 'without_image' }) do
        local best = best_of(candidates, class)
        found[class] = best and best.vacancy
    end
    -- Workers past those that were looked at may have as much free, so the caller should ask again at once.
    found.more = grants[1] and #grants < request.count and #candidates >= CANDIDATES
    return found
end

local function find_or_suspend(request)
    local found = find(request)
    if not found.grants[1] and request.may_suspend then
        request.backend, request.may_wait = request.backend .. ':suspending', false
        found.grants = find(request).grants
    end
    return found
end

local found = args.request and find_or_suspend(args.request)
local wake = note_report(args.report)
if args.images then
    note_images(args.images)
end
local top = redis.call('ZREVRANGE', key('vacancies', args.backend), 0, 1, 'WITHSCORES')
return reply({
    verdict = 'noted',
    found = found,
    wake = wake,
    best = tonumber(top[1] == args.worker and top[4] or top[1] ~= args.worker and top[2] or 0),
    workers = redis.call('ZCARD', key('leases')),
})
