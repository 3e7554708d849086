set(sources attach.c bash.c blobs.c box.c calls.c capture.c changes.c channel.c config.c connection.c delivery.c
            events.c fault.c file_ops.c filter.c io.c job.c kernel.c kernels.c languages.c ops.c processes.c r_source.c
            packer.c result.c running.c serve.c spawn.c template.c transfer.c unpacker.c variables.c files/workspace.c)

# Each file in kernels/LANGUAGE is part of that language's driver.
add_library(guest_drivers STATIC ${CMAKE_CURRENT_BINARY_DIR}/driver_files.c)
target_include_directories(guest_drivers PRIVATE ${jansson_INCLUDE_DIRS})
file(GLOB drivers CONFIGURE_DEPENDS LIST_DIRECTORIES false RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/kernels kernels/*/*)
foreach(driver ${drivers})
  string(MAKE_C_IDENTIFIER driver_${driver} symbol)
  string(REPLACE "/" "\", \"" names ${driver})
  sandfleet_embed(guest_drivers ${symbol} kernels/${driver})
  string(APPEND declarations "EMBEDDED(${symbol});\n")
  string(APPEND rows "{\"${names}\", ${symbol}, ${symbol}_end},\n")
endforeach()
file(CONFIGURE OUTPUT driver_files.c CONTENT
     "#include \"common/base/embedded.h\"\n#include \"worker/guest/languages.h\"\n${declarations}\
const struct driver_file driver_files[] = {\n${rows}{0}};\n")

# The program is static, so it has its own uninstrumented build of the little that it needs from common.
set(shared base/base64.c base/buffer.c base/clock.c base/descriptors.c base/error.c base/memory.c base/random.c base/utf8.c base/value.c
           wire/codec.c wire/codec_json.c wire/codec_msgpack.c wire/frame.c)
list(TRANSFORM shared PREPEND ${PROJECT_SOURCE_DIR}/common/)
add_executable(guest main.c ${sources} ${shared})
target_include_directories(guest PRIVATE ${jansson_INCLUDE_DIRS} ${msgpack_INCLUDE_DIRS})
target_link_directories(guest PRIVATE ${jansson_LIBRARY_DIRS} ${msgpack_LIBRARY_DIRS})
target_link_libraries(guest PRIVATE guest_drivers ${jansson_LIBRARIES} ${msgpack_LIBRARIES} m)
target_link_options(guest PRIVATE -static-pie -s -Wl,--gc-sections)

# The same code under the sanitizers, for the unit and fuzz tests.
sandfleet_library(guest_parts SOURCES ${sources} LINKS wire guest_drivers)
set_target_properties(guest_parts PROPERTIES EXCLUDE_FROM_ALL ON)
