"""`script: true`, held against each language's real interpreter on a file, as `command` runs it."""

import re

import pytest

from harness import images
from harness.client import inline_bytes

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])

INTERPRETERS = {"python": "python3", "javascript": "node", "r": "Rscript", "bash": "bash"}
FILES = {"python": "main.py", "javascript": "main.js", "r": "main.R", "bash": "main.sh"}
BESIDE = [
    {"path": "ctypes.py", "text": "mine = True"},
    {"path": "lib.js", "text": "exports.n = 1"},
    {"path": "lib.sh", "text": "n=1"},
]
PROGRAMS = {
    "python": [
        "",
        "1 + 1",
        "print('no')\n!ls",
        "%time 1",
        "await f()",
        "return 1",
        "  print(1)",
        "\ufeffprint('é')\r\n",
        "# coding: latin-1\nprint('é')",
        "display(1)",
        "def f(): 1 / 0\ntry: f()\nfinally: print('after')",
        "def f(n): f(n + 1)\nf(0)",
        "import sys; sys.exit('why')",
        "import sys; sys.exit(258)",
        "import os; print('lost'); os._exit(3)",
        "import os; print('lost'); os.abort()",
        "raise KeyboardInterrupt",
        "import os, signal, time\ntry: os.kill(os.getpid(), signal.SIGINT); time.sleep(99)\n"
        "except BaseException as e: print(repr(e))",
        "import os; print('last'); os.system('echo first')",
        "import os; print('twice')\nif os.fork(): os.wait()",
        "import sys; print(input(), sys.stdin.read(), sys.stdin.read()); input()",
        "import sys; print('a'); sys.stdout.close(); print('b')",
        "import os; print('a'); os.close(1)",
        "print('\\udcff'); print('\\ud800')",
        "import atexit, threading\natexit.register(print, 'exit'); threading.Timer(1.3, print, ['late']).start()",
        "class A:\n    def __del__(self): print('gone')\na = A(); a.me = a; open('left', 'w').write('open')",
        "import builtins, codecs, contextvars, os, signal, sys, threading\nclass A:\n"
        "    def __init__(self, fd): self.file = open(fd, 'w'); self.file.write('kept')\n"
        "    def __call__(self, *_): pass\n"
        "os.a, sys.a, builtins.a, local = A('os'), A('sys'), A('builtins'), threading.local(); local.a = A('local')\n"
        "sys.argv.append(A('list')); codecs.register(A('codec')); signal.signal(signal.SIGUSR1, A('signal'))\n"
        "contextvars.ContextVar('a').set(A('context'))",
        "import sys; sys.excepthook = lambda *error: print(error[1]); 1 / 0",
        "import traceback, warnings; traceback.print_stack(); warnings.warn('up', stacklevel=2)",
        "import ctypes; print(ctypes.mine, open(__file__).read())",
        "import os; os.remove('ctypes.py'); import ctypes\nctypes.CDLL(None).puts(b'C'); os.write(1, b'first')",
        "import multiprocessing as mp\ndef f(n): return -n\nif __name__ == '__main__':\n"
        "    with mp.get_context('spawn').Pool(1) as pool: print(pool.map(f, [1]))",
        "import sys; print(sorted(sys.modules), sys.path, sys.argv, sys.flags, sys.dont_write_bytecode)\n"
        "print(list(globals()), __file__, type(__loader__), sorted(vars(__builtins__)), len(sys.meta_path))\n"
        "print(sys.stdin, sys.stdout, sys.stderr.buffer, sys.stderr.errors, sys.stderr.line_buffering)\n"
        "import os, signal; print(sorted(os.environ.items()), os.listdir('/proc/self/fd'), sorted(os.listdir()))\n"
        "print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []), os.umask(0))",
    ],
    "javascript": [
        "process.on('exit', (code) => console.log(code, require('./lib').n, require.main === module)); null.a",
        "import lib from './lib.js'; setTimeout(() => { console.log(lib); process.exitCode = 4 }, 1300)",
        "const a = 1; const a = 2",
    ],
    "r": ["1 + 1; warning('w'); print(readLines('stdin')); f <- function() stop('no'); f()", "cat('a')\n1 +* 2"],
    "bash": ["trap 'echo $0 $?' EXIT; . ./lib.sh; read -r line; echo $n $line; set -e; absent; echo no", "echo a\nfi"],
}


