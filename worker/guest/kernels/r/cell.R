# Parses and runs one cell for kernel.R, printing its visible values as a script would.

cells <- 0L

parse_cell <- function(code) {
  cells <<- cells + 1L
  code <- sub("^\ufeff", "", gsub("\r\n", "\n", code, fixed = TRUE))
  lines <- strsplit(code, "\n", fixed = TRUE)[[1L]]
  file <- list2env(parent = emptyenv(), list(
    filename = sprintf("<cell %d>", cells), lines = lines, fixedNewlines = TRUE, isFile = FALSE, wd = "", Enc = "unknown"
  ))
  class(file) <- c("srcfilecopy", "srcfile")
  if (!length(lines)) return(expression())
  withCallingHandlers(
    parse(text = lines, srcfile = file, keep.source = TRUE),
    error = function(error) raise("SyntaxError", conditionMessage(error))
  )
}

# Tracebacks begin below this function's frame. `returned` is set after a top-level return(), which skips the wrapper.
evaluate <- function(.statement) {
  outcome <- NULL
  wrapper <- function(.cell) outcome <<- withVisible(.cell)
  value <- eval(as.call(list(wrapper, .statement)), globalenv())
  if (is.null(outcome)) list(value = value, visible = TRUE, returned = TRUE) else outcome
}

# From the global environment, so that a cell's own print methods are found.
print_value <- function(value) {
  eval(if (isS4(value)) quote(methods::show(x)) else quote(base::print(x)), list(x = value), globalenv())
}

printed_form <- function(value) {
  buffer <- rawConnection(raw(), "w")
  sink(buffer)
  on.exit({
    sink()
    close(buffer)
  })
  print_value(value)
  bytes <- rawConnectionValue(buffer)
  size <- length(bytes)
  if (size && bytes[size] == NEWLINE) length(bytes) <- size - 1L # A negative index would take 8 bytes for each.
  rawToChar(bytes)
}

# As in a script, each visible value is printed, except the last, which is returned in a list.
run_cell <- function(code) {
  statements <- parse_cell(code)
  places <- attr(statements, "srcref")
  for (index in seq_along(statements)) {
    job$place <- places[[index]]
    job$statement <- statements[[index]]
    outcome <- evaluate(statements[[index]])
    if (index == length(statements) || !is.null(outcome$returned)) return(if (outcome$visible) outcome["value"])
    if (outcome$visible) print_value(outcome$value)
  }
  NULL
}
