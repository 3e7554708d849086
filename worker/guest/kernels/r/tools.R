# Defines a function for each of a job's tools. A call goes through the guest to the job's caller, who answers it.

MAX_CALL_BYTES <- 512 * 1024
calls_made <- 0L

call_tool <- function(name, arguments) {
  if (!name %in% job$request[["tools"]]) raise("ToolError", paste(name, "is not among this job's tools"))
  if (Sys.getpid() != KERNEL_PID) raise("ToolError", "only the cell's own process can make this call")
  keys <- if (is.null(names(arguments))) character(length(arguments)) else names(arguments)
  encoded <- tryCatch(
    c(
      args = encode(unname(arguments[keys == ""]), MAX_CALL_BYTES),
      kwargs = encode(structure(arguments[keys != ""], names = keys[keys != ""]), MAX_CALL_BYTES)
    ),
    NotPlain = function(reason) {
      raise("TypeError", sprintf("the arguments of %s() must be plain data, but hold %s", name, reason$message))
    }
  )
  call <- calls_made <<- calls_made + 1L
  send(json_object(c(type = "\"tool_call\"", count = job$count, call = call, name = json_text(name), encoded)))
  repeat {
    answer <- receive(read_polling)
    if (isTRUE(answer[["call"]] == call)) break
  }
  error <- if (is.null(answer[["unreadable"]])) answer[["error"]] else answer[["unreadable"]]
  if (is.list(error) && !is.null(error[["message"]])) error <- error[["message"]]
  if (!is.null(error)) raise("ToolError", if (is.character(error)) error else encode(error, Inf))
  from_plain(answer[["value"]])
}

offer_tool <- function(name) {
  tool <- function(...) call_tool(name, list(...))
  hidden <- if (exists(name, globalenv(), inherits = FALSE)) mget(name, globalenv())
  assign(name, tool, globalenv())
  at_end(function() {
    if (identical(get0(name, globalenv(), inherits = FALSE), tool)) {
      rm(list = name, envir = globalenv())
      if (length(hidden)) list2env(hidden, globalenv())
    }
  })
}
