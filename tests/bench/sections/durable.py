"""What a checkpoint after every job costs, beside files that the job leaves alone."""

from harness import images

DURABLE = {"durable": True}
# Each cell changes a variable, so that there is a checkpoint to store.
COUNTING = "x = {n}\nprint(x + 1)"
WRITING = f"{COUNTING}\nsize = pathlib.Path('out').write_text(str(x))"
FILL = """
import os, pathlib
for number in range({files}):
    os.makedirs(f"data/{{number // 100}}", exist_ok=True)
    pathlib.Path(f"data/{{number // 100}}/{{number}}").write_bytes(os.urandom(({megabytes} << 20) // {files}))
"""
FULL = 200, 20_000, 100_000  # Megabytes, the small files that hold them, and the files of an image.
MOST = 2


def filled(ours, files=0, megabytes=0, **sandbox):
    job = {"sandbox": DURABLE | sandbox, "collect": []}
    return ours.open(1, FILL.format(files=files, megabytes=megabytes), job=job)


def compare(bench, ours, empty, others, code=COUNTING):
    """`empty` is a name and a session, and `others` has sessions by name. Each of those is held to the target."""
    sessions = dict([empty]) | others
    turns = {name: ours.cells(session, bench.size(30, 10, 1), code=code) for name, session in sessions.items()}
    base, *medians = bench.figures(bench.interleave(turns, bench.size(7, 3, 1), settle_s=0), "ms")
    for name, median in zip(others, medians, strict=True):
        bench.target(f"{name}: time against an empty session", median / base, "at most", MOST)


def run(bench):
    megabytes, many, image_files = bench.size(FULL, FULL, (3, 300, 1000))
    large = images.with_many_files(image_files)
    bench.services.docker.load(large)
    ours = bench.driver(allow_writable=True, allowed_images=large.tag)
    empty, beside_one, beside_many = filled(ours), filled(ours, 1, megabytes), filled(ours, many, megabytes)
    in_one, in_many = f"{megabytes} MB in one file", f"{megabytes} MB in {many:,} files"
    others = {f"Durable cell beside {in_one}": beside_one, f"Durable cell beside {in_many}": beside_many}
    others[f"Durable cell in a writable image of {image_files:,} files"] = filled(ours, writable=True, image=large.tag)
    others[f"Durable, writable cell beside {in_many}"] = filled(ours, many, megabytes, writable=True)
    compare(bench, ours, ("Durable cell in an empty session", empty), others)
    others = {f"Durable cell that writes a file beside {in_many}": beside_many}
    compare(bench, ours, ("Durable cell that writes a file in an empty session", empty), others, WRITING)

    variable_mb = bench.size(50, 10, 1)
    variable = ours.open(1, f"import os; y = os.urandom({variable_mb} << 20)", job={"sandbox": DURABLE})
    turns = {
        "Warm cell, not durable": ours.cells(ours.open(1), bench.size(30, 10, 1)),
        f"Durable cell with a variable of {variable_mb} MB": ours.cells(variable, bench.size(3, 1, 1)),
    }
    bench.figures(bench.interleave(turns, bench.size(5, 2, 1), warm_up=False, settle_s=0), "ms")
