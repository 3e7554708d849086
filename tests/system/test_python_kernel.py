"""Python as models write it."""

import pytest

from harness import images
from harness.client import inline_bytes

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])


def check_language(session):
    def value(code, **fields):
        return session.ok(code, **fields).get("value")

    def error(code):
        return session.run(code)["error"]

    assert value("total = sum(data)\ntry:\n    return total\nfinally:\n    after = 1", globals={"data": [1, 2]}) == 3
    assert value("from math import *\nn: int = floor(2.5)\nif n: return [total, after, n]") == [3, 1, 2]
    value("import asyncio\nasync def twice(v):\n    await asyncio.sleep(0)\n    return v * 2")
    assert value("asyncio.run(twice(4))") == 8
    assert value("task = asyncio.ensure_future(twice(await twice(5)))") is None
    assert value("return await task") == 20
    assert value("6 * 7;  # quiet") is None and value("a = 1; ';'") == ";" and value("_") == ";"

    assert value("(m := 2, m)  # a tuple\n\n") == [2, 2] and value("*[1, 2], m") == [1, 2, 2] and value("del m") is None
    assert value("await twice(1)") == 2 and value("# nothing") is None and error("yield")["name"] == "SyntaxError"
    assert session.ok("assert '\\d', '\\n'")["stderr"].count("invalid escape") <= 1
    assert "print(1 / 0)" in error("print(1 / 0)\n")["traceback"]

    magics = session.ok("%matplotlib inline\nname = 'x y'\n!echo {name}\nprint(7 % 4 != 2, '''\n!not''')\n%time 2 + 3")
    assert magics["stdout"].startswith("x y\nTrue \n!not\nCPU times") and magics["value"] == 5
    assert value("lines = !printf 'a\\nb'\nlines") == ["a", "b"]
    assert "Wall time" in session.ok("# Slow\n%%time\n1")["stdout"] and error("1\n%%time")["name"] == "UsageError"
    for earlier in "asyncio.run(twice(1))", "asyncio.get_event_loop().close()":
        value(earlier)
        assert value("asyncio.get_event_loop().run_until_complete(twice(3))") == 6
    assert value("import os\ndef handler(event): return os.path.dirname(__file__)", op="invoke") == "/workspace"
    shown = session.ok("from IPython.display import display, HTML, Markdown\ndisplay(HTML('<b>')); Markdown('# a')")
    assert [inline_bytes(one) for one in shown["artifacts"]] == [b"<b>", b"# a"]
    assert "%absent" in error("%absent")["message"]
    assert "surely-not-allowed" in error("%pip install -q surely-not-allowed")["message"]

    assert "surely-not-allowed" in error("pip install surely-not-allowed")["message"]
    assert value("\n    text = '''a\n    b'''\n    text") == "a\n    b" and value("  await twice(1);") is None
    assert "1 / 0" in error("  a = 1\n  1 / 0\n  b = 1")["traceback"]
    assert error("  a = 1\nb = 1")["name"] == "IndentationError"

    value("def share(n):\n    return 10 / n")
    traceback = error("try:\n    share(0)\nexcept Exception as e:\n    await twice(1)\n    raise KeyError from e")[
        "traceback"
    ]
    assert "return 10 / n" in traceback and "raise KeyError from e" in traceback
    assert all('"<cell ' in line for line in traceback.splitlines() if line.startswith("  File"))
    assert value("import inspect; inspect.getsource(share)") == "def share(n):\n    return 10 / n\n"
    pool = (
        "from concurrent.futures import ProcessPoolExecutor as Pool\nwith Pool(2) as p: return list(p.map(share, [5]))"
    )
    assert value(pool) == [2]
    assert error("input('City? ')")["name"] == "EOFError"

    value("kept = 1")
    assert session.run("while True: pass", timeout_s=0.3)["interpreter_lost"] is False
    assert value("async def handler(event, context): return event", op="invoke", event=7) == 7
    assert value("kept") == 1


def check_guard_rails(new_session):
    session = new_session(sandbox={"allowed_imports": ["json", "datetime", "os.path"], "filesystem": False})
    session.ok("import json, datetime, os.path\nfrom os import path\ndatetime.datetime.strptime('2001', '%Y')")
    for code in "import os", "from os import system", "__import__('sys')", "exec('import socket')":
        assert session.run(code)["error"]["name"] == "ImportError", code
    for code in "open('a', 'w')", "open('/etc/passwd')", "os.listdir()", "os.mkdir('a')", "!ls":
        assert session.run(code)["error"]["name"] == "PermissionError", code
    assert "1 / 0" in session.run("1 / 0")["error"]["traceback"]


