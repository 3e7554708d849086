# Turns a cell's errors and warnings into text for the reply, with the cell's calls and lines and none of the kernel's.

MAX_FRAMES <- 40L
MAX_CALL_CHARACTERS <- 200L

one_line <- function(call) {
  text <- deparse(call, width.cutoff = 500L, nlines = 2L, control = NULL)
  is_cut <- length(text) > 1L || nchar(text[1L]) > MAX_CALL_CHARACTERS
  paste0(substr(text[1L], 1L, MAX_CALL_CHARACTERS), if (is_cut) " ...")
}

# The call that raised a condition, as text. NULL if the cell raised it at the top level.
call_text <- function(condition) {
  call <- conditionCall(condition)
  if (is.call(call) && !is.function(call[[1L]]) && !any(c(".cell", ".statement") %in% all.names(call))) one_line(call)
}

show_warning <- function(warning) {
  level <- getOption("warn", 0L)
  if (level >= 2L || is.null(findRestart("muffleWarning"))) return()
  if (level >= 0L) {
    call <- call_text(warning)
    cat("Warning", if (length(call)) c(" in ", call), ": ", conditionMessage(warning), "\n", sep = "", file = stderr())
  }
  invokeRestart("muffleWarning")
}

# Whether this is the call that R inserts between a failing primitive and the handlers. It carries that primitive's
# source position.
is_signal <- function(call) {
  identical(call[[1L]], quote(.handleSimpleError)) || identical(call[[1L]], quote(.signalSimpleWarning))
}

is_kernel_function <- function(fun) {
  home <- environment(fun)
  while (is.environment(home) && !identical(home, emptyenv()) && !identical(home, globalenv())) {
    if (identical(home, kernel)) return(TRUE)
    home <- parent.env(home)
  }
  FALSE
}

# A calling handler, so it runs before the stack unwinds. It saves the calls from the cell's statement up to the first
# one that belongs to the kernel.
note_stack <- function(condition) {
  calls <- sys.calls()
  first <- Position(function(call) identical(call, quote(withVisible(.cell))), calls)
  job$calls <- list()
  if (is.na(first)) return()
  last <- first
  while (!is_signal(calls[[last]]) && !is_kernel_function(sys.function(last + 1L))) last <- last + 1L
  if (identical(calls[[first + 1L]], job$statement)) first <- first + 1L
  job$calls <- calls[seq_len(max(0L, last - first)) + first]
}

place_text <- function(place) {
  file <- attr(place, "srcfile")
  if (!is.environment(file) || !startsWith(file$filename, "<cell ")) return(NULL)
  sprintf("  %s:%d\n    %s", file$filename, place[1L], trimws(file$lines[place[1L]]))
}

# Outermost first. A call that a cell made shows as its line, and any other as itself.
traceback_text <- function(heading) {
  calls <- job$calls
  skipped <- length(calls) - MAX_FRAMES
  if (skipped > 0L) calls <- calls[-(MAX_FRAMES / 2L + seq_len(skipped))]
  frames <- lapply(calls, function(call) {
    place <- place_text(attr(call, "srcref"))
    if (length(place)) place else if (!is_signal(call)) paste0("  ", one_line(call))
  })
  if (skipped > 0L) frames <- append(frames, sprintf("  ... %d more calls", skipped), MAX_FRAMES / 2L)
  frames <- unlist(c(list(place_text(job$place)), frames))
  if (length(frames)) frames <- c("Traceback (most recent call last):", rle(frames)$values)
  paste0(c(frames, heading), "\n", collapse = "")
}

describe <- function(condition) {
  if (inherits(condition, "interrupt")) {
    return(list(name = "Interrupted", message = "", traceback = traceback_text("Interrupted")))
  }
  message <- valid_text(paste(conditionMessage(condition), collapse = "\n"))
  call <- call_text(condition)
  heading <- paste0("Error", if (length(call)) paste(" in", call), ": ", message)
  list(name = class(condition)[1L], message = message, traceback = traceback_text(heading))
}
