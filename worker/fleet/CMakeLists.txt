# fleet_core makes the worker's decisions. The program, or the simulation, supplies the I/O modules that it calls.
file(GLOB forward_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} forward/*.c)
set(io_sources worker.c kafka/intake.c kafka/probe.c metrics/exposition.c metrics/monitor.c redis/batches.c
               redis/connection.c ${forward_sources})
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
list(REMOVE_ITEM core_sources ${io_sources})
add_library(fleet_core OBJECT ${core_sources})
target_link_libraries(fleet_core PUBLIC wire PkgConfig::hiredis)

file(GLOB scripts CONFIGURE_DEPENDS redis/scripts/*.lua)
foreach(script ${scripts} ${PROJECT_SOURCE_DIR}/common/view/state.lua)
  get_filename_component(name ${script} NAME_WE)
  sandfleet_embed(fleet_core lua_${name} ${script})
endforeach()

sandfleet_library(fleet SOURCES ${io_sources}
                  LINKS fleet_core checkpoint egress httpd net run sandbox store view redis_connection offload)
