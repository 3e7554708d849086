"""What Python, R and JavaScript must do alike."""

import gzip
import json

import pytest

from harness.client import inline_bytes
from harness.probes import cancel_once_it_prints

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])


class Cells:
    """A session in one language. Each method takes a cell's Python, R and JavaScript, and sends the one that fits."""

    LANGUAGES = ["python", "r", "javascript"]

    def __init__(self, session, language):
        self.session, self.language = session, language

    def pick(self, *choices):
        return choices[0] if len(choices) == 1 else choices[self.LANGUAGES.index(self.language)]

    def send(self, *codes, **fields):
        return self.session.send(self.pick(*codes), **fields)

    def run(self, *codes, **fields):
        return self.session.run(self.pick(*codes), **fields)

    def ok(self, *codes, **fields):
        return self.session.ok(self.pick(*codes), **fields)

    def value(self, *codes, **fields):
        return self.ok(*codes, **fields).get("value")


@pytest.fixture(params=Cells.LANGUAGES)
def cells(request, new_session):
    return Cells(new_session(language=request.param), request.param)


def test_values(cells):
    first = cells.ok("x = 41", "x <- 41", "const x = 41")
    assert (first.get("value"), first.get("repr"), first["stdout"], first["stderr"]) == (None, None, "", "")
    assert first["ran_on"]["interpreter"].startswith(cells.pick("python 3.", "r 4.", "node "))
    last = cells.ok("x + 1")
    assert (last["value"], last["repr"], last["stdout"]) == (42, cells.pick("42", "[1] 42", "42"), "")
    assert cells.value(
        "{'a': [1, 0.1 + 0.2, None, True], 'é': '\"😀\\n\\x01\\\\', 'e': []}",
        "list(a = list(1, 0.1 + 0.2, NA, TRUE), `é` = '\"😀\\n\\001\\\\', e = list())",
        "({a: [1, 0.1 + 0.2, null, true], é: '\"😀\\n\\x01\\\\', e: []})",
    ) == {"a": [1, 0.1 + 0.2, None, True], "é": '"😀\n\x01\\', "e": []}
    assert cells.value("if x: return 1\n2", "if (x) return(1)\n2", "if (x) return 1\n2") == 1
    assert cells.value("\ufeffy = 1\r\ny\r\n") == 1
    assert cells.ok("# nothing", "# nothing", "// nothing").get("repr") is None
    for codes in [
        ("float('nan')", "NaN", "NaN"),
        ("[float('inf')]", "c(1, Inf)", "[Infinity]"),
        ("{1: 2}", "c(a = 1, a = 2)", "new Map([[1, 2]])"),
        ("'\\ud800'", "rawToChar(as.raw(255))", "'\\ud800'"),
        ("object()", "factor('a')", "new Date(0)"),
        ("v = []; v.append(v); v", "v = 1; for (i in 1:70) v = list(v); v", "v = []; v.push(v); v"),
    ]:
        result = cells.ok(*codes)
        assert result.get("value") is None and result["repr"], codes


def test_floats_keep_every_bit_in_both_directions(cells):
    """R reads each of these short decimals as its neighbour."""
    decimals = 0.779628290142864, 0.758464406034909, 0.661688797990791
    steps = [int(decimal * 2**53) + off for decimal in decimals for off in (-1, 0, 1)]
    floats = [step / 2**53 for step in steps]
    scaled = "[x * {0} for x in xs]", "xs * {0}", "xs.map(x => x * {0})"
    assert cells.value(*(code.format("2 ** -53") for code in scaled), globals={"xs": steps}) == floats
    assert cells.value(*(code.format("2 ** 53") for code in scaled), globals={"xs": floats}) == steps


def test_an_integer_is_never_rounded_in_silence(cells, client):
    exact = cells.ok("ids", globals={"ids": [2**53, 2**60, -(2**63)]})
    assert (exact["value"], exact["stderr"]) == ([2**53, 2**60, -(2**63)], "")
    for number in 2**53 + 1, -(2**53) - 1, 2**63 - 1:
        given = cells.ok("ids", globals={"ids": {"a": [number, number]}})
        job = cells.send("ask()", tools=["ask"])
        call = client.event(job, "tool_call")["call"]
        client.send({"op": "tool_result", "target": job, "call": call, "value": number})
        for result in given, client.result(job):
            assert result["stderr"].count(f"{number} was rounded to {float(number):.0f}") == cells.pick(0, 1, 1)


