add_executable(simulation checker.c events.c faults.c guest_model.c journal_model.c kafka_model.c main.c redis_model.c
                          rollback.c room_checker.c sandbox_model.c scenarios.c store_model.c workload.c)
target_link_libraries(simulation PRIVATE fleet_core)
target_link_options(simulation PRIVATE
                    LINKER:--wrap=clock_steady_ms,--wrap=clock_wall_ms,--wrap=random_bytes,--wrap=random_hex)

add_test(NAME simulation_a COMMAND simulation 1 1000)
add_test(NAME simulation_b COMMAND simulation 1001 1000)
add_test(NAME simulation_host_drain COMMAND simulation 1 300 host_drain) # Most other traits exclude it.
add_test(NAME simulation_replaced COMMAND simulation 1 300 recreation truncation gaps crashes rebalances)
add_test(NAME simulation_rollback COMMAND simulation 1 300 rollback two_primaries crashes durable repeats)
add_test(NAME simulation_placement COMMAND simulation 1 300 tight unhealthy low_memory caps durable lost_mail drains)
add_test(NAME simulation_crowded COMMAND simulation 1 100 crowded crashes drains rebalances)
add_test(NAME simulation_scale COMMAND simulation scale)
foreach(scenario skewed flood capped nested rare_images silent)
  add_test(NAME simulation_${scenario} COMMAND simulation 1 4 ${scenario})
endforeach()
# Recording a stack for each allocation would take most of the time. Replay a failing seed by hand to get them.
set_tests_properties(simulation_a simulation_b simulation_host_drain simulation_replaced simulation_placement
                     simulation_rollback simulation_crowded simulation_scale PROPERTIES ENVIRONMENT
                     ASAN_OPTIONS=malloc_context_size=0:quarantine_size_mb=16)
