sandfleet_library(gateway
  SOURCES
    dispatcher.c gateway.c keys.c limits.c request.c scope.c
    mcp/content.c mcp/http.c mcp/mcp.c mcp/reply.c mcp/tools.c
    rest/description.c rest/files.c rest/handler.c rest/jobs.c rest/monitoring.c rest/polling.c rest/sessions.c
  LINKS client view httpd store PkgConfig::crypto)
sandfleet_embed(gateway mcp_tools_json mcp/tools.json)
sandfleet_embed(gateway openapi_json ${PROJECT_SOURCE_DIR}/schemas/openapi.json)
sandfleet_embed(gateway job_schema_json ${PROJECT_SOURCE_DIR}/schemas/job.schema.json)
sandfleet_embed(gateway reply_schema_json ${PROJECT_SOURCE_DIR}/schemas/reply.schema.json)
