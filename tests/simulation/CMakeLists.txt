add_executable(simulation checker.c concurrent_model.c events.c faults.c guest_model.c journal_model.c kafka_model.c
                          main.c redis_model.c rollback.c room_checker.c routine_checker.c sandbox_model.c scenarios.c store_model.c
                          workload.c)
target_link_libraries(simulation PRIVATE fleet_core)
target_link_options(simulation PRIVATE
                    LINKER:--wrap=clock_steady_ms,--wrap=clock_wall_ms,--wrap=random_bytes,--wrap=random_hex)

# Recording a stack for each allocation would take most of the time. Replay a failing seed by hand to get them.
# Each step waits for Redis, which a busy machine makes many times slower, so only a schedule has a short time limit.
# Its time is simulated, so it can give way to the tests that run beside it.
function(simulation_test name)
  add_test(NAME simulation_${name} COMMAND nice $<TARGET_FILE:simulation> ${ARGN})
  set_tests_properties(simulation_${name} PROPERTIES TIMEOUT 3600
                       ENVIRONMENT ASAN_OPTIONS=malloc_context_size=0:quarantine_size_mb=16)
endfunction()

simulation_test(a 1 1000)
simulation_test(b 1001 1000)
simulation_test(host_drain 1 300 host_drain) # Most other traits exclude it.
simulation_test(replaced 1 300 recreation truncation gaps crashes rebalances)
simulation_test(rollback 1 300 rollback two_primaries crashes durable repeats)
simulation_test(placement 1 300 tight unhealthy low_memory caps durable lost_mail drains)
simulation_test(crowded 1 100 crowded crashes drains rebalances)
simulation_test(concurrent 1 200 concurrent crashes freezes cuts drains rebalances lost_mail sandbox_deaths durable)
simulation_test(snapshots 1 200 snapshots durable short_idle tight crashes drains store_outage sandbox_deaths)
simulation_test(resumed 1 100 snapshots concurrent drains durable)
simulation_test(scale scale)
foreach(scenario skewed flood capped nested rare_images silent)
  simulation_test(${scenario} 1 4 ${scenario})
endforeach()
