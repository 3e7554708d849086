# The default graphics device. Each page drawn on it is sent to the guest as a PNG, and becomes an artifact of its job.

PLOT_PIXELS <- c(width = 840L, height = 600L)
PLOT_DPI <- 100L

open_plot_device <- function(...) {
  if (is.null(job$plot_folder)) {
    job$plot_folder <- tempfile("plots", tempdir(check = TRUE))
    dir.create(job$plot_folder)
  }
  job$devices <- job$devices + 1L
  pages <- file.path(job$plot_folder, sprintf("%06d-%%06d.png", job$devices))
  grDevices::png(pages, PLOT_PIXELS[["width"]], PLOT_PIXELS[["height"]], res = PLOT_DPI)
}

# A device that the cell opened on a file of its own stays open.
publish_plots <- function() {
  folder <- job$plot_folder
  on.exit(unlink(folder, recursive = TRUE))
  devices <- get(".Devices", baseenv())
  for (number in seq_along(devices)) {
    path <- attr(devices[[number]], "filepath")
    if (length(path) && startsWith(path, folder)) grDevices::dev.off(number)
  }
  for (page in list.files(folder, full.names = TRUE)) {
    send_part("display", readBin(page, "raw", file.size(page)), "image/png")
  }
}
