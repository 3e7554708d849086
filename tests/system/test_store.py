"""Both stores, as docs/operating/store.md describes them."""

import hashlib
import json
import random
import shutil
import urllib.error
import urllib.parse
import urllib.request
from datetime import date, timedelta
from pathlib import Path

import boto3
import pytest

from harness import images
from harness.client import inline_bytes, unique
from harness.machine import wait_until
from harness.servers.package_index import PackageIndex, real_wheels
from harness.servers.proxy import Proxy

bwrap_only = pytest.mark.parametrize("backend", ["bwrap"])


class Directory:
    """A store as a caller sees it."""

    def __init__(self, folder):
        self.setting = self.folder = folder

    def uri(self, key):
        return f"{self.folder.as_uri()}/{urllib.parse.quote(key)}"

    def put(self, key, data):
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / key).write_bytes(data)
        return self.uri(key)

    def get(self, uri):
        """None if it is not there."""
        path = Path(urllib.parse.unquote(uri.removeprefix("file://")))
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None

    def empty(self):
        shutil.rmtree(self.folder, ignore_errors=True)


class Bucket:
    def __init__(self, server):
        env = server.environment
        keys = {name.lower(): env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        self.api = boto3.client("s3", env["AWS_REGION"], endpoint_url=env["AWS_ENDPOINT_URL"], **keys)
        self.bucket, self.prefix = server.bucket, unique("a b+é")
        self.setting = f"s3://{self.bucket}/{self.prefix}"

    def uri(self, key):
        return f"{self.setting}/{key}"

    def put(self, key, data):
        self.api.put_object(Bucket=self.bucket, Key=f"{self.prefix}/{key}", Body=data)
        return self.uri(key)

    def get(self, uri):
        try:
            return self.api.get_object(Bucket=self.bucket, Key=uri.split("/", 3)[3])["Body"].read()
        except self.api.exceptions.NoSuchKey:
            return None

    def empty(self):
        for item in self.api.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix).get("Contents", []):
            self.api.delete_object(Bucket=self.bucket, Key=item["Key"])


@pytest.fixture
def bucket(services):
    bucket = Bucket(services.s3)
    yield bucket
    bucket.empty()


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    store = request.getfixturevalue("bucket") if request.param == "s3" else Directory(tmp_path / "a b+é")
    yield store
    store.empty()


def fetch(url):
    """The status, the headers and the body."""
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.headers, answer.read()


def writing(name, text):
    return f"open({name!r}, 'w').write({text!r})"


@pytest.mark.parametrize(("store", "backend"), [("directory", "docker"), ("s3", "bwrap")], indirect=["store"])
def test_100_mb_go_in_and_out_with_the_workers_memory_flat(new_fleet, backend, store):
    fleet = new_fleet(backend, store=store.setting, env={"ASAN_OPTIONS": "quarantine_size_mb=0"})
    worker = fleet.start_worker()
    session = fleet.client().session(language="bash")

    def round_trip(data):
        uri = store.put(f"{fleet.namespace}/uploads/in put%20.bin", data)
        result = session.ok("mv in out; echo -n + >>out", files=[{"path": "in", "uri": uri}])
        [artifact] = result["artifacts"]
        assert (artifact["size"], artifact["sha256"]) == (len(data) + 1, hashlib.sha256(data + b"+").hexdigest())
        assert hashlib.sha256(store.get(artifact["uri"])).hexdigest() == artifact["sha256"]
        return artifact

    assert inline_bytes(round_trip(b"")) == b"+"
    before = worker.resident_mb(peak=True)
    assert round_trip(random.Random(1).randbytes(1_000_003) * 100).get("data") is None
    read_ahead_mb = 4 * 8 if isinstance(store, Bucket) else 0
    assert worker.resident_mb(peak=True) - before < 35 + read_ahead_mb