def test_the_language(session):
    check_language(session)


def test_guard_rails(new_session):
    check_guard_rails(new_session)


@pytest.mark.parametrize(("image", "version"), [(images.oldest_python, "3.9."), (images.newest_python, "3.15.")])
def test_other_versions(new_fleet, backend, image, version):
    fleet = new_fleet(backend, image=image())
    fleet.start_worker()
    client = fleet.client()
    session = client.session()
    assert session.ok("1")["ran_on"]["interpreter"].startswith(f"python {version}")
    check_language(session)
    assert session.run("from IPython.display import Image; Image('absent.png')")["error"]["name"] == "FileNotFoundError"
    check_guard_rails(client.session)
    for language in "r", "javascript":
        result = session.run("1", language=language)
        assert result["status"] == "rejected" and result["error"]["name"] == "LanguageUnavailable"


def test_a_plain_cell_imports_nothing(client, session):
    session.ok("import sys; before = set(sys.modules); print(1)")
    assert session.ok("{'a': [1]}")["value"] == {"a": [1]}
    assert session.ok("sorted(set(sys.modules) - before)")["value"] == []
    # A session's template has imported what a save needs.
    assert client.run("import sys; sorted({*sys.modules} & {'re', 'json', 'typing', 'ast'})")["value"] == []


def test_a_cell_cannot_break_the_kernel_by_accident(session):
    files = [{"path": f"{name}.py", "text": "raise SystemExit(9)"} for name in ("traceback", "json", "asyncio", "re")]
    session.ok("import builtins, os, sys\nsys.stdout.close(); sys.stderr = None; os.close(1); os.close(0)", files=files)
    session.ok("builtins.repr = builtins.compile = None\nif not os.fork(): print('child')\nelse: os.wait()")
    session.ok("class Odd(Exception):\n    def __str__(self): raise KeyError\n    __repr__ = __str__")
    assert "repr raised KeyError" in session.ok("Odd()")["repr"]
    result = session.run("print('seen'); raise Odd")
    assert (result["stdout"], result["error"]["name"], result["interpreter_lost"]) == ("seen\n", "Odd", False)


def test_figures_and_rich_forms_belong_to_the_job_that_drew_them(session):
    def forms(code, **fields):
        artifacts = session.run(code, **fields)["artifacts"]
        return [(one["media_type"], inline_bytes(one)[:4]) for one in artifacts]

    png, html = ("image/png", b"\x89PNG"), ("text/html", b"<div")
    session.ok("import matplotlib.pyplot as plt, numpy as np, pandas as pd\nfrom PIL import Image")
    assert forms("plt.step([0, 1], [3, 1]); plt.show(); plt.pie([2, 5]);") == [png, png]
    assert forms("print('text only'); plt.figure();") == []
    assert forms("figure, axes = plt.subplots(); figure") == [png]
    assert forms("plt.plot([1]); 1 / 0") == [png]
    assert forms("frame = pd.DataFrame({'a': [1]}); display(frame); Image.new('L', (2, 2))") == [html, png]
    assert forms("Image.new('RGB', (2, 2)).show()") == [png]
    session.ok("from IPython import display as shown; Image.new('L', (2, 2)).save('a.png')")
    assert forms("shown.clear_output(wait=True); shown.Image('a.png', width=9)") == [png]
    assert "FileNotFoundError" in session.ok("shown.Image('absent.png')")["stderr"]
    failed = session.ok("plt.title(r'$\\nosuchsymbol$');")
    assert "could not be rendered" in failed["stderr"] and failed["artifacts"] == []
    last = session.ok("[np.int64(3), frame.a.mean()]")
    assert (last["value"], last["artifacts"]) == ([3, 1.0], [])


@pytest.mark.parametrize("given", [{}, {"stdin": "old\nunread\n"}])
def test_whatever_a_cell_does_with_stdin_the_next_gets_its_own(session, given):
    for use in (
        "sys.stdin.readline()",
        "sys.stdin.close()",
        "sys.stdin.detach()",
        "sys.stdin.buffer.detach()",
        "sys.stdin.read = None",
        "sys.stdin.reconfigure(encoding='ascii')",
        "sys.stdin = io.TextIOWrapper(sys.stdin.buffer)",
        "del sys.stdin",
    ):
        for text in (None, "né\n"):
            session.ok(f"import io, sys; {use}; None", **given)
            assert session.ok("sys.stdin.read()", stdin=text)["value"] == (text or ""), use
