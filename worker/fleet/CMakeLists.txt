# The decisions. The I/O modules that they call are left for the program, or the simulation, to supply.
add_library(fleet_core OBJECT fleet.c retry.c tenant.c
            capacity/fair_queue.c capacity/placement.c capacity/pool.c capacity/room.c capacity/sandbox_queue.c
            capacity/scheduler.c
            kafka/backlog.c kafka/budget.c kafka/offsets.c kafka/progress.c kafka/record.c kafka/replies.c
            metrics/counters.c
            redis/call.c redis/mail.c redis/scripts.c redis/stored.c
            task/advance.c task/claim.c task/moves.c task/offer.c task/publish.c task/result.c task/session_queue.c
            task/handover.c task/notes.c task/signals.c task/task.c task/tasks.c
            upkeep/drain_saves.c upkeep/journal.c upkeep/lease.c upkeep/reaper.c upkeep/survey.c)
target_link_libraries(fleet_core PUBLIC wire PkgConfig::hiredis)
foreach(script prelude records sessions heartbeat offer finish control signals progress register reap sweep drain
               caps place suspend eras survey recover)
  sandfleet_embed(fleet_core lua_${script} redis/scripts/${script}.lua)
endforeach()
sandfleet_embed(fleet_core lua_state ${PROJECT_SOURCE_DIR}/common/view/state.lua)

sandfleet_library(fleet SOURCES worker.c kafka/intake.c kafka/probe.c metrics/exposition.c metrics/monitor.c redis/connection.c
                  LINKS fleet_core checkpoint httpd net run sandbox store view redis_connection offload)