@bwrap_only
def test_a_uri_is_read_only_from_the_jobs_own_namespace(new_fleet, backend, store, tmp_path):
    fleet = new_fleet(backend, image=images.minimal(), store=store.setting)
    fleet.start_worker()
    client, own = fleet.client(), fleet.namespace
    session = client.session(sandbox={"disk_mb": 2})
    [made] = client.run(writing("a", "passed on"))["artifacts"]
    secret = tmp_path / "secret"
    secret.write_text("theirs")
    cases = {
        store.put(f"{own}-other/file", b"theirs"): "InvalidUri",
        store.put(f"{own}.checkpoints/file", b"theirs"): "InvalidUri",
        store.uri(f"{own}/../{own}-other/file"): "InvalidUri",
        secret.as_uri(): "InvalidUri",
        f"s3://another-bucket/{own}/file": "InvalidUri",
        store.uri(f"{own}/absent"): "FileNotFound",
        store.put(f"{own}/large", bytes(3 << 20)): "InputTooLarge",
    }
    if isinstance(store, Directory):
        (store.folder / own / "link").symlink_to(secret)
        (store.folder / own / "up").symlink_to(tmp_path)
        for key in "link", "up/secret", "v1":
            cases[store.uri(f"{own}/{key}")] = "InvalidUri"
        cases[f"{store.uri(own)}/%2e%2e/{own}-other/file"] = "InvalidUri"
    for uri, name in cases.items():
        result = session.run("ran = 1", files=[{"path": "first", "text": "x"}, {"path": "second", "uri": uri}])
        assert (result["status"], result["error"]["name"]) == ("rejected", name), uri
    last = session.ok(
        "import os\n['ran' in dir(), os.listdir(), open('b').read()]", files=[{"path": "b", "uri": made["uri"]}]
    )
    assert last["value"] == [False, ["b"], "passed on"]


@bwrap_only
def test_what_does_not_fit_a_reply_is_in_the_store(new_fleet, backend, store):
    fleet = new_fleet(backend, image=images.minimal(), store=store.setting)
    fleet.start_worker()
    client = fleet.client()
    session = client.session()
    job = {"id": "large", "session": session.name, "code": "print('\\1' * 70000)\nrows = ['é' * 99] * 20000\nrows"}
    result = client.call(job)
    assert result.get("value") is None and json.loads(store.get(result["value_ref"]["uri"])) == ["é" * 99] * 20000
    assert store.get(result["stdout_ref"]["uri"]) == b"\1" * 70000 + b"\n"
    assert client.call(job) == result

    deep = session.ok("v = 1\nfor _ in range(100000): v = [v]\nv")
    assert deep.get("value") is None and deep.get("value_ref") is None and deep["repr"]
    many = session.ok("for n in range(8): open(f'{n}.bin', 'wb').write(bytes([n]) * 60000)")
    assert [store.get(one["uri"]) for one in many["artifacts"]] == [bytes([n]) * 60000 for n in range(8)]
    assert 0 < sum("data" in one for one in many["artifacts"]) < 8 and len(many.record.value) < 256 * 1024
    assert session.ok("len(rows)")["value"] == 20000

    small = client.session(sandbox={"disk_mb": 4})
    [sparse] = small.ok("with open('sparse', 'wb') as file: file.truncate(200 << 20)")["artifacts"]
    assert (sparse["size"], sparse["error"]["name"], sparse.get("uri")) == (200 << 20, "ArtifactTooLarge", None)
    assert inline_bytes(small.ok(op="read_file", path="sparse", length=2)["artifacts"][0]) == bytes(2)


@bwrap_only
def test_artifacts_expire_and_a_callers_own_files_do_not(new_fleet, backend, store):
    fleet = new_fleet(backend, image=images.minimal(), store=store.setting, result_ttl="1s")
    patient = fleet.start_worker()
    session = fleet.client().session()
    uploads = [store.put(f"{fleet.namespace}/uploads/{'a' * 64}", b"mine")]
    uploads.append(store.put(f"{fleet.namespace}-other/v1/aa/{'a' * 64}", b"mine"))
    [artifact] = session.ok(writing("a", "brief"))["artifacts"]
    assert store.get(artifact["uri"]) == b"brief"
    patient.stop()
    fleet.start_worker(artifact_ttl="1s")
    wait_until(lambda: store.get(artifact["uri"]) is None, "the artifact to expire")
    assert [store.get(uri) for uri in uploads] == [b"mine"] * 2
    gone = session.job(op="write_files", files=[{"path": "b", "uri": artifact["uri"]}])
    assert gone["error"]["name"] == "FileNotFound" and "expired" in gone["error"]["message"]
    if isinstance(store, Bucket):
        [brief] = session.ok(writing("c", "also brief"))["artifacts"]
        wait_until(lambda: b"expired" in fetch(brief["url"])[2], "the URL to expire")


