"""Lints the Redis scripts, which are put together from several files.

A file names what it takes from another in a line such as "-- From prelude.lua: key, now". Those lines must be exact:
luacheck is told of no other names, and each must be defined where it is said to be, and be used.
"""

import re
import subprocess

from ..machine import ROOT, program

REDIS_GLOBALS = ["ARGV", "cjson", "cmsgpack", "redis"]


def _imports(text):
    lines = re.findall(r"^-- From (\w+\.lua): (.+)$", text, re.MULTILINE)
    return [(source, name) for source, names in lines for name in names.split(", ")]


def _definitions(text):
    lines = re.findall(r"^local (?:function )?(\w+(?:, \w+)*)", text, re.MULTILINE)
    return {name for names in lines for name in names.split(", ")}


def _problems(path, texts):
    text = texts[path.name]
    code = re.sub(r"--.*", "", text)
    for source, name in _imports(text):
        if name not in _definitions(texts.get(source, "")):
            yield f"{path}: {source} does not define {name}"
        if not re.search(rf"(?<![.\w']){name}\b", code):
            yield f"{path}: {name} is taken from {source} and not used"
    given = {name for other in texts.values() for source, name in _imports(other) if source == path.name}
    argv = [program("luacheck", "lua-check"), path, "--no-config", "--std=lua51", "--formatter=plain"]
    argv += ["--read-globals", *REDIS_GLOBALS, *(name for _, name in _imports(text))]
    argv += ["--ignore", *(f"211/{name}" for name in given)] if given else []  # Unused here, but used elsewhere.
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        yield (done.stdout + done.stderr).strip()


def check(files):
    texts = {path.name: path.read_text() for top in ("common", "worker") for path in (ROOT / top).rglob("*.lua")}
    problems = [problem for path in files for problem in _problems(path, texts)]
    for problem in problems:
        print(problem)
    return not problems