def outcome(result):
    assert result.get("value") is None and result.get("repr") is None and not result["interpreter_lost"]
    files = {one["path"]: inline_bytes(one) for one in result["artifacts"] if "__pycache__" not in one["path"]}
    stderr = re.sub(r"0x[0-9a-f]+", "ADDRESS", result["stderr"])
    return {**{name: result[name] for name in ("status", "exit_code", "stdout")}, "stderr": stderr, "files": files}


def compare(client, language, programs, **fields):
    """With no session, so that Python's take the kernel that a template has forked."""
    fields |= {"stdin": "one\ntwo\n"}
    scripts, commands = {}, {}
    for code in programs:
        file = {"path": FILES[language], "text": code}
        real = client.send(
            {"op": "command", "argv": [INTERPRETERS[language], file["path"]], "files": [*BESIDE, file], **fields}
        )
        script = client.run(code, language=language, script=True, files=BESIDE, **fields)
        scripts[code], commands[code] = outcome(script), outcome(client.result(real))
    assert [(code, scripts[code], commands[code]) for code in programs if scripts[code] != commands[code]] == []


@pytest.mark.parametrize("language", PROGRAMS)
def test_awkward_programs(client, language):
    compare(client, language, PROGRAMS[language])


def test_variables_that_an_interpreter_reads_as_it_starts(client):
    compare(client, "python", ["assert False; print(hash('a'))"], env={"PYTHONHASHSEED": "1", "PYTHONOPTIMIZE": "1"})


@pytest.mark.parametrize(
    ("image", "flags"), [(images.oldest_python, {}), (images.newest_python, {}), (images.minimal, {"preload": "json"})]
)
def test_other_interpreters(new_fleet, backend, image, flags):
    fleet = new_fleet(backend, image=image(), **flags)
    fleet.start_worker()
    compare(fleet.client(), "python", [PROGRAMS["python"][number] for number in (10, 11, 18, 25, -1)])


def test_a_script_with_no_session_starts_no_interpreter(client):
    code = "import os; print(os.getpid(), b'template' in open('/proc/self/cmdline', 'rb').read())"
    assert client.run(code, script=True)["stdout"] == "2 True\n"


def test_a_script_shares_a_sessions_files_and_nothing_else(session):
    session.ok("kept = 1", files=[{"path": "main.py", "text": "mine"}])
    result = session.run("print(__file__, open('main.py').read()); kept", script=True)
    assert (result["stdout"], result["error"]["name"]) == ("/workspace/main_2.py mine\n", "NonZeroExit")
    assert session.ok("import os; os.utime(__file__)", script=True)["artifacts"] == []
    stuck = session.run("while True: pass", script=True, timeout_s=0.3)
    assert (stuck["status"], stuck["interpreter_lost"]) == ("timeout", False)
    assert session.ok("import os; [kept, os.listdir()]")["value"] == [1, ["main.py"]]
    [output] = session.ok("open(__file__, 'w').write('new')", script=True)["artifacts"]
    assert (output["path"], inline_bytes(output)) == ("main_2.py", b"new")


def test_what_a_script_cannot_have(client):
    assert client.run("while True: pass", script=True, timeout_s=0.3)["status"] == "timeout"
    for fields in {"globals": {"a": 1}}, {"tools": ["ask"]}, {"sandbox": {"allowed_imports": []}}:
        result = client.run("1", script=True, **fields)
        assert result["status"] == "rejected" and "script" in result["error"]["message"]
