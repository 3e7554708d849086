sandfleet_library(net SOURCES http/duplex.c http/easy.c http/headers.c http/http.c http/http1.c http/multi.c http/oidc.c
                              kafka/kafka.c kafka/log.c kafka/missing_topics.c kafka/offsets.c kafka/oidc.c
                              kafka/producer.c kafka/topics.c
                  LINKS base PkgConfig::curl PkgConfig::rdkafka PkgConfig::uv Threads::Threads)

# Libraries of their own, so that libsandfleet links neither.
pkg_check_modules(ssl REQUIRED IMPORTED_TARGET libssl)
sandfleet_library(redis_connection SOURCES redis/connection.c redis/primary.c redis/replicas.c redis/reply.c
                                           redis/sentinels.c redis/url.c
                  LINKS base PkgConfig::curl PkgConfig::hiredis PkgConfig::ssl PkgConfig::crypto PkgConfig::uv)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.75 gnutls)
sandfleet_library(httpd SOURCES httpd/direct.c httpd/exchange.c httpd/httpd.c httpd/listen.c tunnel.c
                  LINKS wire PkgConfig::microhttpd PkgConfig::uv)
