-- Names the state of a session from the fields of its hash. The worker's scripts and the read-only view both use it,
-- and nothing else infers a state from which fields exist.
--   absent     there is no such session
--   idle       it has a sandbox, and no current job
--   busy       it has a sandbox, and a worker has claimed a job in it
--   suspended  it has only a checkpoint
--   lost       it has neither, and remembers why

local function state_of(session)
    if session.ref then
        return session.job and 'busy' or 'idle'
    end
    return session.checkpoint and 'suspended' or session.lost and 'lost' or 'absent'
end

local function has_sandbox(session)
    local state = state_of(session)
    return state == 'idle' or state == 'busy'
end
