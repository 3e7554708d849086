pkg_check_modules(ssl REQUIRED IMPORTED_TARGET libssl)
sandfleet_library(egress LINKS wire net offload sandbox PkgConfig::ssl)
