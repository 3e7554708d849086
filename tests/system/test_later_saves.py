"""Saves that look only at what has changed, in real sandboxes. tests/unit/test_later_saves.c tries many more edits."""

import os
import random

import pytest

from harness import images
from harness.client import unique

# Enough files for the guest to watch them. A checkpoint leaves out what the module `live` holds.
SET_UP = r"""
import glob, hashlib, mmap, os, pathlib, random, shutil, subprocess, sys, types

def fill(folder, count):
    os.makedirs(folder)
    for number in range(count):
        pathlib.Path(f"{folder}/{number}").write_bytes(os.urandom(12_000))

def live():
    return sys.modules.setdefault("live", types.ModuleType("live"))

def pick(pattern="tree/*/*"):
    return random.choice([path for path in sorted(glob.glob(pattern)) if os.path.getsize(path) > 100])

def overwrite(path):
    with open(path, "r+b") as file:
        file.write(os.urandom(8))

def overwrite_with_same_time(path):
    before = os.stat(path)
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

def mapped(path):
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0, trackfd=False)

def flip(mapping):
    mapping[0] = (mapping[0] + 1) % 256

def write_through_link(path, link):
    os.link(path, link)
    overwrite(link)
    os.remove(link)

def survey(folders):
    found = {}
    for path in (path for folder in folders for path in [pathlib.Path(folder), *pathlib.Path(folder).rglob("*")]):
        info = path.lstat()
        content = hashlib.md5(path.read_bytes()).hexdigest()[:8] if path.is_file() else None
        written = info.st_mtime_ns if content and "tree" in path.parts else None
        found[str(path)] = f"{info.st_mode} {info.st_uid} {content} {content and info.st_nlink} {written}"
    return found

for number in range(8):
    fill(f"tree/{number}", 40)
fill(os.path.expanduser("~/tree"), 150)
"""
IMAGES_FOLDER = "/usr/share/perl5"

# Each is a list of cells. The first changes only files, so that no walk can make up for what the events miss.
EDITS = [
    [
        "overwrite_with_same_time(pick()); os.truncate(pick(), 50); os.chmod(pick(), 0o600); os.remove(pick());"
        "flip(mapped(pick())); os.rename(pick(), pick()); overwrite(pick(os.path.expanduser('~/tree/*')));"
        "subprocess.run(['cp', pick(), pick() + ' copy'])"
    ],
    [
        "live().mapping = mapped(pick()); flip(live().mapping)",
        "x = 1",
        "x = 2",
        "flip(live().mapping); del live().mapping",
    ],
    ["write_through_link(pick(), 'link'); write_through_link(pick(os.path.expanduser('~/tree/*')), '/tmp/link')"],
    ["os.rename('tree/3', 'tree/moved'); fill('tree/3', 5)", "x = 1", "x = 2", "overwrite(pick('tree/moved/*'))"],
]
EDITS_TO_THE_IMAGE = [
    ["overwrite(pick(f'{IMAGES_FOLDER}/*/*/*.pm')); os.remove(pick(f'{IMAGES_FOLDER}/*/*/*.pm'))"],
    ["open('/etc/hosts', 'a').write('10.0.0.1 more\\n'); os.chown(pick(), 7, 7)"],
]


def run_and_compare(client, session, cells, folders):
    """Returns a copy of the session, which has been restored from the checkpoint of the last cell."""
    for cell in ["x = -1", "x = -2", "x = -3", *cells]:  # A save looks again at what has changed lately.
        session.ok(cell)
    copy = client.session(unique("copy"))
    assert session.job(op="fork", into=[copy.name])["status"] == "ok"
    survey = f"[hashlib.md5(repr(sorted(survey([folder]).items())).encode()).hexdigest() for folder in {folders}]"
    restored = copy.ok(survey)
    assert restored["session_state"] == "restored"
    assert restored["value"] == session.ok(survey)["value"], cells
    return copy


@pytest.mark.parametrize(
    ("backend", "writable"), [("bwrap", False), ("bwrap", True), ("docker", True), ("runsc", True)]
)
def test_a_restored_session_has_every_change(new_fleet, backend, writable):
    if backend == "bwrap" and writable and os.geteuid():
        pytest.skip("writable sandboxes on Bubblewrap take a worker that runs as root")
    seed = int(os.environ.get("SFTEST_SAVES_SEED", "1"))
    fleet = new_fleet(backend, image=images.minimal(), allow_writable=True)
    fleet.start_worker()
    client = fleet.client()
    session = client.session(sandbox={"durable": True, "writable": writable})
    session.ok(f"{SET_UP}\nrandom.seed({seed}); IMAGES_FOLDER = {IMAGES_FOLDER!r}", collect=[])
    folders = "['tree', os.path.expanduser('~/tree')" + (", IMAGES_FOLDER, '/etc/hosts']" if writable else "]")
    edits = EDITS + EDITS_TO_THE_IMAGE * writable
    for number, cells in enumerate(random.Random(seed).sample(edits, len(edits))):
        copy = run_and_compare(client, session, cells, folders)
        if number == 1:  # Goes on in the copy, whose pieces its parent shared.
            session, copy = copy, session
        copy.job(op="close")
