"""The tests/lint command."""

import argparse
import collections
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


def tidy_key(entry, salt):
    """Covers all that a verdict depends on but the checkout's place. None if the file does not preprocess."""
    words = shlex.split(entry["command"])
    words = words[: words.index("-o")]
    try:
        sources = shlex.split(run(*words, "-M", entry["file"], cwd=entry["directory"]).replace("\\\n", " "))[1:]
    except RuntimeError:
        return None
    key = hashlib.sha256(repr((salt, words, sources)).replace(str(ROOT), "").encode())
    for source in sources:
        key.update(Path(entry["directory"], source).read_bytes())
    return key.hexdigest()


def clang_tidy(files):
    tool = program("clang-tidy", "clang-tidy")
    compiler = program("clang", "clang")
    if not passes("cmake", "-G", "Ninja", "-B", BUILD, f"-DCMAKE_C_COMPILER={compiler}", "-DSANDFLEET_FUZZ=ON"):
        return False
    entries = {entry["file"]: entry for entry in json.loads((BUILD / "compile_commands.json").read_text())}
    salt = run(tool, "--version") + (ROOT / ".clang-tidy").read_text()
    clean = home() / "cache/clang-tidy"
    clean.mkdir(parents=True, exist_ok=True)

    def check(file):
        entry = entries.get(str(ROOT / file))
        key = entry and tidy_key(entry, salt)
        if key and (clean / key).exists():
            return True
        passed = passes(tool, "--quiet", "-p", BUILD, file)
        if passed and key:
            (clean / key).touch()
        return passed

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, files)))


def mypy(files):
    """One run for each import root, as module names may repeat between them."""
    roots = collections.defaultdict(list)
    for file in files:
        roots[next(parent for parent in file.parents if not (parent / "__init__.py").exists())].append(file)
    tool = ["env", "MYPYPATH=common/python", TOOLS / "mypy", "--config-file=.mypy.ini", "--scripts-are-modules"]
    verdicts = [passes(*tool, *group) for group in roots.values()]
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
