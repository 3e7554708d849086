sandfleet_library(egress LINKS wire net offload sandbox)
