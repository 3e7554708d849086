pkg_check_modules(seccomp REQUIRED IMPORTED_TARGET libseccomp)
file(GLOB subfolder_sources CONFIGURE_DEPENDS */*.c) # Each backend's folder, and local/.
sandfleet_library(sandbox SOURCES backend.c embedded_guest.c findings.c link.c run_dir.c sandboxes.c site_monitor.c
                  ${subfolder_sources} LINKS net offload wire PkgConfig::seccomp)
sandfleet_embed(sandbox guest_program ${PROJECT_BINARY_DIR}/worker/guest/guest)
add_dependencies(sandbox guest)
