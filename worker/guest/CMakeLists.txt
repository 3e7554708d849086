file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
list(REMOVE_ITEM sources main.c server/sanitizer.c)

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
     "#include \"common/base/embedded.h\"\n#include \"worker/guest/kernels/languages.h\"\n${declarations}\
const struct driver_file driver_files[] = {\n${rows}{0}};\n")

# The program is static, so it has its own build of the little that it needs from common.
set(shared base/address.c base/base64.c base/buffer.c base/clock.c base/descriptors.c base/error.c base/json_text.c
           base/memory.c base/random.c base/utf8.c base/value.c wire/codec.c wire/codec/json.c wire/codec/msgpack.c
           wire/frame.c wire/channel_data.c wire/secure.c)
list(TRANSFORM shared PREPEND ${PROJECT_SOURCE_DIR}/common/)
add_executable(guest main.c ${sources} ${shared})
target_include_directories(guest PRIVATE ${jansson_INCLUDE_DIRS} ${msgpack_INCLUDE_DIRS} ${sodium_INCLUDE_DIRS})
target_link_directories(guest PRIVATE ${jansson_LIBRARY_DIRS} ${msgpack_LIBRARY_DIRS} ${sodium_LIBRARY_DIRS})
target_link_libraries(guest PRIVATE guest_drivers ${jansson_LIBRARIES} ${msgpack_LIBRARIES} ${sodium_LIBRARIES} m)
target_link_options(guest PRIVATE -static-pie -s -Wl,--gc-sections)

if(SANDFLEET_SANITIZE)
  # UBSan works in a static program, so the guest of every sandbox has it.
  target_sources(guest PRIVATE server/sanitizer.c)
  target_compile_options(guest PRIVATE -fsanitize=undefined -fno-sanitize-recover=all)
  target_link_options(guest PRIVATE -fsanitize=undefined)

  # ASan needs the dynamic C library. The tests that start a guest themselves use this one, which needs no other.
  add_executable(guest_asan main.c ${shared})
  target_include_directories(guest_asan PRIVATE ${jansson_INCLUDE_DIRS} ${msgpack_INCLUDE_DIRS} ${sodium_INCLUDE_DIRS})
  target_link_directories(guest_asan PRIVATE ${jansson_LIBRARY_DIRS} ${msgpack_LIBRARY_DIRS} ${sodium_LIBRARY_DIRS})
  target_link_libraries(guest_asan PRIVATE $<TARGET_FILE:guest_parts> guest_drivers instrumented -Wl,-Bstatic
                                           ${jansson_LIBRARIES} ${msgpack_LIBRARIES} ${sodium_LIBRARIES} -Wl,-Bdynamic m)
  add_dependencies(guest_asan guest_parts)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU) # Clang does so unasked.
    target_link_options(guest_asan PRIVATE -static-libasan -static-libubsan -static-libgcc)
  endif()
endif()

# The same code under the sanitizers, for the unit and fuzz tests.
sandfleet_library(guest_parts SOURCES ${sources} LINKS wire guest_drivers)
set_target_properties(guest_parts PROPERTIES EXCLUDE_FROM_ALL ON)
