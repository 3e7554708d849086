# Saves the global environment and the process's settings to a file, and loads them in a fresh kernel.

HEADER <- charToRaw("sandfleet r 1\n")
MAX_LOST <- 1000L

lost_as_json <- function(lost) {
  lost <- as.character(shortened_names(sort(unique(valid_text(as.character(lost))), method = "radix")))
  extra <- length(lost) - MAX_LOST + 1L
  if (extra > 1L) lost <- c(lost[seq_len(MAX_LOST - 1L)], sprintf("... and %d more", extra))
  paste0("[", paste(json_strings(lost), collapse = ","), "]")
}

# serialize() would write a connection or any other pointer as a null one, and report nothing.
refuse_pointers <- function(reference) {
  if (identical(reference, kernel)) stop("a function of the kernel's")
  if (typeof(reference) == "externalptr" && !format.default(reference) %in% job$idle_pointers) stop("a pointer")
  NULL
}

# The external pointers that are safe to save: the null pointer, and the one that S4 puts on each class as a tag.
idle_pointers <- function(names) {
  classes <- mget(grep("^\\.__C__", names, value = TRUE), globalenv())
  c("<pointer: (nil)>", "<pointer: 0>", vapply(classes, function(class) format.default(attr(class, "versionKey")), ""))
}

# Drops a data.table's pointer to itself, which the package recreates.
without_self_reference <- function(value) {
  if (inherits(value, "data.table")) attr(value, ".internal.selfref") <- NULL
  value
}

read_variable <- function(name) {
  if (bindingIsActive(name, globalenv())) return(list(active = activeBindingFunction(name, globalenv())))
  list(value = without_self_reference(get(name, globalenv())), locked = bindingIsLocked(name, globalenv()))
}

changed <- function(now, before) {
  now[!vapply(names(now), function(name) identical(now[name], before[name]), NA)]
}

read_settings <- function() {
  environment <- unclass(Sys.getenv())
  before <- unclass(initial$environment)
  environment[setdiff(names(before), names(environment))] <- NA
  list(
    folder = if (!identical(getwd(), initial$folder)) getwd(),
    environment = changed(environment, before),
    libraries = setdiff(.libPaths(), initial$libraries),
    options = Filter(is.atomic, changed(options(), initial$options)),
    namespaces = sort(loadedNamespaces()), # Their methods serve objects whose package was never attached.
    packages = rev(setdiff(.packages(), sub("^package:", "", initial$search)))
  )
}

# One stream for all, so that variables still share their environments.
write_state <- function(path, state) {
  output <- file(path, "wb")
  on.exit(close(output))
  writeBin(HEADER, output)
  serialize(state, output, xdr = FALSE, refhook = refuse_pointers)
  flush(output)
  if (file.size(path) != seek(output)) stop("the disk is full")
}

succeeds <- function(work) {
  tryCatch(is.list(list(work)), error = function(error) FALSE)
}

can_serialize <- function(variable) {
  nowhere <- file("/dev/null", "wb", raw = TRUE)
  on.exit(close(nowhere))
  succeeds(serialize(variable, nowhere, xdr = FALSE, refhook = refuse_pointers))
}

save_state <- function(path) {
  names <- sort(names(globalenv()), method = "radix")
  job$idle_pointers <- idle_pointers(names)
  variables <- lapply(names, function(name) tryCatch(read_variable(name), error = function(error) NULL))
  variables <- Filter(length, structure(variables, names = names))
  attached <- grep("^package:", setdiff(search(), initial$search), invert = TRUE, value = TRUE)
  settings <- read_settings()
  lost <- function() c(setdiff(names, names(variables)), attached)
  write <- function() write_state(path, list(variables = variables, settings = settings, lost = lost()))
  if (!succeeds(write())) {
    variables <- Filter(can_serialize, variables)
    # If the write still fails, the disk is full. Drop the largest variables until the rest fit.
    while (length(variables) && !succeeds(write())) {
      variables[[which.max(vapply(variables, utils::object.size, 0))]] <- NULL
    }
    if (!length(variables)) write()
  }
  lost()
}

# Returns the packages that could not be attached again.
apply_settings <- function(settings) {
  if (length(settings$folder)) succeeds(setwd(settings$folder))
  set_environment(settings$environment)
  .libPaths(c(settings$libraries, .libPaths()))
  for (name in settings$namespaces) requireNamespace(name, quietly = TRUE)
  is_back <- vapply(settings$packages, function(name) succeeds(library(name, character.only = TRUE)), NA)
  options(settings$options)
  paste0("package:", settings$packages[!is_back], recycle0 = TRUE)
}

load_state <- function(path) {
  input <- file(path, "rb")
  on.exit(close(input))
  if (!identical(readBin(input, "raw", length(HEADER)), HEADER)) stop("not a checkpoint of this version")
  state <- unserialize(input)
  lost <- c(state$lost, apply_settings(state$settings))
  for (name in names(state$variables)) {
    variable <- state$variables[[name]]
    if (is.null(variable$active)) {
      assign(name, variable$value, globalenv())
      if (variable$locked) lockBinding(name, globalenv())
    } else {
      makeActiveBinding(name, variable$active, globalenv())
    }
  }
  if (any(grepl("^\\.__[CT]__", names(state$variables)))) methods::cacheMetaData(globalenv())
  lost
}
