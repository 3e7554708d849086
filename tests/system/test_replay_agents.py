"""`sandfleet replay` on the logs of agent programs and on notebooks: no false differences, and no true one missed.

In each log, 42 is a result that the log's commands compute, and that is written nowhere else. With 24 in its place,
exactly the steps that showed it must differ.
"""

import json

import pytest

from harness import agent_logs as logs
from harness.replays import Replay, chat, step, write_lines

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])
EDITED = "The file has been updated."
LONG = "".join(f"{number}\n" for number in range(1000, 1040))
PROFILE = """         5 function calls in 0.913 seconds

   Ordered by: internal time

   ncalls  tottime  percall  cumtime  percall filename:lineno(function)
      2/1    0.900    0.900    0.900    0.900 {built-in method builtins.sorted}
        1    0.013    0.013    0.913    0.913 <string>:1(<module>)
"""


def check(fleet, tmp_path, values, same, skipped, showing_42, agent=None):
    """Replays the log and its altered copy at once. Returns the log's run."""
    path = write_lines(tmp_path / "log", values if isinstance(values, list) else [values])
    (tmp_path / "altered").write_text(path.read_text().replace("42", "24"))
    replay = Replay(fleet, path, tmp_path / "altered")
    run, altered = replay.summary["results"]
    assert [run[key] for key in ("same", "different", "skipped", "failed")] == [same, 0, skipped, 0], json.dumps(run)
    assert [detail["step"] for detail in altered["details"] if detail["verdict"] == "different"] == showing_42
    assert (run.get("agent"), replay.summary["problems"], run.get("note")) == (agent, [], None)
    return run


def patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch"


def test_codex(fleet, tmp_path):
    home, answer = "/Users/ada/sums", logs.codex_answer
    done = json.dumps({"output": "Success. Updated the following files:\nA a.py\n", "metadata": {"exit_code": 0}})
    update = patch("*** Update File: a.py\n*** Move to: b.py\n@@ def f():\n-    return 5\n+    return 6")
    script = f'const r = await tools.exec_command({{cmd: "echo \'tools.x()\'; python3 lib/b.py", workdir: "{home}"}});'
    log = logs.codex(
        home,
        ("apply_patch", patch("*** Add File: lib/a.py\n+def f():\n+    return 5\n+print(f() * 7)"), done),
        ("exec_command", {"cmd": "cd lib; export X=1; pwd"}, answer(f"{home}/lib\n")),
        ("exec_command", {"cmd": 'pwd; echo "x$X"; exit 3'}, answer(f"{home}\nx\n", 3)),
        ("shell", {"command": ["bash", "-lc", f"cd lib && apply_patch <<'EOF'\n{update}\nEOF"]}, done),
        (
            "shell_command",
            {"command": "python b.py; ls", "workdir": f"{home}/lib"},
            "Exit code: 0\nWall time: 0.1 seconds\nOutput:\n42\nb.py\n",
        ),
        (
            "shell",
            {"command": ["/bin/zsh", "-lc", "absent"], "workdir": "lib"},
            json.dumps({"output": "zsh:1: command not found: absent\n", "metadata": {"exit_code": 127}}),
        ),
        ("exec_command", {"cmd": "echo a; sleep 0.2; expr 6 \\* 7"}, answer("a\n", None)),
        ("write_stdin", {"session_id": 7, "chars": ""}, answer("42\n")),
        (
            "exec_command",
            {"cmd": "seq 1000 1039"},
            answer(f"Total output lines: 40\n\n{LONG[:22]}…9 tokens truncated…39\n"),
        ),
        ("exec_command", {"cmd": "rm -r lib"}, "exec command rejected by user"),
        ("apply_patch", patch("*** Delete File: lib/b.py"), "apply_patch verification failed: no"),
        ("exec", script + " text(r.output);", "Script completed\nWall time 0.1 seconds\nOutput:\ntools.x()\n42\n"),
        (
            "shell_command",
            {"command": "sleep 40", "timeout_ms": 500},
            "Exit code: 124\nWall time: 0.5 seconds\nOutput:\ncommand timed out after 503 milliseconds\n",
        ),
    )
    check(fleet, tmp_path, log, 10, 3, [5, 7, 12], "codex")


