"""Holds worker/packages to `packaging` and to `uv pip compile`, on seeded random input."""

import itertools
import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest
from packaging import tags
from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from harness.frameworks import uv
from harness.machine import locked, run
from harness.program import BINARY
from harness.servers.package_index import PackageIndex, make_wheel

SEED = int(os.environ.get("SFTEST_PARITY_SEED", 1))
MARKERS = {
    "implementation_name": "cpython",
    "implementation_version": "3.12.4",
    "os_name": "posix",
    "platform_machine": "x86_64",
    "platform_python_implementation": "CPython",
    "platform_release": "6.1.0-cloud-amd64",
    "platform_system": "Linux",
    "platform_version": "#1 SMP",
    "python_full_version": "3.12.4",
    "python_version": "3.12",
    "sys_platform": "linux",
}
PYTHON = {"implementation": "cp", "version": [3, 12, 4], "abi": "cp312", "machine": "x86_64", "markers": MARKERS}
PYTHON |= {"libc": "glibc", "libc_version": [2, 28]}
TAGS = ["py3-none-any", "py2.py3-none-any", "cp39-abi3-manylinux2014_x86_64", "cp312-cp312-manylinux_2_28_x86_64"]
SIGNS = ["==", "!=", "<", "<=", ">", ">=", "~=", "==="]


