add_executable(sandfleet main.c command.c embedded.c private_broker.c private_redis.c scratch.c stack.c)
target_link_libraries(sandfleet PRIVATE fleet client)
target_link_options(sandfleet PRIVATE LINKER:--gc-sections LINKER:--as-needed)
set_target_properties(sandfleet PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The subcommands, each with the libraries that only it needs.
target_sources(sandfleet PRIVATE worker.c)
target_sources(sandfleet PRIVATE serve.c mcp.c)
target_link_libraries(sandfleet PRIVATE gateway)
target_sources(sandfleet PRIVATE caller.c text_file.c run.c run_job.c run_output.c submit.c job_file.c reorder.c)
target_sources(sandfleet PRIVATE record.c replay.c replay_progress.c)
target_link_libraries(sandfleet PRIVATE replay)
target_sources(sandfleet PRIVATE answer.c terminal.c status.c status_close.c status_dead.c status_resend.c status_show.c)
target_sources(sandfleet PRIVATE doctor/doctor.c doctor/backend.c doctor/kafka.c doctor/redis.c)

add_dependencies(sandfleet libsandfleet) # Whoever builds the program can try the library too.
install(TARGETS sandfleet)
