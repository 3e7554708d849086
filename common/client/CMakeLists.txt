sandfleet_library(client SOURCES client.c envelope.c inbox.c letters.c sessions.c silence.c LINKS net wire)

# libsandfleet.so exports only what sandfleet.h declares.
add_library(libsandfleet SHARED sandfleet.c)
target_link_libraries(libsandfleet PRIVATE client)
target_link_options(libsandfleet PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/sandfleet.map
                                         LINKER:--gc-sections LINKER:--as-needed)
set_target_properties(libsandfleet PROPERTIES OUTPUT_NAME sandfleet SOVERSION 1 PUBLIC_HEADER sandfleet.h
                                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(GNUInstallDirs)
file(RELATIVE_PATH pc_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(sandfleet.pc.in sandfleet.pc @ONLY)
install(TARGETS libsandfleet)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sandfleet.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