@pytest.fixture(scope="module")
def ask():
    with locked("package-probe"):
        run("cmake", "--build", BINARY.parent, "--target", "package_probe")

    def answers(questions):
        lines = "".join(json.dumps(question) + "\n" for question in questions)
        probe = BINARY.parent / "tests/differential/package_probe"
        done = subprocess.run([probe], input=lines, stdout=subprocess.PIPE, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return answers


@pytest.fixture
def dice():
    return random.Random(SEED)


def maybe(dice, chance, *texts):
    return dice.choice(texts) if dice.random() < chance else ""


def damaged(dice, text):
    """Usually the text itself."""
    if dice.random() > 0.15:
        return text
    at = dice.randrange(len(text) + 1)
    return text[:at] + maybe(dice, 0.7, *".-_+!*, ()[];=<~'\"a0v") + text[at + dice.randrange(2) :]


def some_version(dice):
    """The numbers are few, so that two versions are often close."""

    def suffix(chance, *words):
        start = maybe(dice, 0.5, *".-_") + dice.choice(words)
        return maybe(dice, chance, start + maybe(dice, 0.2, *".-_") + maybe(dice, 0.8, "0", "1", "01", "2"))

    release = ".".join(dice.choices(["1", "0", "2", "01", "10"], [8, 8, 1, 1, 1], k=dice.randint(1, 3)))
    text = maybe(dice, 0.05, "v", "V") + maybe(dice, 0.05, "0!", "1!") + release
    text += suffix(0.3, "a", "b", "rc", "c", "alpha", "Beta", "pre", "preview")
    text += maybe(dice, 0.05, "-1") or suffix(0.25, "post", "rev", "r")
    return text + suffix(0.25, "dev", "DEV") + maybe(dice, 0.12, "+cpu", "+1", "+01", "+a.1", "+a-b", "+CPU.10")


def some_specifier(dice):
    clauses = (
        dice.choice(SIGNS) + maybe(dice, 0.2, " ") + some_version(dice) + maybe(dice, 0.1, ".*")
        for _ in range(dice.choice([1, 1, 1, 2]))
    )
    return dice.choice([",", ", "]).join(clauses)


def some_marker(dice, depth=0):
    if depth < 2 and dice.random() < 0.3:
        both = some_marker(dice, depth + 1) + dice.choice([" and ", " or "]) + some_marker(dice, depth + 1)
        return dice.choice([both, f"({both})"])
    name = dice.choice([*MARKERS, "extra", "python_version", "python_full_version", "os.name", "python_implementation"])
    values = [MARKERS.get(name, "Fast_Mode"), "3.9", "3.12.0", "3.12.*", "3", "6", "3.13rc1", "linux2", "", "3.11 3.12"]
    quote = dice.choice("'\"")
    sides = [name, quote + dice.choice(values + values[:1] * 3) + quote]
    sign = dice.choice([*SIGNS, " in ", " not in "]).center(dice.choice([0, 4]))
    return sign.join(sides[:: dice.choice([1, 1, 1, -1])])


def assert_same(questions, ours, judge):
    """Both outcomes must be common, or the input proves little."""
    theirs = []
    for question in questions:
        try:
            theirs.append(judge(*question[1:]))
        except (ValueError, UndefinedComparison, UndefinedEnvironmentName):
            theirs.append(None)
    assert 0.02 < theirs.count(None) / len(theirs) < 0.7
    rows = zip(questions, ours, theirs, strict=True)
    wrong = [f"{question[1]!r} {question[-1]!r}: {one}, not {other}" for question, one, other in rows if one != other]
    assert not wrong, f"{len(wrong)} differ:\n" + "\n".join(sorted(wrong, key=len)[:30])


def test_versions_are_read_and_ordered_as_by_packaging(ask, dice):
    def judge(a, b):
        a, b = Version(a), Version(b)
        return [(a > b) - (a < b), a.is_prerelease]

    questions = [["compare", damaged(dice, some_version(dice)), some_version(dice)] for _ in range(20_000)]
    assert_same(questions, ask(questions), judge)


def test_specifiers_match_as_in_packaging(ask, dice):
    def judge(specifier, version):
        return SpecifierSet(specifier).contains(str(Version(version)), prereleases=True)

    questions = []
    for _ in range(30_000):
        version = some_version(dice)
        near = dice.choice(SIGNS) + dice.choice([version, str(Version(version)), Version(version).base_version])
        specifier = damaged(dice, near if dice.random() < 0.2 else some_specifier(dice))
        questions.append(["match", specifier, str(Version(version))])
    assert_same(questions, ask(questions), judge)


def test_requirements_and_markers_mean_what_they_do_in_packaging(ask, dice):
    def judge(text, markers, extra):
        it = Requirement(text)
        applies = not it.marker or it.marker.evaluate(markers | {"extra": extra})
        return [canonicalize_name(it.name), {*map(canonicalize_name, it.extras)}, it.specifier, applies]

    questions = []
    for _ in range(20_000):
        text = dice.choice(["a", "My_App", "x.y-z", "A--9"]) + maybe(dice, 0.2, " ")
        text += maybe(dice, 0.3, "[]", "[One]", "[a_b, c]", "[ a,a ]")
        text += maybe(dice, 0.3, some_specifier(dice), f"({some_specifier(dice)})", " @ file:///a;b ")
        text += maybe(dice, 0.7, dice.choice([";", " ; "]) + some_marker(dice))
        questions.append(["parse", damaged(dice, text), MARKERS, dice.choice(["", "fast-mode"])])
    ours = [one and [one[0], {*one[1]}, SpecifierSet(one[2]), one[3]] for one in ask(questions)]
    assert_same(questions, ours, judge)


@pytest.mark.parametrize("minor, abi", [(9, "cp39"), (12, "cp312"), (13, "cp313t"), (15, "cp315"), (15, "cp315t")])
def test_tags_are_ranked_as_by_packaging(ask, minor, abi):
    platforms = ["linux_aarch64", "manylinux_2_18_aarch64", "manylinux_2_17_aarch64", "manylinux2014_aarch64"]
    [ranks] = ask(
        [["tags", PYTHON | {"version": [3, minor, 0], "abi": abi, "machine": "aarch64", "libc_version": [2, 18]}]]
    )
    theirs = [
        *tags.cpython_tags((3, minor), [abi], platforms),
        *tags.compatible_tags((3, minor), f"cp3{minor}", platforms),
    ]
    assert sorted(ranks, key=ranks.get) == [*dict.fromkeys(map(str, theirs))]


class Universe:
    """A few projects that need one another, whose wheels it adds to an index."""

    def __init__(self, dice, prefix, index):
        self.dice, self.names = dice, [f"{prefix}{letter}" for letter in "abcde"]
        self.usable = {name: {} for name in self.names}  # For each version, its requirements.
        self.yanked = set()
        for name in self.names:
            for version in dice.sample(
                ["1.0", "1.1", "1.1.post1", "2.0", "2.1+cpu", "2.5rc1", "3.0", "4b1"], dice.randint(2, 5)
            ):
                self._publish(name, version, index)
        self.wanted = [self._requirement(name) for name in dice.sample(self.names, dice.randint(1, 3))]

    def _requirement(self, name):
        version = self.dice.choice(["1.0", "1.1", "2.0", "2.1", "3"])
        specifiers = [f">={version}", f"<{version}.1", f"!={version}", f"~={version}.0", "==1.*", ">1.1", "<3"]
        return name + maybe(self.dice, 0.25, "[more]") + maybe(self.dice, 0.55, *specifiers)

    def _publish(self, name, version, index):
        dice, others = self.dice, [other for other in self.names if other != name]
        markers = ["; extra == 'more'"] * 3 + ["; python_version < '3.10'", "; sys_platform == 'linux'"]
        needs = [self._requirement(one) + maybe(dice, 0.4, *markers) for one in dice.sample(others, dice.randint(0, 3))]
        needs += [f"{name}-absent"] * (dice.random() < 0.04)
        flaw = maybe(dice, 0.15, "python", "platform", "yanked")
        headers = ["Provides-Extra: more", *(f"Requires-Dist: {need}" for need in needs)]
        headers += ["Requires-Python: >=3.13"] * (flaw == "python")
        tag = "cp312-cp312-win_amd64" if flaw == "platform" else dice.choice(TAGS)
        wheel = make_wheel(index.folder, name, version, *headers, tag=tag)
        index.attributes[wheel.name] = {"yanked": "data-yanked", "python": 'data-requires-python="&gt;=3.13"'}.get(
            flaw, ""
        )
        if not flaw:
            self.usable[name][Version(version)] = [Requirement(need) for need in needs]

    def is_solution(self, pins):
        """Whether they meet every requirement, and hold nothing that is not needed."""
        pending, seen = [Requirement(text) for text in self.wanted], set()
        for need in pending:
            version = pins.get(need.name)
            if version not in self.usable.get(need.name, ()) or not need.specifier.contains(version, prereleases=True):
                return False
            for extra in {"", *need.extras}:
                if (need.name, extra) not in seen:
                    seen.add((need.name, extra))
                    needs = self.usable[need.name][version]
                    pending += [
                        one for one in needs if not one.marker or one.marker.evaluate(MARKERS | {"extra": extra})
                    ]
        return {name for name, _ in seen} == pins.keys()


@pytest.fixture
def index(private, tmp_path):
    (tmp_path / "wheels").mkdir()
    return private(PackageIndex(tmp_path / "wheels"))


@pytest.fixture
def both(ask, index, tmp_path):
    """both(requirements) gives our pins and uv's. None means that there is no solution."""
    argv = [uv(), "pip", "compile", "-", "--no-config", "--no-header", "--no-annotate", "--quiet"]
    argv += ["--default-index", index.url, "--cache-dir", tmp_path / "uv", "--only-binary", ":all:"]
    argv += ["--python", sys.executable, "--python-version", "3.12.4", "--python-platform", "x86_64-manylinux_2_28"]

    def resolve(wanted):
        [ours] = ask([["resolve", PYTHON, index.url, str(tmp_path / "cache"), *wanted]])
        assert isinstance(ours, list) or ours["name"] in ("PackageConflict", "PackageNotFound"), ours
        env = {"HOME": str(tmp_path), "PATH": os.defpath, "UV_PYTHON_DOWNLOADS": "never"}
        done = subprocess.run(argv, input="\n".join(wanted), capture_output=True, text=True, env=env, check=False)
        assert done.returncode == 0 or "No solution found" in done.stderr, done.stderr
        theirs = {name: Version(version) for name, version in (line.split("==") for line in done.stdout.split())}
        ours = dict(parse_wheel_filename(name)[:2] for name in ours) if isinstance(ours, list) else None
        return ours, None if done.returncode else theirs

    return resolve


def merit(version):
    return not version.is_prerelease, version


@pytest.mark.timeout(600)
def test_random_projects_resolve_as_with_uv(both, index, dice):
    """Where several solutions are each the newest in something, the order of the search decides, so they may differ."""
    outcomes = []
    for number in range(100):
        universe = Universe(dice, f"p{number}", index)
        ours, theirs = both(universe.wanted)
        story = (universe.wanted, ours, theirs, universe.usable)
        assert (ours is None) == (theirs is None), story
        outcomes.append("none" if ours is None else "same" if ours == theirs else "other")
        if ours is not None:
            assert universe.is_solution(ours) and universe.is_solution(theirs), story
            is_newer = any(merit(ours[name]) > merit(theirs[name]) for name in ours.keys() & theirs.keys())
            # uv takes a dependency's pre-release before it tries an older version of the dependant. pip does not.
            spares_prerelease = any(one.is_prerelease and ours.get(name) != one for name, one in theirs.items())
            assert ours == theirs or is_newer or spares_prerelease, story
    print(Counter(outcomes))
    assert outcomes.count("none") > 5 and outcomes.count("same") > 3 * outcomes.count("other")


def test_prereleases_and_yanked_versions_are_chosen_as_by_uv(both, index):
    projects = {"mixed": ["1.0", "2.0", "3.0rc1"], "early": ["1.0a1", "1.0b1"], "pulled": ["1.0", "2.0"]}
    for name, versions in projects.items():
        for version in versions:
            make_wheel(index.folder, name, version)
    index.attributes["pulled-2.0-py3-none-any.whl"] = "data-yanked"
    specifiers = [
        "",
        ">=1",
        ">2",
        "<3",
        "==2.0",
        "==2.*",
        "===2.0",
        ">=1.0a1",
        "<3.0rc2",
        "!=3.0rc1",
        "!=1.0b1",
        "==3.0rc1",
    ]
    wrong = {}
    for name, specifier in itertools.product(projects, specifiers):
        ours, theirs = both([name + specifier])
        if (
            name == "mixed" and SpecifierSet(specifier).prereleases
        ):  # uv prefers a final version even then. pip does not.
            theirs = {name: max(SpecifierSet(specifier).filter(map(Version, projects[name])))}
        if ours != theirs:
            wrong[name + specifier] = (ours, theirs)
    assert not wrong
