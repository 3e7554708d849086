# The kernel's loop: takes a job, runs it where an interrupt can reach it, and reports how it ended.

INLINE_BYTES <- 32 * 1024
MAX_MESSAGE_CHARACTERS <- 8000L
KERNEL_PID <- Sys.getpid()
OUT_OF_MEMORY <- "^(cannot allocate (vector|memory)|(vector |cons )?memory (exhausted|limit))"

job <- NULL
max_part_bytes <- NULL
initial <- NULL # What a checkpoint compares the process's settings with.

at_end <- function(cleanup) job$cleanups <- c(cleanup, job$cleanups)

send_part <- function(name, bytes, media_type = "text/plain") {
  size <- sprintf("%.0f", length(bytes))
  fields <- c(type = "\"part\"", count = job$count, size = size, name = json_text(name))
  send(json_object(c(fields, media_type = json_text(media_type))), bytes)
}

shortened <- function(text, most) {
  extra <- nchar(text) - most
  if (extra > 0) sprintf("%s... [%.0f more characters]", substr(text, 1L, most), extra) else text
}

shortened_names <- function(names) ifelse(nchar(names) > 200L, paste0(substr(names, 1L, 197L), "..."), names)

# Returns the text as JSON for the `done` message. A long text is sent as a part instead, and gives NULL.
inline_text <- function(name, text) {
  text <- valid_text(text)
  if (nchar(text, "bytes") <= INLINE_BYTES) return(json_strings(text))
  send_part(name, charToRaw(shortened(text, max_part_bytes / 2)))
  NULL
}

report_value <- function(value) {
  repr <- printed_form(value)
  encoded <- tryCatch(encode(value, max_part_bytes), NotPlain = function(reason) {
    if (inherits(reason, "TooLarge")) message("The result has no value, because it is ", reason$message, ".")
  })
  if (length(encoded) && nchar(encoded, "bytes") > INLINE_BYTES) {
    send_part("value", charToRaw(encoded), "application/json")
    encoded <- NULL
  }
  job$fields <- c(value = encoded, repr = if (nzchar(repr)) inline_text("repr", repr))
}

report_error <- function(condition) {
  error <- tryCatch(describe(condition), error = function(failure) list(name = class(condition)[1L], message = ""))
  job$exit_code <- 1L
  job$fields <- c(
    status = if (grepl(OUT_OF_MEMORY, error$message)) "\"out_of_memory\"",
    error = json_object(c(
      name = json_text(shortened_names(valid_text(error$name))),
      message = json_text(shortened(error$message, MAX_MESSAGE_CHARACTERS)),
      traceback = if (length(error$traceback)) inline_text("traceback", error$traceback)
    ))
  )
}

set_environment <- function(values) {
  Sys.unsetenv(names(values)[is.na(values)])
  if (!all(is.na(values))) do.call(Sys.setenv, as.list(values[!is.na(values)]))
}

# Adds a job's R_LIBS and R_LIBS_USER to .libPaths() until the job ends. R itself reads them only as it starts.
add_libraries <- function(paths) {
  before <- .libPaths()
  added <- setdiff(.libPaths(c(unlist(strsplit(as.character(paths), ":", fixed = TRUE)), before)), before)
  at_end(function() .libPaths(setdiff(.libPaths(), added)))
}

# Creates R's usual user library if the first library is not writable. Rscript and a restored session find it too. R
# itself offers to create it only in a terminal.
make_user_library <- function() {
  if (file.access(.libPaths()[1L], 2L) == 0L) return()
  folder <- path.expand(strsplit(Sys.getenv("R_LIBS_USER"), ":", fixed = TRUE)[[1L]][1L])
  if (!is.na(folder)) dir.create(folder, showWarnings = FALSE, recursive = TRUE)
  .libPaths(c(folder, .libPaths()))
}

execute <- function(request) {
  if (length(request[["env"]])) {
    before <- Sys.getenv(names(request[["env"]]), NA, names = TRUE)
    at_end(function() set_environment(before))
    set_environment(unlist(request[["env"]]))
    add_libraries(unlist(request[["env"]][c("R_LIBS", "R_LIBS_USER")]))
  }
  if (length(request[["globals"]])) list2env(lapply(request[["globals"]], from_plain), globalenv())
  lapply(request[["tools"]], offer_tool)
  .Internal(enableJIT(cell_jit_level))
  result <- tryCatch(run_cell(request[["code"]]), finally = cell_jit_level <<- .Internal(enableJIT(0L)))
  if (!is.null(result$value)) report_value(result$value)
}

checkpoint <- function(request) {
  if (is.null(kernel$save_state)) need("checkpoint")
  is_save <- request[["type"]] == "save"
  fail <- function(reason) {
    raise(if (is_save) "SaveFailed" else "LoadFailed", if (is.null(reason$message)) "interrupted" else reason$message)
  }
  lost <- tryCatch((if (is_save) save_state else load_state)(request[["path"]]), error = fail, interrupt = fail)
  job$fields <- c(lost = lost_as_json(lost))
}

