-- What a session records of its checkpoint's snapshot, which holds the whole sandbox:
--   snapshot       the checkpoint's uri, until the session's next job ends
--   snapshot_at    when its save began
--   snapshot_live  the session's `live` at that time
--   changed_at     when the sandbox was last changed by something that is no job of the session's own
--
-- From prelude.lua: key, now

-- Searches the ref's JSON text, because this runs too often to decode it.
local function can_snapshot(session)
    return session.ref ~= nil and session.ref:find('"snapshots":true', 1, true) ~= nil
end

local function has_snapshot(session)
    return session.snapshot ~= nil and session.snapshot == session.checkpoint
end

-- Records that `checkpoint` has a snapshot. With nil, records that the session has no current snapshot.
local function note_snapshot(name, session, checkpoint, began)
    if session.snapshot then
        redis.call('HDEL', key(name), 'snapshot', 'snapshot_at', 'snapshot_live')
    end
    session.snapshot, session.snapshot_at, session.snapshot_live = checkpoint or nil, began, session.live
    if checkpoint then
        redis.call('HSET', key(name), 'snapshot', checkpoint, 'snapshot_at', began)
    end
    if checkpoint and session.live then
        redis.call('HSET', key(name), 'snapshot_live', session.live)
    end
end

local function note_change(name, session, at)
    if can_snapshot(session) and at > tonumber(session.changed_at or 0) then
        redis.call('HSET', key(name), 'changed_at', at)
    end
end

-- Copies the session's snapshot fields into `to`, if they describe the checkpoint that `to` has.
local function with_snapshot(to, session)
    if session.snapshot and session.snapshot == to.checkpoint then
        to.snapshot, to.snapshot_at, to.snapshot_live = session.snapshot, session.snapshot_at, session.snapshot_live
        to.changed_at = session.changed_at
    end
    return to
end

-- Adds a warning to the JSON list of what a restore lost, so that the caller does not mistake an ordinary checkpoint's
-- restore for a snapshot's.
local function lost_without_snapshot(list)
    local names = cjson.decode(list or '[]')
    table.insert(names, 'any background process or temporary file')
    return cjson.encode(names)
end

-- What a sandbox that goes on from the snapshot lacks, as a JSON list.
local function lost_since_snapshot(session)
    local is_behind = tonumber(session.changed_at or 0) > tonumber(session.snapshot_at or now)
    return is_behind and '["any change after the snapshot"]' or '[]'
end
