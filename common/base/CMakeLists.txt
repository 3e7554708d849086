sandfleet_library(base SOURCES backend_table.c backoff.c base64.c buffer.c clock.c descriptors.c error.c log.c memory.c
                               metrics.c outages.c random.c settings.c settings/help.c settings/table.c settings/value.c
                               text.c text_list.c utf8.c value.c
                  LINKS PkgConfig::jansson)
