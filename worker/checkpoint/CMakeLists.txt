sandfleet_library(checkpoint LINKS offload store sandbox wire)