def test_a_large_value_arrives_whole_and_a_huge_one_is_explained(new_session, cells):
    assert cells.value("list(range(20000))", "0:19999", "[...Array(20000).keys()]") == list(range(20000))
    small = Cells(new_session(language=cells.language, sandbox={"memory_mb": 200}), cells.language)
    result = small.ok("['x' * 1000] * 14000", "rep(strrep('x', 1000), 14000)", "Array(14000).fill('x'.repeat(1000))")
    assert result.get("value") is None and "no value, because it is more than" in result["stderr"]


def test_errors_show_the_cells_lines_and_keep_the_session(cells):
    cells.ok(
        "kept = 3\ndef share(n):\n    raise ValueError('no such column')",
        "kept <- 3\nshare <- function(n) {\n  stop('no such column')\n}",
        "const kept = 3\nfunction share(n) {\n  throw new RangeError('no such column')\n}",
    )
    result = cells.run("print('before')\nshare(0)", "cat('before\\n')\nshare(0)", "console.log('before')\nshare(0)")
    error = result["error"]
    assert (result["status"], result["exit_code"], result["stdout"]) == ("error", 1, "before\n")
    assert (error["name"], error["message"]) == (
        cells.pick("ValueError", "simpleError", "RangeError"),
        "no such column",
    )
    assert "share(0)" in error["traceback"] and "('no such column')" in error["traceback"]
    for ours in "sandfleet", "drivers", "tryCatch", "withVisible", "eval", "node:":
        assert ours not in error["traceback"]

    broken = cells.run("kept = 4\n1 +* 2", "kept = 4\n1 +* 2", "var kept = 4\n1 +* 2")["error"]
    assert broken["name"] == "SyntaxError" and "1 +*" in broken["traceback"]
    endless = cells.run("def f(): f()\nf()", "f <- function() f(); f()", "function f() { f() }; f()")
    assert endless["status"] == "error" and len(endless["error"]["traceback"]) < 5000
    long = cells.run(
        "raise Exception('é' * 50000)", "stop(errorCondition(strrep('é', 50000)))", "throw 'é'.repeat(5e4)"
    )
    assert long["status"] == "error" and long["error"]["message"].startswith("ééé")
    warned = cells.ok("import warnings; warnings.warn('thin')", "warning('thin')", "console.warn('thin')")
    assert "thin" in warned["stderr"]
    assert cells.value("kept") == 3


def test_exit_ends_the_cell_and_a_crash_the_interpreter(cells):
    result = cells.run("x = 1; exit(4); x = 2", "x <- 1; quit(status = 4); x <- 2", "x = 1; process.exit(4); x = 2")
    assert (result["status"], result["exit_code"], result["interpreter_lost"]) == ("error", 4, False)
    cells.ok("exit()", "q()", "process.exit()")
    assert cells.value("x") == 1
    result = cells.run(
        "import os; os.kill(os.getpid(), 9)", "tools::pskill(Sys.getpid(), 9L)", "process.kill(process.pid, 9)"
    )
    assert (result["exit_code"], result["interpreter_lost"]) == (137, True)
    assert cells.run("x")["status"] == "error"


def test_interrupts_keep_output_and_variables(cells):
    cells.ok("x = 1")
    for codes in [
        (
            "x += 1; print('so far', end='')\nwhile True: pass",
            "x <- x + 1; cat('so far'); repeat {}",
            "x += 1; process.stdout.write('so far'); for (;;);",
        ),
        (
            "import asyncio; x += 1; print('so far', end=''); await asyncio.sleep(60); x = 0",
            "x <- x + 1; cat('so far'); Sys.sleep(60); x <- 0",
            "x += 1; process.stdout.write('so far'); await new Promise(() => setTimeout(() => { for (;;); }))",
        ),
        (
            "x += 1; print('so far', end=''); ask()",
            "x <- x + 1; cat('so far'); ask()",
            "x += 1; process.stdout.write('so far'); ask()",
        ),
    ]:
        result = cancel_once_it_prints(cells.session, cells.pick(*codes), tools=["ask"])
        assert (result["status"], result["exit_code"], result["stdout"]) == ("cancelled", 130, "so far"), codes
        assert result["interpreter_lost"] is False, codes
    result = cells.run("while True: pass", "repeat {}", "for (;;);", timeout_s=0.3)
    assert (result["status"], result["exit_code"], result["interpreter_lost"]) == ("timeout", 124, False)
    assert cells.value("x") == 4


