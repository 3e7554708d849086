cmake_minimum_required(VERSION 3.22)
project(sandfleet VERSION 0.2.0 LANGUAGES C)

option(SANDFLEET_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SANDFLEET_FUZZ "Build the libFuzzer targets (needs clang)" OFF)
option(BUILD_TESTING "Build the unit tests" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g") # Assertions stay on.
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_definitions(_GNU_SOURCE SANDFLEET_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Werror -Wno-unused-parameter -Wno-format-truncation -fstack-protector-strong -ffunction-sections
                    -fdata-sections)
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  add_compile_options(-Wno-unknown-warning-option)
endif()
include_directories(${PROJECT_SOURCE_DIR})

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson>=2.14)
pkg_search_module(msgpack REQUIRED IMPORTED_TARGET msgpack-c msgpack)
# Debian 13's msgpack-c.pc names a relative include directory, which CMake refuses.
list(FILTER msgpack_INCLUDE_DIRS INCLUDE REGEX "^/")
set_property(TARGET PkgConfig::msgpack PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${msgpack_INCLUDE_DIRS})
pkg_check_modules(rdkafka REQUIRED IMPORTED_TARGET rdkafka)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(hiredis REQUIRED IMPORTED_TARGET hiredis)
pkg_check_modules(uv REQUIRED IMPORTED_TARGET libuv)
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(zlib REQUIRED IMPORTED_TARGET zlib)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)

# Linked by every target but the static guest, which cannot have ASan. See worker/guest/CMakeLists.txt.
add_library(instrumented INTERFACE)
if(SANDFLEET_SANITIZE OR SANDFLEET_FUZZ)
  target_compile_options(instrumented INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all
                                                -fno-omit-frame-pointer)
  target_link_options(instrumented INTERFACE -fsanitize=address,undefined)
endif()
if(SANDFLEET_FUZZ)
  target_compile_options(instrumented INTERFACE -fsanitize=fuzzer-no-link)
  target_link_options(instrumented INTERFACE -fsanitize=fuzzer-no-link)
endif()

# One library for each folder. What it links is what it may include.
# With no SOURCES, it has every C file in its folder and below.
function(sandfleet_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  if(NOT ARG_SOURCES)
    file(GLOB_RECURSE ARG_SOURCES CONFIGURE_DEPENDS *.c)
  endif()
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC instrumented ${ARG_LINKS})
endfunction()

# Puts a file's bytes in a target, for EMBEDDED(symbol) of common/base/embedded.h to declare.
function(sandfleet_embed target symbol path)
  get_filename_component(path ${path} ABSOLUTE)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/embedded_${symbol}.c)
  file(CONFIGURE OUTPUT ${source} CONTENT
       "#include \"common/base/embedded.h\"\nEMBED(${symbol}, \"${path}\");\n")
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS ${path})
  target_sources(${target} PRIVATE ${source})
endfunction()

foreach(folder common/base common/wire common/net common/client common/view worker/guest worker/offload worker/store worker/packages worker/sandbox worker/egress worker/run worker/checkpoint
               worker/fleet worker/gateway worker/replay worker/cli)
  add_subdirectory(${folder})
endforeach()
add_subdirectory(deploy)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests/unit)
  add_subdirectory(tests/simulation)
  add_subdirectory(tests/bench)
  add_subdirectory(tests/differential)
endif()
if(SANDFLEET_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
