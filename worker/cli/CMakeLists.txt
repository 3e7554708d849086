add_executable(sandfleet
    answer.c caller.c command.c embedded.c main.c reorder.c terminal.c text_file.c
    commands/mcp.c commands/record.c commands/replay/progress.c commands/replay/replay.c commands/run/job.c
    commands/run/output.c commands/run/run.c commands/serve.c commands/submit/job_file.c commands/submit/submit.c
    commands/worker.c
    embedded/admission.c embedded/broker.c embedded/peer.c embedded/redis.c embedded/scratch.c embedded/stack.c
    status/close.c status/dead.c status/resend.c status/show.c status/status.c)
target_link_libraries(sandfleet PRIVATE fleet client gateway replay ${CMAKE_DL_LIBS})
target_link_options(sandfleet PRIVATE LINKER:--gc-sections LINKER:--as-needed)
# So that the shared libraries call those of embedded/admission.c.
target_link_options(sandfleet PRIVATE LINKER:--export-dynamic-symbol=accept LINKER:--export-dynamic-symbol=accept4)
set_target_properties(sandfleet PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

target_sources(sandfleet PRIVATE doctor/doctor.c doctor/backend.c doctor/kafka.c doctor/redis.c)

add_dependencies(sandfleet libsandfleet) # Whoever builds the program can try the library too.
install(TARGETS sandfleet)
