sandfleet_library(run SOURCES events.c inputs.c installs.c outputs.c run.c result/draft.c result/from_guest.c
                              result/media_type.c result/shape.c
                  LINKS wire store packages sandbox)