@bwrap_only
def test_signed_urls_and_an_s3_that_fails(new_fleet, backend, bucket, services, private):
    proxy, direct = private(Proxy(services.s3.port)), services.s3.environment["AWS_ENDPOINT_URL"]
    env = {"AWS_ENDPOINT_URL": f"http://{proxy.address}"}
    fleet = new_fleet(backend, image=images.minimal(), env=env, store=bucket.setting, store_public_endpoint=direct)
    worker = fleet.start_worker()
    client = fleet.client()
    session = client.session()
    table, page = session.ok(f"{writing('a.csv', '1,2')}\n{writing('b.html', '<p>')}")["artifacts"]
    status, headers, body = fetch(table["url"])
    assert (status, headers["Content-Type"], body) == (200, "text/csv", b"1,2") and table["url"].startswith(direct)
    assert fetch(page["url"])[1]["Content-Disposition"] == "attachment"
    other = table["url"].replace(f"{table['sha256'][:2]}/{table['sha256']}", f"{page['sha256'][:2]}/{page['sha256']}")
    assert [fetch(url)[0] for url in (other, table["url"].partition("?")[0])] == [403, 403]

    proxy.cut()
    reading = {"id": "reading", "code": "open('a').read()", "files": [{"path": "a", "uri": table["uri"]}]}
    client.send(reading)
    [unstored] = session.ok(writing("c", "small"))["artifacts"]
    assert (unstored["error"]["name"], unstored.get("uri"), inline_bytes(unstored)) == ("StoreFailed", None, b"small")
    unread = client.result("reading")
    assert (unread["status"], unread["error"]["name"]) == ("unavailable", "StoreFailed")
    proxy.restore()
    assert client.call(reading)["value"] == "1,2"
    assert fetch(session.ok(op="read_file", path="c")["artifacts"][0]["url"])[2] == b"small"
    seen = worker.output() + str([record.value for record in client.replies.read_all()])
    assert services.s3.environment["AWS_SECRET_ACCESS_KEY"] not in seen

    keyless = fleet.command("worker", "--store", bucket.setting, env={"AWS_SECRET_ACCESS_KEY": None})
    assert keyless.returncode != 0 and "AWS_SECRET_ACCESS_KEY" in keyless.stderr


ANALYSIS = """
import bottleneck, matplotlib.pyplot, pandas, seaborn
sales = pandas.read_csv('data/sales.csv', parse_dates=['day'])
sales['weekly mean'] = bottleneck.move_mean(sales.units.to_numpy(float), 7)
seaborn.lineplot(sales.set_index('day')).set(title='Units sold', ylabel='units')
matplotlib.pyplot.gcf().autofmt_xdate()
[bottleneck.move.__file__, sales['weekly mean'].iloc[-1]]
"""


@pytest.mark.parametrize("backend", ["docker"])
@pytest.mark.timeout(400)  # Importing seaborn takes minutes on a crowded machine.
def test_an_analysis_from_a_csv_to_a_plot_at_a_signed_url(new_fleet, backend, bucket, private, tmp_path):
    index = private(PackageIndex(real_wheels()))
    fleet = new_fleet(backend, store=bucket.setting, package_index=index.url, allowed_packages="seaborn,bottleneck")
    fleet.start_worker()
    session = fleet.client().session(timeout_s=300)
    units = [40 + day + 15 * (day % 7 > 4) for day in range(90)]
    csv = "day,units\n" + "".join(f"{date(2025, 1, 6) + timedelta(day)},{sold}\n" for day, sold in enumerate(units))
    uri = bucket.put(f"{fleet.namespace}/uploads/sales.csv", csv.encode())
    session.ok(op="write_files", files=[{"path": "data/sales.csv", "uri": uri}])
    installed = session.ok(op="install", packages=["seaborn", "Bottleneck"])["value"]
    assert sorted(one["name"] for one in installed) == ["bottleneck", "seaborn"]

    result = session.ok(ANALYSIS)
    extension, mean = result["value"]
    assert extension.endswith(".so") and mean == pytest.approx(sum(units[-7:]) / 7)
    [plot] = result["artifacts"]
    status, headers, png = fetch(plot["url"])
    (tmp_path / "plot.png").write_bytes(png)  # For whoever wants to look at it.
    assert (status, headers["Content-Type"], png[:4]) == (200, "image/png", b"\x89PNG")
    assert hashlib.sha256(png).hexdigest() == plot["sha256"]
    count = (
        "import matplotlib.image\nrgb = matplotlib.image.imread('p.png')\nint((rgb[..., 0] - rgb[..., 2] > 0.5).sum())"
    )
    orange = session.ok(count, files=[{"path": "p.png", "uri": plot["uri"]}])["value"]
    assert orange > 300  # The second line was drawn.