# Runs `work`, and returns the condition that ended it, or NULL. Interrupts are allowed only in here.
attempt <- function(work) {
  callCC(function(leave) {
    job$leave <- leave
    withRestarts(
      tryCatch(
        withCallingHandlers(
          allowInterrupts({
            work
            NULL
          }),
          warning = show_warning, error = note_stack, interrupt = note_stack
        ),
        error = identity, interrupt = identity
      ),
      abort = function() errorCondition("the cell was aborted", class = "Aborted")
    )
  })
}

tidy_up <- function() {
  for (level in seq_len(sink.number())) sink()
  if (sink.number("message") != 2L) sink(type = "message")
  if (length(job$plot_folder)) at_end(publish_plots)
  for (cleanup in job$cleanups) try(cleanup())
  if (isTRUE(job$request[["last"]])) try(finish_files())
}

# Closes graphics devices and files, as R does when a script ends. Until then, their output may not be on disk.
finish_files <- function() {
  if (any(nzchar(unlist(get(".Devices", baseenv()))[-1L]))) grDevices::graphics.off()
  for (number in getAllConnections()) {
    connection <- getConnection(number)
    about <- summary(connection)
    is_file <- about$class %in% c("file", "gzfile", "bzfile", "xzfile") && !startsWith(about$description, "/dev/")
    if (is_file && about$opened == "opened" && about[["can write"]] == "yes") close(connection)
  }
}

handle <- function(request) {
  job <<- list2env(list(request = request, count = sprintf("%.0f", request[["count"]]), exit_code = 0L, devices = 0L))
  if (is.null(request[["unreadable"]])) {
    tryCatch(Sys.sleep(0), interrupt = identity) # Discard an interrupt that was meant for the previous job.
    failure <- attempt(if (request[["type"]] == "execute") execute(request) else checkpoint(request))
    if (Sys.getpid() != KERNEL_PID) tools::pskill(Sys.getpid(), tools::SIGKILL) # quit() would remove tempdir().
    if (!is.null(failure)) report_error(failure)
    if (isTRUE(request[["last"]]) && !inherits(failure, "interrupt")) end_as_script(is.null(failure))
  } else {
    report_error(errorCondition(request[["unreadable"]], class = "InvalidJob"))
  }
  conclude()
}

conclude <- function() {
  tidy_up()
  send(json_object(c(type = "\"done\"", count = job$count, exit_code = job$exit_code, job$fields)))
}

# Only quit() runs the finalizers that wait for the exit. They run newest first, so the one that serve() registers is
# the last: it answers the job, and keeps the kernel from exiting before the guest has read that.
end_as_script <- function(succeeded) {
  if (succeeded && !isFALSE(job$run_last) && is.function(globalenv()$.Last)) {
    failure <- attempt(globalenv()$.Last())
    if (!is.null(failure)) report_error(failure)
  }
  job$is_quitting <- TRUE
  base::quit("no", runLast = FALSE)
}

after_finalizers <- function(...) {
  if (!isTRUE(job$is_quitting) || Sys.getpid() != KERNEL_PID) return()
  job$is_quitting <- FALSE
  conclude()
  repeat receive()
}

# These hide base's own, which would end the kernel or read its script.
cell_quit <- function(save = "default", status = 0L, runLast = TRUE) {
  job$exit_code <- bitwAnd(as.integer(status), 255L)
  job$run_last <- runLast
  job$leave(NULL)
}

cell_stdin <- function() {
  if (!is_open(job$stdin)) {
    job$stdin <- file("stdin", "r")
    at_end(function() if (is_open(job$stdin)) close(job$stdin))
  }
  job$stdin
}

cell_readline <- function(prompt = "") {
  cat(prompt)
  c(readLines(cell_stdin(), 1L, warn = FALSE), "")[1L]
}

# Replaces sys.nframe(), so that it gives 0 at a cell's top level, where scripts test it to run their main part. There,
# main.R and evaluate() each have a frame in the global environment. source() would add a third.
cell_nframe <- function() {
  is_top <- identical(parent.frame(), globalenv()) && sum(vapply(sys.frames(), identical, NA, globalenv())) == 2L
  if (is_top) 0L else do.call(sys.nframe, list(), envir = parent.frame())
}

serve <- function() {
  settings <- receive()[["options"]]
  if (isTRUE(settings[["writable"]])) {
    need("checkpoint") # It otherwise loads on first use, and by then a cell may have removed its folder.
    if (!l10n_info()[["UTF-8"]]) Sys.setlocale("LC_CTYPE", "C.UTF-8") # The image may set no LANG.
  }
  memory_mb <- c(settings[["memory_mb"]], 1024)[1L]
  max_part_bytes <<- min(32 * 2^20, memory_mb * 2^16)
  overrides <- list(
    quit = cell_quit, q = cell_quit, stdin = cell_stdin, readline = cell_readline, sys.nframe = cell_nframe
  )
  attach(overrides, name = "sandfleet", warn.conflicts = FALSE)
  options(device = open_plot_device, keep.source = TRUE, keep.parse.data = FALSE)
  make_user_library()
  reg.finalizer(kernel, after_finalizers, onexit = TRUE)
  initial <<- list(options = options(), environment = Sys.getenv(), search = search(), libraries = .libPaths())
  initial$folder <<- getwd()
  send(json_object(c(type = "\"ready\"", interpreter = json_text(paste("r", getRversion())))))
  repeat {
    request <- receive()
    if (request[["type"]] %in% c("execute", "save", "load")) handle(request)
  }
}
