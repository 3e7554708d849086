"""The tests/lint command."""

import argparse
import collections
import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..machine import ROOT, home, program, run
from . import lua_lint

TOOLS = Path(sys.executable).parent
BUILD = ROOT / "build-lint"


def project_files(paths):
    """Tracked and new files under those paths, relative to the root. Works outside a clone too."""
    git = program("git", "git")
    if (ROOT / ".git").exists():
        options = ["-c", f"safe.directory={ROOT}", "ls-files", "--cached"]
    else:
        run(git, "init", "--quiet", "--bare", home() / "empty.git")
        options = ["--git-dir", home() / "empty.git", "--work-tree", ROOT, "ls-files"]
    names = run(git, *options, "-z", "--others", "--exclude-standard", "--", *paths).split("\0")
    return sorted({Path(name) for name in names if Path(name).is_file()})


def script_language(path):
    if path.suffix:
        return {".py": "python", ".sh": "shell", ".bash": "shell"}.get(path.suffix)
    with open(path, "rb") as file:
        match = re.match(rb"#!.*\b(python|bash|sh)", file.readline(200))
    return match and ("python" if match[1] == b"python" else "shell")


def passes(*argv):
    done = subprocess.run([*map(str, argv)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode != 0:
        sys.stdout.write(done.stdout)
    return done.returncode == 0


@functools.cache
def content_hash(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


class TidyRecord:
    """The hashes of all that a file included when it last passed. It holds for a checkout in any place."""

    def __init__(self, entry, salt):
        words = shlex.split(entry["command"])
        self.list_sources = [*words[: words.index("-o")], "-M", entry["file"]]
        recipe = repr((salt, self.list_sources, content_hash(Path(entry["file"])))).replace(str(ROOT), "")
        self.path = home() / "cache/clang-tidy" / hashlib.sha256(recipe.encode()).hexdigest()

    def holds(self):
        with contextlib.suppress(OSError, ValueError):
            return all(content_hash(ROOT / name) == known for name, known in json.loads(self.path.read_text()).items())
        return False

    def write(self):
        sources = shlex.split(run(*self.list_sources, cwd=BUILD).replace("\\\n", " "))[1:]
        hashes = {name.removeprefix(f"{ROOT}/"): content_hash(Path(name)) for name in sources}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(hashes))


def clang_tidy(files):
    tool = program("clang-tidy", "clang-tidy")
    compiler = program("clang", "clang")
    if not passes("cmake", "-G", "Ninja", "-B", BUILD, f"-DCMAKE_C_COMPILER={compiler}", "-DSANDFLEET_FUZZ=ON"):
        return False
    entries = {entry["file"]: entry for entry in json.loads((BUILD / "compile_commands.json").read_text())}
    salt = run(tool, "--version") + (ROOT / ".clang-tidy").read_text()

    def check(file):
        entry = entries.get(str(ROOT / file))
        record = entry and TidyRecord(entry, salt)
        if record and record.holds():
            return True
        passed = passes(tool, "--quiet", "-p", BUILD, file)
        if passed and record:
            record.write()
        return passed

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, files)))


def mypy(files):
    """One run for each import root, as module names may repeat between them."""
    roots = collections.defaultdict(list)
    for file in files:
        roots[next(parent for parent in file.parents if not (parent / "__init__.py").exists())].append(file)
    tool = ["env", "MYPYPATH=common/python", TOOLS / "mypy", "--config-file=.mypy.ini", "--scripts-are-modules"]
    verdicts = [passes(*tool, "--cache-dir", home() / "cache/mypy" / root, *group) for root, group in roots.items()]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(prog="tests/lint", description="Runs the formatters and linters.")
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's safe fixes")
    parser.add_argument("paths", nargs="*", type=lambda text: Path(text).resolve(), help="default: the whole project")
    arguments = parser.parse_args()
    for path in arguments.paths:
        if not path.exists() or not path.is_relative_to(ROOT):
            parser.error(f"{path} is not in the project")
    os.chdir(ROOT)
    files = [file for file in project_files(arguments.paths) if not file.is_relative_to("tests/fuzz/seeds")]
    c = [file for file in files if file.suffix in (".c", ".h")]
    python = [file for file in files if script_language(file) == "python"]
    shell = [file for file in files if script_language(file) == "shell"]
    fix = arguments.fix

    def command(*argv):
        return lambda files: passes(*argv, *files)

    checks = {
        "clang-format": (command(TOOLS / "clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"])), c),
        "ruff format": (command(TOOLS / "ruff", "format", "--quiet" if fix else "--diff"), python),
        "ruff check": (command(TOOLS / "ruff", "check", "--fix" if fix else "--no-fix"), python),
        "shellcheck": (command(program("shellcheck", "shellcheck"), "--external-sources"), shell),
        "luacheck": (lua_lint.check, [file for file in files if file.suffix == ".lua"]),
        "mypy": (mypy, [file for file in python if "tests" not in file.parts]),
        "clang-tidy": (clang_tidy, [file for file in c if file.suffix == ".c"]),
    }
    failed = False
    for name, (check, chosen) in checks.items():
        if chosen:
            passed = check(chosen)
            print(f"{name}: {'ok' if passed else 'FAILED'} ({len(chosen)} files)", flush=True)
            failed |= not passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