def test_globals_stay_and_env_and_stdin_last_one_job(cells):
    data = {"n": [1, 2, 3.5], "text": 'é😀"\\' * 4000, "empty": {}, "deep": {"a": [{"b": True}, None]}, "big": 2**40}
    assert cells.value("data", globals={"data": data}) == data
    assert cells.value("sum(data['n'])", "sum(data$n)", "data.n.reduce((a, b) => a + b)") == 6.5
    read = (
        "import os, sys; [os.getenv('A', ''), os.environ['LANG'], sys.stdin.readline().strip()]",
        "c(Sys.getenv('A'), Sys.getenv('LANG'), readline())",
        "let line = ''; for await (line of require('readline').createInterface(process.stdin)) break\n"
        "return [process.env.A ?? '', process.env.LANG, line]",
    )
    assert cells.value(*read, env={"A": "é $x", "LANG": "C"}, stdin="one\nleft over\n") == ["é $x", "C", "one"]
    assert cells.value(*read) == ["", "C.UTF-8", ""]
    whole = "open(0).read()", "paste0(readLines('stdin'), '\\n')", "require('fs').readFileSync(0, 'utf8')"
    assert cells.value(*whole, stdin="two\n") == "two\n"


def test_output_keeps_its_order_with_a_childs(cells):
    result = cells.ok(
        "import os; print('a'); os.system('echo b'); print('c')",
        "cat('a\\n'); system('echo b'); cat('c\\n')",
        "console.log('a'); require('child_process').execSync('echo b', {stdio: 'inherit'}); console.log('c')",
    )
    assert result["stdout"] == "a\nb\nc\n"


def test_tools(cells, client):
    def answer(job, number, **fields):
        def calls():
            return list({event["call"]: event for event in client.events(job) if event["type"] == "tool_call"}.values())

        call = client.replies.until(lambda: calls()[number - 1 :], "a tool call")[0]
        client.send({"op": "tool_result", "session": cells.session.name, "target": job, "call": call["call"], **fields})
        return [call["name"], call["args"], call.get("kwargs") or {}]

    cells.ok("multiply = 'mine'")
    job = cells.send(
        "multiply(multiply(3, 2), by='é')",
        "multiply(multiply(3, 2), by = 'é')",
        "multiply(await multiply(3, 2), {by: 'é'})",
        tools=["multiply"],
    )
    assert answer(job, 1, value=6) == ["multiply", [3, 2], {}]
    keywords = [[6], {"by": "é"}]
    assert answer(job, 2, value={"n": [1, 2]})[1:] == cells.pick(keywords, keywords, [[6, {"by": "é"}], {}])
    assert client.result(job)["value"] == {"n": [1, 2]}
    assert cells.value("multiply") == "mine"

    job = cells.send(
        "saved = ask\ntry: ask()\nexcept ToolError as error: print(error)\nask()",
        "saved <- ask; tryCatch(ask(), ToolError = function(e) writeLines(e$message)); ask()",
        "saved = ask; try { ask() } catch (e) { if (e instanceof ToolError) console.log(e.message) }; ask()",
        tools=["ask"],
    )
    answer(job, 1, error="first")
    answer(job, 2, error="second")
    result = client.result(job)
    assert (result["stdout"], result["error"]["name"], result["error"]["message"]) == ("first\n", "ToolError", "second")
    assert cells.run("saved()")["error"]["name"] == "ToolError"
    assert cells.run("ask(print)", "ask(print)", "ask(Map)", tools=["ask"])["error"]["name"] == "TypeError"


