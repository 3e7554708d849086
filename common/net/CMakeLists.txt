sandfleet_library(net SOURCES duplex.c http.c http1.c http_easy.c http_headers.c http_multi.c kafka.c kafka_log.c
                              kafka_oidc.c missing_topics.c offsets.c oidc.c producer.c topics.c
                  LINKS base PkgConfig::curl PkgConfig::rdkafka PkgConfig::uv Threads::Threads)

# Libraries of their own, so that libsandfleet links neither.
pkg_check_modules(ssl REQUIRED IMPORTED_TARGET libssl)
sandfleet_library(redis_connection SOURCES redis_connection.c redis_primary.c redis_replicas.c redis_reply.c
                                           redis_sentinels.c redis_url.c
                  LINKS base PkgConfig::curl PkgConfig::hiredis PkgConfig::ssl PkgConfig::crypto PkgConfig::uv)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.75 gnutls)
sandfleet_library(httpd SOURCES httpd.c httpd_direct.c httpd_exchange.c httpd_listen.c tunnel.c
                  LINKS wire PkgConfig::microhttpd PkgConfig::uv)