def test_codex_polls_name_their_command(fleet, tmp_path):
    def running(output, number):
        return logs.codex_answer(output, None).replace("ID 7", f"ID {number}")

    no_sandbox = logs.codex_answer("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted\n", 1)
    log = logs.codex(
        "/srv/sums",
        ("exec_command", {"cmd": "echo a; expr 6 \\* 7"}, running("a\n", 1)),
        ("exec_command", {"cmd": "echo b"}, running("", 2)),
        ("exec_command", {"cmd": "sleep 0.1; echo never polled"}, running("", 3)),
        ("write_stdin", {"session_id": 2, "chars": ""}, logs.codex_answer("b\n")),
        ("write_stdin", {"session_id": 1, "chars": ""}, logs.codex_answer("42\n")),
        ("exec_command", {"cmd": "touch made"}, no_sandbox),
        (
            "exec_command",
            {"cmd": "ls; shopt login_shell", "login": False},
            logs.codex_answer("login_shell    \toff", 1),
        ),
        ("exec_command", {"cmd": "echo found >f; rg found"}, logs.codex_answer("f:found\n")),
    )
    check(fleet, tmp_path, log, 4, 4, [1], "codex")
    lost = logs.codex("/srv/sums", ("exec_command", {"cmd": "ls", "workdir": "/srv/absent"}, logs.codex_answer("a")))
    replay = Replay(fleet, write_lines(tmp_path / "lost", lost))
    assert "/srv/absent" in replay.runs["lost"]["details"][0]["differences"][-1]["replayed"], replay


def test_commits_and_parts_of_listings(fleet, tmp_path):
    committed = "[main (root-commit) 5e17a90] Add 42\n 30 files changed, 0 insertions(+), 0 deletions(-)"
    log = logs.claude_code(
        "/srv/sums",
        ("Bash", {"command": "git init -qb main; touch {10..39}; git add ."}, ""),
        ("Bash", {"command": 'git commit -m "Add $((6 * 7))" | head -2'}, committed),
        ("Bash", {"command": "find . -name '[1-3]?' | head -n 3"}, "./39\n./10\n./elsewhere"),
        ("Bash", {"command": "find . -name '$((6 * 7))' | head -n 3; echo ./$((6 * 7))"}, "./42"),
    )
    run = check(fleet, tmp_path, log, 3, 1, [2, 4], "claude-code")
    assert "order is chance" in run["details"][0]["reason"]


def test_claude_code(fleet, tmp_path):
    home = "/home/ada/sums"
    file = {"file_path": f"{home}/src/a.py"}
    edits = [{"old_string": "a", "new_string": "bb", "replace_all": True}, {"old_string": "5", "new_string": "6"}]
    reminder = "\n\n<system-reminder>\nUse the list of tasks.\n</system-reminder>"
    log = logs.claude_code(
        home,
        ("Write", file | {"content": "a = 5\nprint(a * 8)\n"}, "File created successfully"),
        ("Edit", file | {"old_string": "8", "new_string": "7"}, EDITED),
        ("MultiEdit", file | {"edits": edits}, EDITED),
        ("Edit", file | {"old_string": "7", "new_string": "0"}, ("<tool_use_error>Read it first.</tool_use_error>",)),
        ("Read", file, "     1→bb = 6"),
        ("Bash", {"command": "cd src && export X=1"}, "(Bash completed with no output)"),
        ("Bash", {"command": 'echo "x$X"; python3 a.py'}, f"x\n42{reminder}"),
        ("Bash", {"command": "rm a.py"}, ("The user doesn't want to proceed with this tool use.",)),
        ("Bash", {"command": "echo out; echo err >&2; exit 2"}, ("Exit code 2\nerr\n\nout",)),
        ("Bash", {"command": "cd /tmp && pwd"}, f"/tmp\nShell cwd was reset to {home}"),
        ("Bash", {"command": "python3 src/a.py >n; sleep 50"}, "Command running in background with ID: b1"),
        ("Bash", {"command": "until [ -s n ]; do sleep 0.1; done; cat n"}, "42"),
        ("Bash", {"command": "ls -l n"}, "-rw-rw-r--@ 1 ada  staff  3 Mar  9 10:01 n"),
    )
    check(fleet, tmp_path, log, 9, 4, [7, 12], "claude-code")


