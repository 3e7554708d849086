# The kernel's pipes to the guest, as docs/internals/kernels.md describes: lines of R source in, lines of JSON out.

NEWLINE <- as.raw(10L)
READ_BYTES <- 16384L
pipes <- list()
received <- raw()

is_open <- function(connection) {
  !is.null(connection) && connection %in% getAllConnections() &&
    identical(attr(getConnection(connection), "conn_id"), attr(connection, "conn_id"))
}

# Returns a pipe, and reopens it if a cell has called closeAllConnections(). The input is a fifo(), because only that
# kind of connection returns the available bytes without waiting for more.
pipe_named <- function(name) {
  if (!is_open(pipes[[name]])) {
    pipes[[name]] <<- switch(name,
      input = fifo("/dev/fd/3", "rb", blocking = TRUE),
      polled = fifo("/dev/fd/3", "rb", blocking = FALSE),
      output = file("/dev/fd/4", "wb", raw = TRUE)
    )
  }
  pipes[[name]]
}

send <- function(line, body = raw()) {
  suspendInterrupts({
    output <- pipe_named("output")
    writeBin(c(charToRaw(line), NEWLINE), output)
    if (length(body)) writeBin(body, output)
    flush.connection(output)
  })
}

read_blocking <- function() {
  bytes <- readBin(pipe_named("input"), "raw", READ_BYTES)
  if (!length(bytes)) quit("no", 0L, FALSE)
  bytes
}

# An interrupt cannot end a blocking read, so a cell that waits for a tool's answer polls instead.
read_polling <- function() {
  pause_s <- 0.0002
  repeat {
    bytes <- tryCatch(readBin(pipe_named("polled"), "raw", READ_BYTES), error = function(nothing_yet) raw())
    if (length(bytes)) return(bytes)
    Sys.sleep(pause_s)
    pause_s <- min(pause_s * 1.5, 0.02)
  }
}

# R parses only 50 levels, so a tool's answer can be too deep for it. The field `unreadable` then says why.
parse_message <- function(line) {
  tryCatch(eval(str2lang(line), baseenv()), error = function(error) {
    field <- function(pattern) regmatches(line, regexec(pattern, line))[[1L]][2L]
    list(
      type = field("\\Wtype\\W? *= *\"(\\w+)\""),
      count = as.numeric(field("\\Wcount\\W? *= *([0-9]+)")),
      call = as.numeric(field("\\Wcall\\W? *= *\"?([0-9]+)")),
      unreadable = paste("R cannot hold this data:", sub("\n.*", "", conditionMessage(error)))
    )
  })
}

receive <- function(read = read_blocking) {
  chunks <- list(received)
  on.exit(received <<- unlist(chunks)) # Also after an interrupt in mid-line.
  while (!length(end <- grepRaw(NEWLINE, last <- chunks[[length(chunks)]], fixed = TRUE))) {
    chunks[[length(chunks) + 1L]] <- read()
  }
  chunks[[length(chunks)]] <- last[seq_len(end - 1L)]
  line <- rawToChar(unlist(chunks))
  chunks <- list(last[-seq_len(end)])
  parse_message(line)
}
