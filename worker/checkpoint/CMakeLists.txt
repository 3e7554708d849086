sandfleet_library(checkpoint SOURCES batch.c context.c manifest.c manifest_cache.c restore.c save.c transfer.c upkeep.c
                  LINKS store sandbox wire)
