"""Bash cells: one shell lasts the session, however a cell ends."""

import pytest

from harness.probes import cancel_once_it_prints

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])  # test_running.py covers what backends could change.


@pytest.fixture
def shell(new_session):
    return new_session(language="bash")


STATE = """
word='it'"'"'s'; declare -A map=([k]=9); list=(a 'b c'); export OUTER=1; greet() { echo "hi $1"; }
mkdir sub; cd sub; umask 027; sleep 100 & sleeper=$!
"""
SHOW_STATE = 'echo "$word ${map[k]} ${list[1]} $(printenv OUTER) $(greet you) $PWD $(umask)"; kill -0 $sleeper'
ENDINGS = [
    ("echo a; exit; echo b", 0, "a\n"),
    ("false; exit", 1, ""),
    ("f() { for i in 1 2; do exit 7; done; }; f >/dev/null; echo b", 7, ""),
    ("(exit 300); echo $?; echo a | exit 2; return 4; echo b", 4, "44\n"),
    ("set -Eeuo pipefail; echo a; false | true; echo b", 1, "a\n"),
    ("set -u; echo $missing; echo b", 1, ""),
    (": ${missing:?}\necho b", 1, ""),
    ("trap 'echo bye $?' EXIT; exit 5", 5, "bye 5\n"),
    ("builtin exit 6", 6, ""),
    ("echo a\nif then", 2, "a\n"),
    ("echo 'unclosed", 2, ""),
    ("cat <<END\n$word", 0, "it's\n"),
    ("exec >/dev/null 2>&1 <&-; echo a", 0, ""),
    ("no-such-program", 127, ""),
    ("", 0, ""),
]


def test_state_survives_every_way_that_a_cell_ends(shell):
    shell.ok(STATE)
    for code, exit_code, stdout in ENDINGS:
        result = shell.run(code)
        assert (result["exit_code"], result["stdout"], result["interpreter_lost"]) == (exit_code, stdout, False), code
        assert result["status"] == ("error" if exit_code else "ok")
        after = shell.ok(f"set +euo pipefail; {SHOW_STATE}")
        assert (after["stdout"], after["stderr"]) == ("it's 9 b c 1 hi you /workspace/sub 0027\n", ""), code


def test_an_interrupt_ends_the_whole_cell_and_keeps_the_shell(shell):
    shell.ok("kept=1")
    for stuck in ("while :; do :; done", "for i in 1 2 3; do sleep 60; done", "x=$(sleep 60)", "sleep 60 & wait"):
        result = cancel_once_it_prints(shell, f"echo a; {stuck}\necho b")
        assert (result["status"], result["stdout"], result["interpreter_lost"]) == ("cancelled", "a\n", False), stuck
        result = shell.run(f"{stuck}\necho b", timeout_s=0.3)
        assert (result["status"], result["stdout"], result["interpreter_lost"]) == ("timeout", "", False), stuck
    assert shell.ok("echo $kept")["stdout"] == "1\n"


def test_env_and_globals_stay_text(shell):
    text = "$(touch ran) `touch ran` ' \" \\ \n é"
    shell.ok("A=before")
    result = shell.ok('printenv A; echo "$g|$n|$l"', env={"A": text}, globals={"g": text, "n": 2, "l": [1, "x"]})
    assert (result["stdout"], result["artifacts"]) == (f'{text}\n{text}|2|[1,"x"]\n', [])
    assert shell.ok("echo $A $n; printenv A || true")["stdout"] == "before 2\n"
    for fields in ({"env": {"a;b": ""}}, {"globals": {"é": 1}}, {"tools": ["ask"]}):
        refusal = shell.run("true", **fields)
        assert refusal["status"] == "rejected"
        assert next(iter(fields)) in refusal["error"]["message"]


def test_tracing_shows_only_the_cell(shell):
    assert shell.ok("set -x; echo a")["stderr"].lstrip("+") == " echo a\n"
    assert shell.ok("echo b")["stderr"].lstrip("+") == " echo b\n"


def test_exec_replaces_the_shell_and_the_reply_says_so(shell):
    result = shell.ok("kept=1; exec echo last")
    assert (result["stdout"], result["interpreter_lost"]) == ("last\n", True)
    assert shell.ok('echo "[$kept]"')["stdout"] == "[]\n"


def test_a_script_runs_as_it_was_saved(shell):
    main = 'set -u\nif [[ "${BASH_SOURCE[0]}" == "$0" ]]; then\n  echo main\nfi\n'
    assert shell.ok("\ufeff" + main.replace("\n", "\r\n"))["stdout"] == "main\n"
    library = [{"path": "library.sh", "text": main}]
    assert shell.ok(": $BASH_SOURCE; . ./library.sh", files=library)["stdout"] == ""
    assert shell.ok('cd "$(dirname "$0")"; pwd')["stdout"] == "/workspace\n"
    assert shell.ok("cat <<END\na\r\nEND")["stdout"] == "a\r\n"
