"""Whatever is too long for a result is cut with a mark, or counted as left out."""

import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

pytestmark = pytest.mark.parametrize("backend", ["bwrap"])

MARK = r"\.\.\. \[\d+ more characters\]"


def stored(artifact):
    return Path(unquote(urlparse(artifact["uri"]).path)).read_bytes()


@pytest.mark.parametrize(("stream", "descriptor"), [("stdout", 1), ("stderr", 2)])
def test_a_stream_that_is_not_kept_whole_says_so(new_session, stream, descriptor):
    session = new_session(sandbox={"memory_mb": 64}, language="bash")
    whole, cut = (session.ok(f"yes | head -c {size} >&{descriptor}") for size in (8 << 20, (8 << 20) + 1))
    assert (whole[f"{stream}_ref"]["size"], whole[f"{stream}_ref"].get("cut_from")) == (8 << 20, None)
    assert f"see {stream}_ref ...]" in whole[stream]
    assert (cut[f"{stream}_ref"]["size"], cut[f"{stream}_ref"].get("cut_from")) == (8 << 20, (8 << 20) + 1)
    assert f"{stream}_ref has only the first {8 << 20} ...]" in cut[stream]


LONG_TEXTS = {
    "python": ("type('n' * 300, (Exception,), {})('m' * 9000)", "raise {}", "'x' * 9_000_000"),
    "r": ("errorCondition(strrep('m', 9000), class = strrep('n', 300))", "stop({})", "strrep('x', 9e6)"),
    "javascript": (
        "Object.assign(new Error('m'.repeat(9000)), {name: 'n'.repeat(300)})",
        "throw {}",
        "'x'.repeat(9e6)",
    ),
}


@pytest.mark.parametrize("language", LONG_TEXTS)
def test_a_long_error_or_repr_ends_in_a_mark(new_session, language):
    session = new_session(sandbox={"memory_mb": 256}, language=language)
    exception, throw, long_value = LONG_TEXTS[language]
    error = session.run(throw.format(exception))["error"]
    assert re.fullmatch(f"m+{MARK}", error["message"])
    assert re.fullmatch(r"n+\.\.\.", error["name"])
    assert re.search(f"x{MARK}$", stored(session.ok(long_value)["repr_ref"]).decode()[-100:])


def test_a_repr_that_figures_left_no_room_for_says_so(new_session):
    code = "class Big:\n    def _repr_html_(self): return 'h' * (15 << 20)\n    def __repr__(self): return ''\n"
    result = new_session(sandbox={"memory_mb": 128}).ok(code + "display(Big()); {'x' * (2 << 20)}")
    assert (result["repr_ref"]["size"], result["repr_ref"].get("cut_from")) == (1 << 20, (2 << 20) + 4)


def test_a_figure_that_its_interpreter_did_not_finish_is_counted(session):
    code = "import os; from _sandfleet import channel\n"
    code += "channel.send(channel.line_of(type='part', count=1, name='display', size=9), b'half'); os._exit(1)"
    assert session.run(code).get("artifacts_omitted") == 1


def test_folders_that_cannot_be_searched_are_counted(session):
    deep = "import os\npath = 'd/' * 130; os.makedirs(path); os.mknod(path + 'f')"
    assert session.ok(deep).get("artifacts_omitted") == 1
    assert session.ok("os.mkdir('locked'); os.mknod('locked/f'); os.chmod('locked', 0)").get("artifacts_omitted") == 1
    assert session.ok("os.mkdir('plain')").get("artifacts_omitted") is None
    assert "2 folders" in session.ok(op="list_files", recursive=True)["stderr"]
