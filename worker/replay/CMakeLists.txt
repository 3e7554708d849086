pkg_check_modules(zlib REQUIRED IMPORTED_TARGET zlib)

sandfleet_library(replay
  SOURCES
    attachments.c group_file.c result.c slice.c value_file.c
    compare/compare.c compare/diff.c compare/normalize.c compare/rules.c compare/transcript.c
    import/atif.c import/code_tools.c import/import.c import/limiter.c
    import/messages.c import/notebook.c import/plan.c
    import/recording.c import/tool_output.c import/transcript.c
    play/batch.c play/journal.c play/outcome.c play/player.c play/tool_answers.c
    record/pairing.c record/recorder.c record/scan.c
    report/html.c report/json.c report/junit.c report/text.c
  LINKS client store PkgConfig::zlib m)
sandfleet_embed(replay report_style report/report.css)
