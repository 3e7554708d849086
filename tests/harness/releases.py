"""Earlier releases of the program, built from this repository's history."""

import shutil

from .machine import ROOT, cached, program, run, say

COMMITS = {"0.1.0": "46eaa8c726aa07d7c5e8dc32a21040f050ae5f1b"}


def extract_source(version, directory, *paths):
    """Puts its files, or only those under `paths`, into the directory."""
    git = [program("git", "git"), "-c", f"safe.directory={ROOT}", "-C", ROOT]
    directory.mkdir(exist_ok=True)
    archive = directory / "source.tar"
    try:
        run(*git, "archive", "--output", archive, COMMITS[version], *paths)
    except RuntimeError as error:
        raise RuntimeError(
            f"release {version} is commit {COMMITS[version]}, which this checkout's history lacks; "
            "use a full clone, or run `git fetch --unshallow`"
        ) from error
    run("tar", "-xf", archive, "-C", directory)
    archive.unlink()


def built_release(version):
    """Returns a folder with its program, its C library and its `source`. It is built once and kept in the cache."""

    def build(directory):
        say(f"Building release {version} into {directory}")
        source, built = directory / "source", directory / "build"
        extract_source(version, source)
        run("cmake", "-S", source, "-B", built, "-G", "Ninja", "-DBUILD_TESTING=OFF")
        run("cmake", "--build", built, "--target", "sandfleet")
        for file in (built / "sandfleet", *built.glob("libsandfleet.so*")):
            shutil.move(file, directory)
        shutil.rmtree(built)

    return cached(f"built-{version}", COMMITS[version], build)


def release_prefix(version):
    """A `prefix` for Fleet.start_worker() or spawn(), which runs that release in place of today's program."""
    return ["sh", "-c", 'shift && exec "$0" "$@"', built_release(version) / "sandfleet"]
