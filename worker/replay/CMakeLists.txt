sandfleet_library(replay LINKS client store PkgConfig::zlib m)
sandfleet_embed(replay report_style report/report.css)
sandfleet_embed(replay replay_editor edit/editor.py)