@pytest.mark.parametrize("language", ["python", "javascript"])
def test_invoke(new_session, language):
    cells = Cells(new_session(language=language), language)

    def invoke(python, javascript, **fields):
        return cells.run(python, None, javascript, op="invoke", **fields)

    cells.ok("outer = 1")
    result = invoke(
        "inner = 2\nasync def main(event, c):\n"
        "    return [event, c.aws_request_id, c.function_name, c.memory_limit_in_mb, c.get_remaining_time_in_millis()]",
        "const inner = 2\nexport const main = async (event, c) =>\n"
        "  [event, c.awsRequestId, c.functionName, c.memoryLimitInMB, c.getRemainingTimeInMillis()]",
        handler="index.main",
        event={"n": 1},
        context={"function_name": "mine"},
        timeout_s=99,
    )
    *fields, remaining_ms = result["value"]
    assert fields == [{"n": 1}, result["id"], "mine", "1024"] and 0 < remaining_ms <= 99_000
    assert cells.run("inner")["status"] == "error"
    assert invoke("def handler(event): return event", "exports.handler = (event) => event", event=[1])["value"] == [1]
    assert invoke("def handler(): pass", "exports.handler = (e, c, done) => done(new TypeError())")["status"] == "error"
    assert invoke("def handler(event): pass", "function handler() {}")["status"] == "ok"

    raised = invoke("def handler(e):\n    raise TypeError('t')", "function handler() {\n  throw new TypeError('t') }")
    assert (raised["status"], raised["error"]["name"]) == ("error", "TypeError")
    assert "TypeError('t')" in raised["error"]["traceback"] and "drivers" not in raised["error"]["traceback"]
    for name, codes in {
        "HandlerNotFound": ("handler = 1", "exports.handler = 1"),
        "ResultNotPlain": ("def handler(e): return {'a': {1}}", "exports.handler = () => ({a: new Set()})"),
        "SyntaxError": ("def handler(", "function handler("),
    }.items():
        assert invoke(*codes)["error"]["name"] == name
    misnamed = invoke("def lambda_handler(e): pass", "exports.lambda_handler = () => {}")
    assert misnamed["error"]["message"].endswith("set `handler` to one of lambda_handler")
    stuck = invoke("def handler(e):\n    while True: pass", "exports.handler = () => { for (;;); }", timeout_s=0.3)
    assert stuck["status"] == "timeout" and cells.value("outer") == 1


def test_a_job_with_no_session_ends_as_a_script_does(client, session):
    def files(result):
        return {one["path"]: inline_bytes(one)[:4] for one in result["artifacts"]}

    assert files(client.run("import csv; w = csv.writer(open('a', 'w')); w.writerow('x')")) == {"a": b"x\r\n"}
    assert files(session.ok("f = open('a', 'w'); f.write('x')")) == {"a": b"x"}
    assert files(session.ok("f.write('y')")) == {"a": b"xy"} and files(session.ok("1")) == {}
    packed = client.run("import gzip; f = gzip.open('a.gz', 'wt'); f.write(__file__)")
    assert gzip.decompress(inline_bytes(packed["artifacts"][0])) == b"/workspace/main.py"
    unclosed = "png('p'); plot(1); out <- file('a', 'w'); cat('x', file = out)"
    assert files(client.run(unclosed, language="r")) == {"a": b"x", "p": b"\x89PNG"}
    late = client.run("from threading import Timer\nTimer(0.05, print, ['late']).start(); Timer(600, print).start()")
    assert late["stdout"] == "late\n" and "left threads running" in late["stderr"]
    idle = client.run("import concurrent.futures as c\npool = c.ThreadPoolExecutor(); pool.submit(int).result()")
    assert (idle["value"], idle["stderr"]) == (0, "")


def test_r_runs_a_scripts_main_part_unless_it_is_sourced(new_session):
    session, main = new_session(language="r"), "if (sys.nframe() == 0) cat('main')"
    assert session.ok(main)["stdout"] == "main"
    assert session.ok("source('a.R')", files=[{"path": "a.R", "text": main}])["stdout"] == ""
    assert session.ok("f <- function() deparse(sys.call(sys.nframe())); f()")["value"] == "f()"


def test_r_refuses_what_it_cannot_do(new_session):
    session = new_session(language="r")
    assert session.run("handler <- function(event) 1", op="invoke")["status"] == "rejected"
    for opening, closing in ("[", "]"), ('{"":', "}"):  # R gets the second as two levels of parentheses.
        nested = (json.loads(opening * levels + "1" + closing * levels) for levels in range(20, 56))
        statuses = [session.run("1", globals={"deep": deep})["status"] for deep in nested]
        assert statuses == sorted(statuses) and set(statuses) == {"ok", "rejected"}
    assert session.ok("nchar(names(wide))", globals={"wide": {"k" * 10_001: 1}})["value"] == 10_001
    result = new_session(language="r", sandbox={"subprocesses": False}).run("1")
    assert result["status"] == "rejected" and "subprocesses" in result["error"]["message"]