def test_openhands(fleet, tmp_path):
    path = {"path": "/srv/app/a.py"}
    trailer = "\n[Jupyter current working directory: /srv/app]\n[Jupyter Python interpreter: /opt/python]"
    log = logs.openhands(
        "/srv/app",
        ("run", {"command": "export X=6; touch b c"}, "", 0),
        ("edit", path | {"command": "create", "file_text": "import os\n"}, "File created successfully"),
        ("edit", path | {"command": "insert", "insert_line": 1, "new_str": "print(int(os.environ['X']) * 7)"}, EDITED),
        ("edit", path | {"command": "str_replace", "old_str": "7", "new_str": "9"}, EDITED),
        ("edit", path | {"command": "undo_edit"}, "Last edit undone successfully."),
        ("edit", path | {"command": "create", "file_text": ""}, "ERROR:\nInvalid `path` parameter"),
        ("read", path, "import os"),
        ("run", {"command": "python3 a.py; ls"}, "42\na.py  b  c", 0),
        ("run", {"command": "printf 'a\\tb\\n'; sleep 0.1; false"}, "a       b\n", -1),
        ("run", {"command": ""}, "", 1),
        ("run_ipython", {"code": "print(6 * 7)"}, f"42{trailer}"),
    )
    check(fleet, tmp_path, {"instance_id": "i", "history": log}, 8, 3, [8, 11], "openhands")


def test_openhands_sdk_events_and_calls_in_text(fleet, tmp_path):
    call = {"source": "agent", "tool_name": "terminal", "tool_call_id": "a"}
    observation = {"content": [{"type": "text", "text": "42"}], "exit_code": 0, "metadata": {"exit_code": 0}}
    events = [
        {"kind": "MessageEvent", "source": "user"},
        call | {"kind": "ActionEvent", "action": {"command": "expr 6 \\* 7", "is_input": False}},
        call | {"kind": "ObservationEvent", "observation": observation},
    ]
    check(fleet, tmp_path, events, 1, 0, [1], "openhands")
    text = "Let me see.\n<function=execute_bash>\n<parameter=command>\nexpr 6 \\* 7\n</parameter>\n</function>"
    answer = "EXECUTION RESULT of [execute_bash]:\n42\n[Command finished with exit code 0]"
    messages = [{"role": "assistant", "content": text}, {"role": "user", "content": answer}]
    check(fleet, tmp_path, {"messages": messages}, 1, 0, [1], "openhands")


def test_older_logs_of_openhands(fleet, tmp_path):
    arguments = {"command": "create", "path": "/workspace/a.py", "file_text": "print(6 * 7)"}
    call = {"id": "c", "function": {"arguments": json.dumps(arguments)}}
    response = {"choices": [{"message": {"tool_calls": [call]}}]}
    metadata = {"function_name": "str_replace_editor", "tool_call_id": "c", "model_response": response}
    _, *events = logs.openhands(
        "/workspace",
        ("run_ipython", {"code": f"print(file_editor(**{arguments}))"}, "File created successfully"),
        ("run", {"command": "python3 a.py"}, "42\r\n[Python Interpreter: /bin/python]\nroot@b1:/workspace # "),
    )
    events[0]["tool_call_metadata"] = metadata
    check(fleet, tmp_path, {"history": [events[:2], events[2:]]}, 2, 0, [2], "openhands")
    refused = "[Your proposed edit has introduced new syntax error(s).]"
    log = logs.openhands(
        "/workspace",
        ("run_ipython", {"code": "create_file('a.py')\nappend_file('a.py', 'x = 5\\nprint(x * y)')"}, "[File: a.py]"),
        (
            "run_ipython",
            {"code": "new = 'x = 6'\nedit_file_by_replace('a.py', 'x=5', new_content=new)"},
            "[File: a.py]",
        ),
        ("run_ipython", {"code": "insert_content_at_line('a.py', 2, 'y = 7')\nopen_file('a.py')"}, "[File: a.py]"),
        ("run_ipython", {"code": "append_file('a.py', '(')"}, refused),
        ("run_ipython", {"code": "open_file('a.py')"}, "[File: a.py]"),
        ("run", {"command": "python3 a.py"}, "42", 0),
    )
    check(fleet, tmp_path, log, 4, 2, [6], "openhands")
    flat = [
        {"action": "message", "content": "A task"},
        {"action": "run", "thought": "", "command": "expr 6 \\* 7; false"},
        {"observation": "run", "content": "42\r\n\r\nroot@b1:/workspace # ", "exit_code": 1},
    ]
    check(fleet, tmp_path, {"history": flat}, 1, 0, [1], "openhands")


