sandfleet_library(wire SOURCES codec.c codec_json.c codec_msgpack.c digest.c frame.c job.c job_fields.c job_rules.c
                               json_stream.c op.c policy.c reply.c trace.c
                  LINKS base PkgConfig::msgpack PkgConfig::crypto)
