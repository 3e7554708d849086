sandfleet_library(view SOURCES census.c view.c LINKS net redis_connection wire)
sandfleet_embed(view lua_view_state state.lua)
sandfleet_embed(view lua_view view.lua)