def test_swe_agent(fleet, tmp_path):
    window = "[File: /project/a.py (3 lines total)]\n1:"
    log = logs.swe_agent(
        "/project",
        ("create a.py\n", window),
        ("edit 1:1\nx = 5\nprint(x * 8)\nend_of_edit\n", window),
        ("edit 1:2\n  (\nend_of_edit\n", f"Your proposed edit has introduced new syntax error(s).\n{window}"),
        ("edit 'x = 5' 'x = 6'", f"Text replaced.\n{window}"),
        ("insert 'print(\"end\")'", window),
        ("str_replace_editor str_replace /project/a.py --old_str '* 8' --new_str '* 7'", EDITED),
        ("str_replace_editor view /project/a.py", "1 x = 6"),
        ("open a.py", window),
        ("cd /; export X=y", ""),
        ("python3 project/a.py; echo $X", "42\r\nend\r\ny"),
        ("submit", "diff"),
    )
    check(fleet, tmp_path, log, 7, 4, [10], "swe-agent")


def test_swe_agent_history_alone(fleet, tmp_path):
    trailer = "\n(Open file: n/a)\n(Current directory: /project/sub)\nbash-$"
    log = chat(
        "history",
        ("bash", {"command": "true"}, f"Your command ran successfully and did not produce any output.{trailer}"),
        ("bash", {"command": "pwd; expr 6 \\* 7"}, f"OBSERVATION:\n/project/sub\n42{trailer}"),
    )
    check(fleet, tmp_path, log, 2, 0, [2], "swe-agent")


def test_mini_swe_agent(fleet, tmp_path):
    answer = logs.mini_answer
    cut = "<returncode>0</returncode>\n<warning>\nToo long.\n</warning><output_head>\n1000\n1001\n10\n</output_head>\n"
    cut += "<elided_chars>\n9 characters elided\n</elided_chars>\n<output_tail>\n8\n1039\n\n</output_tail>"
    log = logs.mini_swe_agent(
        ("mkdir d && cd d && echo $N >n", answer("")),
        ("cd d && expr $(cat n) \\* 7 && pwd", answer("42\n/task/d\n")),
        ("rm -r d", "Command not executed. The user rejected your command"),
        ("seq 1000 1039", cut),
        ("printf $(cat d/n); exit 1", answer("6", 1)),
        ("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", ""),
        cwd="/task",
        env={"N": "6"},
    )
    check(fleet, tmp_path, log, 4, 2, [2], "mini-swe-agent")
    as_json = json.dumps({"returncode": 0, "output": "42\n"}, indent=2)
    calls = [("bash", {"command": "mkdir d; cd d"}, answer("")), ("bash", {"command": "cd d; expr 6 \\* 7"}, as_json)]
    check(fleet, tmp_path, chat("calls", *calls), 2, 0, [2], "mini-swe-agent")


def test_mini_swe_agents_own_shell_and_stdout_within_a_traceback(fleet, tmp_path):
    mixed = (
        'Traceback (most recent call last):\n  File "<string>", line 1, in <module>\nTotal: 42\nAssertionError: no\n'
    )
    log = logs.mini_swe_agent(
        ("shopt -q login_shell", logs.mini_answer("", 1)),
        ("python3 -c \"print('Total:', 6 * 7); assert 0, 'no'\"", logs.mini_answer(mixed, 1)),
        interpreter=["bash", "-c"],
    )
    check(fleet, tmp_path, log, 2, 0, [2], "mini-swe-agent")


