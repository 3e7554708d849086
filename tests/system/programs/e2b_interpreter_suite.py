"""The code interpreter, through E2B's official SDK. test_e2b_api_interpreter.py runs it in the SDK's environment."""

import base64
import threading

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(timeout=3000, envs={"A": "of the sandbox"}) as created:
        yield created


def test_output_a_value_and_state(sandbox):
    first = sandbox.run_code("import os, sys; x = 41; print('out'); print('err', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr), first.results) == ("out\n", "err\n", [])
    second = sandbox.run_code("{'x': x + 1, 'cwd': os.getcwd()}")
    assert second.results[0].json == {"x": 42, "cwd": "/home/user"}
    assert second.execution_count == first.execution_count + 1
    assert sandbox.run_code("os.environ['A']", envs={"A": 'say "\\'}).text == 'say "\\\\'
    assert sandbox.run_code("os.environ['A']").text == "of the sandbox"


def test_output_comes_while_the_cell_runs_and_files_do_not_wait(sandbox):
    code = "import os, time; print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\n'done'"
    assert sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("go", "")).text == "done"


def test_an_error_has_its_whole_message(sandbox):
    error = sandbox.run_code("1 / 0").error
    assert (error.name, error.value, "1 / 0" in error.traceback) == ("ZeroDivisionError", "division by zero", True)
    for letter in "a", "é":
        error = sandbox.run_code(f"class Answer(BaseException): pass\nraise Answer('{letter}' * 100_000)").error
        assert (error.name, error.value == letter * 100_000) == ("Answer", True)


def test_large_and_binary_output_and_a_large_value(sandbox):
    execution = sandbox.run_code("for n in range(300_000): print(f'{n:09}')\n'v' * 1_000_000")
    assert "".join(execution.logs.stdout) == "".join(f"{n:09}\n" for n in range(300_000))
    assert execution.text == "v" * 1_000_000
    binary = sandbox.run_code("import os; _ = os.write(1, b'a\\xffb')")
    assert "".join(binary.logs.stdout) == "a\ufffdb"
    flood = "".join(sandbox.run_code("print('x' * 17_000_000, 'end')").logs.stdout)
    assert "too long to return" in flood and flood.endswith("x end\n")


def test_rich_results(sandbox):
    page = "class Page:\n  def __repr__(self): return 'a page'\n  def _repr_html_(self): return '<b>' * 100_000\n"
    figure, main = sandbox.run_code(page + "import matplotlib.pyplot as plt; plt.plot([1]); plt.show(); Page()").results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG") and not figure.is_main_result
    assert (main.is_main_result, main.text, main.html == "<b>" * 100_000) == (True, "a page", True)
    shown, main = sandbox.run_code("display(Page()); 1").results
    assert (list(shown.formats()), list(main.formats())) == (["html"], ["text"])


def test_languages(sandbox):
    assert sandbox.run_code("await Promise.resolve(process.cwd())", language="js").text == "/home/user"
    assert sandbox.run_code("6 * 7", language="r").text == "[1] 42"
    assert sandbox.run_code("whoami", language="bash").logs.stdout == ["user\n"]
    with pytest.raises(SandboxException, match="does not offer 'java'"):
        sandbox.run_code("1", language="java")


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert sandbox.list_code_contexts()[-1] == context
    assert sandbox.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert sandbox.run_code("own").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts()
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="does not exist"):
        sandbox.create_code_context(cwd="/absent")


def test_a_client_that_leaves_interrupts_its_cell(sandbox):
    sandbox.run_code("import time; kept = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("time.sleep(3000)", timeout=3)
    assert sandbox.run_code("kept").text == "1"


def test_contexts_outlast_a_pause_and_a_kill_ends_a_cell():
    with Sandbox.create(timeout=3000) as sandbox:
        context = sandbox.create_code_context(language="bash")
        sandbox.run_code("x=41", context=context)
        sandbox.pause()
        with pytest.raises(TimeoutException, match="paused"):
            sandbox.run_code("1")
        assert sandbox.connect().run_code("echo $x", context=context).logs.stdout == ["41\n"]
        killer = threading.Thread(target=sandbox.kill)
        with pytest.raises(TimeoutException, match="killed"):
            sandbox.run_code("echo -n 1; sleep 3000", context=context, on_stdout=lambda _: killer.start())
        killer.join()