def test_r_prints_as_a_script_and_returns_each_jobs_plots(new_session):
    session = new_session(language="r")

    def plots(result):
        assert all(inline_bytes(one).startswith(b"\x89PNG") for one in result["artifacts"])
        return [one["path"] for one in result["artifacts"]]

    result = session.ok("x <- c(a = 2, b = 5); 1; invisible(2); print(3); x")
    assert (result["stdout"], result["value"]) == ("[1] 1\n[1] 3\n", {"a": 2, "b": 5})
    assert len(plots(session.ok("barplot(x); lines(1:2); hist(1:9); dev.new(); plot(1)"))) == 3
    assert plots(session.ok("par(mfrow = c(1, 2)); sum(x)")) == []
    assert len(plots(session.run("plot(1); stop('after')"))) == 1
    assert plots(session.ok("png('own.png'); plot(1); invisible(dev.off())")) == ["own.png"]

    session.ok("rm(list = ls(all.names = TRUE)); sink('/dev/null'); closeAllConnections(); sink('/dev/null')")
    session.ok("paste0 <- c <- list <- function(...) stop('mine'); print.odd <- function(x) cat('odd')")
    result = session.ok("cat('seen'); structure(1, class = 'odd')")
    assert (result["stdout"], result["repr"]) == ("seen", "odd")
    assert session.run("stop(errorCondition('m', class = 'Mine'))")["error"]["name"] == "Mine"
    assert session.run("invokeRestart('abort')")["interpreter_lost"] is False
    assert session.run("numeric(1e11)")["status"] == "out_of_memory"
    assert session.ok("unlist(parallel::mclapply(1:2, function(n) n * 2, mc.cores = 2))")["value"] == [2, 4]


def test_javascript_modules_declarations_and_callbacks(new_session):
    session = new_session(language="javascript")
    files = [
        {"path": "a.mjs", "text": "export default 1; export const b = 2"},
        {"path": "c.js", "text": "exports.c = 3"},
    ]
    session.ok("import a, { b } from './a.mjs'\nimport * as path from 'node:path'", files=files)
    session.ok("const { c } = require('./c.js'), d = await Promise.resolve((await import('./a.mjs')).b); class K {}")
    assert session.ok("[a, b, c, d, path.basename('/x/y'), new K() instanceof K]")["value"] == [1, 2, 3, 2, "y", True]
    assert session.run("import { no } from './a.mjs'")["error"]["name"] == "SyntaxError"
    assert "absent" in session.run("require('absent')")["error"]["message"]

    assert session.run("d = 1")["error"]["name"] == "TypeError"
    session.ok("const d = 9; function inner() { return 1 }; function outer() { return inner() + d }")
    assert session.ok("function inner() { return 2 }; outer()")["value"] == 11
    assert session.ok("(async () => { await null; return 5 })()")["value"] == 5

    assert session.ok("setTimeout(() => console.log('late'), 20); 1")["stdout"] == "late\n"
    for code in "require('fs').readFile('absent', (e) => { throw e })", "Promise.reject(new Error('absent')); 1":
        assert "absent" in session.run(code)["error"]["message"]
    stopped = "let ticks = 0; setInterval(() => ticks++, 5); console.log()\n"
    stopped += "for (;;) { await new Promise(setImmediate); ticks++ }"
    assert cancel_once_it_prints(session, stopped)["status"] == "cancelled"
    assert session.ok("const seen = ticks; await new Promise((r) => setTimeout(r, 50)); ticks - seen")["value"] == 0
    assert "left timers" in session.ok("const timer = setInterval(() => {}, 50)")["stderr"]

    session.ok("const Object = 1, Promise = 2, JSON = 3, Map = 4, process = 5, Error = 6, Array = 7, String = 8")
    assert session.ok("[await Object]")["value"] == [1]
    assert session.run("null.a")["error"]["name"] == "TypeError"