def test_hosted_tools(fleet, tmp_path):
    def use(number, tool, arguments, result):
        call = {"type": "server_tool_use", "id": f"s{number}", "name": f"{tool}_code_execution", "input": arguments}
        return call, {"type": f"{call['name']}_tool_result", "tool_use_id": call["id"], "content": result}

    create = {"command": "create", "path": "/tmp/a.py", "file_text": "print(6 * 7)"}
    exported = {"stdout": "/files/output/8f1f1052/a.py\n", "return_code": 0}
    blocks = [
        *use(1, "text_editor", create, {"type": "text_editor_code_execution_create_result"}),
        *use(2, "text_editor", create | {"file_text": ""}, {"type": "error", "error_code": "unavailable"}),
        *use(3, "bash", {"command": "python3 /tmp/a.py"}, {"stdout": "42\n", "stderr": "", "return_code": 0}),
        *use(4, "bash", {"command": "cp /tmp/a.py $OUTPUT_DIR && ls $OUTPUT_DIR/*"}, exported),
        {"type": "server_tool_use", "id": "s5", "name": "code_execution", "input": {"code": "print(await roll({}))"}},
        {"type": "tool_use", "id": "t", "name": "roll", "input": {}, "caller": {"tool_id": "s5"}},
        {"type": "code_execution_tool_result", "tool_use_id": "s5", "content": {"stdout": "6", "return_code": 0}},
    ]
    check(fleet, tmp_path, {"role": "assistant", "content": blocks}, 3, 3, [3], "anthropic-code-execution")

    def run(code, *printed):
        outputs = [{"type": "logs", "logs": text} for text in printed]
        return {"type": "code_interpreter_call", "id": code, "code": code, "outputs": outputs}

    operation = {"type": "create_file", "path": "m.py", "diff": "+x = 6\n"}
    items = [
        {"type": "apply_patch_call", "call_id": "p", "operation": operation},
        {"type": "apply_patch_call_output", "call_id": "p", "status": "completed"},
        run("os.getcwd()"),
        run("import m; m.x * 7", "42"),
    ]
    check(fleet, tmp_path, {"object": "response", "output": items}, 2, 1, [3], "openai-code-interpreter")


def test_lists_that_are_newest_first(fleet, tmp_path):
    def run(code, printed=""):
        return {"type": "code_interpreter_call", "id": code, "code": code, "outputs": [{"logs": printed}]}

    first, second, third = run("x = 5"), run("x += 1"), run("x * 7", "42")
    page = {"object": "list", "data": [third, second, first, {"type": "message", "role": "user", "content": "Go"}]}
    responses = [
        {"object": "response", "id": "c", "previous_response_id": "b", "output": [third]},
        {"object": "response", "id": "b", "previous_response_id": "a", "output": [first, second]},
        {"object": "response", "id": "a", "output": [run("x = 0")]},
    ]
    check(fleet, tmp_path, page, 3, 0, [3], "openai-code-interpreter")
    check(fleet, tmp_path, [responses], 4, 0, [4], "openai-code-interpreter")
    messages = chat("c", ("python", {"code": "x = 6"}, ""), ("python", {"code": "x * 7"}, "42"))["messages"]
    check(fleet, tmp_path, [messages[::-1]], 2, 0, [2])


def test_atif_continuations(fleet, tmp_path):
    def part(name, following, *commands):
        steps = [
            {
                "is_copied_context": copied,
                "tool_calls": [{"tool_call_id": "c", "function_name": "bash", "arguments": {"command": command}}],
                "observation": {"results": [{"source_call_id": "c", "content": answer}]},
            }
            for command, answer, copied in commands
        ]
        whole = {"schema_version": "ATIF-v1.6", "session_id": name, "agent": {"name": "own"}, "steps": steps}
        return write_lines(tmp_path / name, [whole | {"continued_trajectory_ref": following}])

    add = "echo x >>n; wc -l <n"
    first = part("trajectory.json", "trajectory.cont-1.json", (add, "1", False))
    part("trajectory.cont-1.json", "./trajectory.cont-2.json", (add, "1", True), (add, "2", False))
    part("trajectory.cont-2.json", None, (add, "3", False))
    for given in first, tmp_path:
        replay = Replay(fleet, given)
        assert (replay.counts, list(replay.runs)) == ((0, 3, 0, 0, 0), ["trajectory.json"]), replay
    for following, message in ("trajectory.json", "a loop"), ("absent", "is missing"), ("../x", "in its folder"):
        part("trajectory.cont-2.json", following, (add, "3", False))
        replay = Replay(fleet, first)
        assert (replay.counts, message in replay.stderr) == ((2, 3, 0, 0, 0), True), replay


def test_an_edit_that_no_longer_applies_differs_and_changes_nothing(fleet):
    both = patch("*** Add File: new\n+a\n*** Update File: old\n@@\n-gone\n+b")
    calls = [
        ("bash", {"command": "echo here >old"}, ""),
        ("apply_patch", {"input": both}, "Done!"),
        ("Edit", {"file_path": "old", "old_string": "e", "new_string": "i"}, EDITED),
        ("str_replace_editor", {"command": "insert", "path": "old", "insert_line": "x"}, EDITED),
        ("bash", {"command": "ls; cat old"}, "old\nhere"),
    ]
    replay = Replay(fleet, "-", stdin=json.dumps(chat("edits", *calls)))
    assert [number for _, number in replay.differences()] == [2, 3, 4]
    for message in "lacks the lines", "is in old 2 times", "malformed":
        assert message in json.dumps(replay.summary)
    assert replay.summary["causes"] == [{"cause": "an edit does not apply", "runs": 1}]


def test_a_run_is_writable_where_it_needs_and_may(fleet, new_fleet, backend, tmp_path):
    outside = chat("outside", ("bash", {"command": "pwd; mkdir /opt/made && echo made"}, "/workspace\nmade"))
    asking = logs.mini_swe_agent(
        ("touch /app/a && pwd && ls /app", logs.mini_answer("/app\na\n")), cwd="/app", image="registry.test/task:1"
    )
    stated = chat("stated", ("bash", {"command": "echo 1"}, "1")) | {"sandbox": {"image": "/not/allowed"}}
    path = write_lines(tmp_path / "runs", [outside, asking | {"id": "asking"}, stated])
    runs = Replay(fleet, path).runs
    assert [run["verdict"] for run in runs.values()] == ["same", "same", "failed"], runs
    assert "without the log's `image`" in runs["asking"]["note"]

    strict = new_fleet(backend)
    strict.start_worker()
    runs = Replay(strict, path).runs
    assert [run["verdict"] for run in runs.values()] == ["different", "same", "failed"], runs
    assert all("without the log's `writable`" in runs[name]["note"] for name in ("outside", "asking"))


def test_notebooks(fleet, tmp_path):
    shown = logs.shown
    progress = "from IPython.display import clear_output\ndef show(n):\n    clear_output()\n    print('at', n)"
    log = logs.notebook(
        (None, "import math\nsix = math.isqrt(36)"),
        (2, progress),
        (None, "six = 'never run'"),
        (3, "for n in range(1, 8):\n    show(n * six)", "at 42\n"),
        (4, "handle = display('before', display_id=True)\nprint(six * 7)", shown("'after'", "display_data"), "42\n"),
        (5, "handle.update('after')"),
        (6, "%time print(six * 7)", "42\nCPU times: user 1min 3s, sys: 0 ns, total: 1min 3s\nWall time: 39.8 μs\n"),
        (7, "!echo a; echo b >&2; expr 6 \\* 7", "a\r\nb\r\n42\r\n"),
        (8, "class A: pass\n{'k': [{'b', 'a', 'c'}, A(), len, A]}", shown(
            "{'k': [{'a', 'b', 'c'},\n  <__main__.A at 0x7f00aa10>,\n  <function len(obj, /)>,\n  __main__.A]}"
        )),
        (9, "[six] * 1001", shown("[" + "6,\n " * 1000 + "...]")),
        (10, "print('1 of 2', end='\\r'); print(six * 7, 'done  ')", "42 done\n"),
        (11, "import pandas\nprint('c15' in repr(pandas.DataFrame([[0] * 30]).add_prefix('c')))", "False\n"),
        (12, "%%writefile a.py\nx = 1", "Overwriting a.py\n"),
        (13, "%prun sorted([1])", PROFILE),
    )  # fmt: skip
    check(fleet, tmp_path, log, 12, 2, [4, 5, 7, 8, 11])


def test_caches_durations_and_the_end_of_a_script(fleet, tmp_path):
    code = "import unittest\nclass T(unittest.TestCase):\n    def test(self): print(6 * 7)"
    summary = "42\n.\n" + "-" * 70 + "\nRan 1 test in 9.876s\n\nOK"
    calls = [
        ("write_file", {"path": "test_a.py", "content": code}, "Written"),
        ("bash", {"command": "python3 -m unittest"}, summary),
        ("bash", {"command": "touch z; find . -type f"}, "./z\n./__pycache__/test_a.cpython-38.pyc\n./test_a.py"),
    ]
    check(fleet, tmp_path, chat("tests", *calls), 3, 0, [2])
    alone = step(None, "import atexit\natexit.register(print, 6 * 7);", stdout="42\n")
    check(fleet, tmp_path, alone, 1, 0, [1])
