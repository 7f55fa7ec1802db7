"""``rankwatch incidents``, its server, and who may read what there."""

import hashlib
import io
import json
import multiprocessing
import os
import shutil
import ssl
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import pytest

from rankwatch.agent.sinks.incidents import storage
from rankwatch.incidents import guard, index, report
from tests.harness import certificates, commands, incidents
from tests.harness.incidents import RELEASED, make, read, write
from tests.harness.site import RANKWATCH
from tests.harness.waiting import until

BROWSER = {"Accept": "text/html"}
ELSEWHERE = {"Host": "incidents.example"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def run(*arguments):
    return commands.invoke("incidents", *arguments)


def listed(*arguments):
    return json.loads(run(*arguments, "--json").stdout)["incidents"]


def ids(reply):
    return [one["id"] for one in reply.json()["incidents"]]


def test_a_released_incident_is_listed_and_rendered_without_a_change():
    def state():
        return {p: hashlib.sha256(p.read_bytes()).digest() for p in RELEASED[0].iterdir()}

    before = state()
    (one,) = listed(RELEASED[0].parent)
    assert listed(RELEASED[0]) == [one]
    assert (one["run"], one["culprits"], one["hosts"]) == ("llm-7b", [2], ["node-7"])
    assert (one["origin"], one["lacks"]) == ("unknown", [])
    page = run(RELEASED[0], "--report").stdout
    assert all(part in page for part in (one["summary"], "Chain of waits", ":47", "Read the rank"))
    assert state() == before


def test_filters_and_text_that_cannot_control_the_terminal(tmp_path):
    first = make(tmp_path, 1, run="a\x1b[2J", host="GPU-1.example.com", origin="machine")
    second = make(tmp_path, 2, run="b")
    (tmp_path / "notes").mkdir()
    assert [one["id"] for one in listed(tmp_path)] == [second.name, first.name]
    for flag in ("--run=a\x1b[2J", "--host=gpu-1", "--origin=machine"):
        assert [one["path"] for one in listed(tmp_path, flag)] == [str(first)]
    assert listed(tmp_path, "--run=b", "--origin=machine") == []
    lines = run(tmp_path, "--origin=machine").stdout.splitlines()
    assert lines[0] == f"{first.name}  run=a\\x1b[2J  host=GPU-1.example.com  origin=machine"
    assert lines[-1] == f"Incidents in {tmp_path}: 1 of 2"


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["{}/absent"], "does not exist; name the directory"),
        (["{}/file"], "Not a directory"),
        (["{}", "--origin=gpu"], "one of code, machine"),
        (["{}", "--serve=8080"], "--serve: cannot use '8080': expected HOST:PORT"),
        (["{}", "--serve=:0", "--json"], "--json does not go with --serve"),
        (["{}", "--serve=:0", "--token-file={}/absent"], "a readable file with the token"),
        (["{}", "--token-file={}/file"], "--token-file does not go with"),
        (["{}", "--report"], "is not an incident; name the folder of one"),
        ([str(RELEASED[0]), "--serve=:0"], "name the directory that holds it"),
    ],
)
def test_bad_input_gets_the_fix(tmp_path, capfd, arguments, fix):
    (tmp_path / "file").write_text("x")
    assert run(*(argument.format(tmp_path) for argument in arguments)).exit_code == 2
    assert fix in capfd.readouterr().err


LATE = {"0-2": "it did not answer in time"}
GAPS = {
    "traces, although it is called complete": (
        {"missing": {"trace": LATE, "trace-with-frames": LATE}},
        ["rank_0", "rank_2"],
        ["no trace of the culprit, rank 2", "no trace of rank 0"],
    ),
    "a file that went later": ({}, ["rank_2"], ["no trace of the culprit, rank 2"]),
    "only frames": ({"missing": {"trace-with-frames": LATE}}, [], []),
    "stacks": ({"missing": {"stacks": {"2": "gone"}}}, [], ["no stacks of the culprit, rank 2"]),
    "stacks of the dead": ({"trigger": "death", "missing": {"stacks": {"2": "gone"}}}, [], []),
    "a pause": ({"trigger": "pause"}, [f"rank_{n}" for n in range(4)], []),
    "an end": ({"complete": False}, [], ["its capture has not finished"]),
    "a verdict": ({}, ["verdict.json"], ["no verdict"]),
    "a manifest": ({}, ["incident.json"], ["no readable manifest"]),
    "a reader": ({"format": 2}, [], ["it has format 2; upgrade rankwatch to read all of it"]),
}


@pytest.mark.parametrize(("manifest", "removed", "lacks"), GAPS.values(), ids=GAPS)
def test_the_list_and_the_report_say_what_it_lacks(tmp_path, manifest, removed, lacks):
    folder = make(tmp_path, 1, **manifest)
    for name in removed:
        (folder / name).unlink()
    assert listed(tmp_path)[0]["lacks"] == lacks
    page = report.render(folder).decode()
    assert ('id="lacks"' in page) == bool(lacks)
    assert "; ".join(lacks) in page
    assert all(
        why in page for step in manifest.get("missing", {}).values() for why in step.values()
    )


@pytest.mark.parametrize("content", [b"", b'{"status": "st', b"[1]", b"\xff", b"[" * 9999, None])
def test_no_damaged_file_costs_the_rest(tmp_path, content):
    folder = make(tmp_path, 1)
    for name in ("incident.json", "verdict.json", "workers.json", "stacks.json", "hosts.json"):
        (folder / name).unlink(missing_ok=True)
        os.mkfifo(folder / name) if content is None else (folder / name).write_bytes(content)
        assert f"{name} cannot be used" in report.render(folder).decode()
        assert len(listed(tmp_path)) == 1


def test_a_rank_does_nothing_after_its_end(tmp_path):
    folder = make(tmp_path, 1)
    worker = read(folder, "workers.json")["0"]
    worker["end"] = {"how": "killed", "at": worker["history"][1]["at"] - 0.1}
    write(folder, "workers.json", {"0": worker})
    events = report.render(folder).decode().partition('id="events"')[2]
    assert events.count("rank 0</b>") == events.count("rank 0</b>: ended: killed") == 1


def test_impossible_times_and_ranks_are_left_out(tmp_path):
    folder = make(tmp_path, 1, created="0001-01-01T00:00+14:00", missing={"trace": {"x,9-1": "?"}})
    verdict, workers = read(folder, "verdict.json"), read(folder, "workers.json")
    verdict["waits"][0]["waiters"] = "0-99999999999"
    workers["0"]["end"] = {"how": "never", "at": 1e300}
    workers["1"]["history"] = [7]
    write(folder, "verdict.json", verdict)
    write(folder, "workers.json", workers)
    page = report.render(folder).decode()
    assert verdict["summary"] in page
    assert "chain of waits cannot be read" in page


@pytest.fixture(scope="module")
def server(shared_site):
    """Of 120 incidents, the three oldest have tokens: `one`, `two`, and one that is damaged."""
    site, token = shared_site, shared_site.directory / "token"
    site.folders = []
    for number in range(120):
        token.write_text(["one", "two", "three"][number % 3])
        host, token_file = f"node-{number % 2}", token if number < 3 else None
        site.folders.append(
            make(site.incidents, number, f"r{number % 10}", host, "code", token_file)
        )
    token.unlink()
    (site.folders[2] / guard.FILE).write_text("{")
    incidents.serve(site)
    return site


def test_pages_hold_every_incident_once(server):
    seen, offset = [], 0
    while offset is not None:
        reply = server.get(f"/incidents?limit=25&offset={offset}&host=node-1")
        seen, offset = seen + ids(reply), reply.json()["next_offset"]
    assert seen == [folder.name for folder in server.folders[:2:-2]]
    assert (reply.json()["total"], reply.json()["locked"]) == (59, 1)
    assert "past the last of 117" in server.get("/?offset=500").text
    for query in ("limit=0", "offset=-1", "origin=gpu", "run=a&run=b", "hots=a"):
        assert server.get(f"/incidents?{query}").status == 400


def test_a_jobs_token_opens_that_jobs_incidents_and_no_others(server):
    one, two, damaged, *_, unguarded = (f"/incidents/{f.name}/report.html" for f in server.folders)

    def statuses(headers):
        return [server.get(path, headers).status for path in (one, two, damaged, unguarded)]

    assert statuses({}) == statuses(bearer("three")) == [401, 401, 401, 200]
    assert statuses(ELSEWHERE) == [401, 401, 401, 403]
    assert statuses(ELSEWHERE | bearer("one")) == [200, 401, 401, 403]
    assert ids(server.get("/incidents", ELSEWHERE | bearer("two"))) == [server.folders[1].name]
    assert ids(server.get("/incidents?origin=storage", ELSEWHERE | bearer("two"))) == []
    refused = server.get("/", ELSEWHERE | BROWSER)
    assert (refused.status, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert server.get("/incidents?run=r5", ELSEWHERE).status == 403
    assert [server.get("/?login=1", h).status for h in ({}, bearer("one"))] == [401, 200]
    assert server.get("/runbooks/TorchRankCulprit.md", ELSEWHERE).status == 200


def test_nothing_is_served_from_outside_and_no_stored_page_is_shown(server):
    folder = server.folders[50]
    (server.directory / "secret").write_text("outside")
    (folder / "link").symlink_to(server.directory / "secret")
    (folder / "report.html").write_text("<script>stored</script>")
    (folder / 'other".html').write_text("<script>stored</script>")
    assert "stored" not in server.get(f"/incidents/{folder.name}/report.html").text
    other = server.get(f"/incidents/{folder.name}/other%22.html", BROWSER)
    assert other.headers["Content-Disposition"] == 'attachment; filename="other_.html"'
    for path in ("link", "..%2f..%2fsecret", "%00"):
        assert server.get(f"/incidents/{folder.name}/{path}").status == 404
    with tarfile.open(fileobj=io.BytesIO(server.get(f"/incidents/{folder.name}").body)) as archive:
        names = archive.getnames()
    assert f"{folder.name}/rank_0" in names
    assert f"{folder.name}/link" not in names


def test_the_list_follows_the_directory(server):
    folder = make(server.incidents, 500, run="late", origin="unknown")
    assert ids(server.get("/incidents?run=late")) == [folder.name]
    final = {"status": "failed", "summary": "", "origin": "machine", "hosts": ["node-9"]}

    def is_listed_by_its_end():
        storage.folder.write(folder, "final-verdict.json", json.dumps(final).encode())
        return ids(server.get("/incidents?origin=machine&host=node-9")) == [folder.name]

    until(is_listed_by_its_end)
    shutil.rmtree(folder)
    assert ids(server.get("/incidents?run=late")) == []
    assert "--incident-keep" in server.get(f"/incidents/{folder.name}/report.html").text


def test_the_servers_own_token_opens_all_over_tls(site):
    pair, token = certificates.make(site.directory, "server"), site.script("site", "token")
    make(site.incidents, 1, token_file=site.script("job", "of-job"))
    make(site.incidents, 2)
    command = ["incidents", "--serve=127.0.0.1:0", f"--token-file={token}"]
    started = site.start([*RANKWATCH, *command, *certificates.flags(pair)])
    url = until(lambda: started.output.partition(" at ")[2].partition(",")[0])

    def total(headers):
        request = urllib.request.Request(f"{url}incidents", headers=headers)
        context = ssl.create_default_context(cafile=pair[0])
        with urllib.request.urlopen(request, context=context) as reply:
            return json.load(reply)["total"]

    assert [total(bearer(token)) for token in ("site", "job")] == [2, 1]
    with pytest.raises(OSError, match="401"):
        total({})
    busy = [*RANKWATCH, "incidents", f"--serve={url[8:-1]}"]
    assert (
        "give --serve another address"
        in subprocess.run(busy, capture_output=True, text=True).stderr
    )
    started.process.terminate()
    assert started.wait() == 0


AUTHOR, COLLEAGUE, OPERATOR, OPERATORS = 40001, 40002, 40003, 40100


def as_user(uid, groups, function):
    """In a child with the strictest umask. It needs no Python that this user could start."""
    receiving, sending = multiprocessing.Pipe()

    def child():
        os.setgroups(groups)
        os.setgid(uid)
        os.setuid(uid)
        os.umask(0o077)
        sending.send(function())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    return receiving.recv()


@pytest.fixture
def shared():
    if os.geteuid():
        pytest.skip("needs root, for a second user")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o1777)
        yield Path(directory)


def save(directory, group=None, keep=50):
    folder = storage.Folder(directory, "llm", "stuck", 1 << 20, group)
    folder.begin((RELEASED[0] / "incident.json").read_bytes(), [])
    storage.prune(folder.path, keep, 1 << 20)
    return folder.warning


def readable(directory):
    listing = index.listing(directory)
    assert listing.warnings("other") == []
    assert len(listing.warnings("llm")) == len(listing.unreadable)
    return sum(found.entry.run == "llm-7b" for found in listing.found), len(listing.unreadable)


def test_the_operators_group_reads_what_its_non_members_share(shared):
    directory = shared / "incidents"
    subprocess.run(["install", "-d", "-m", "3777", "-g", str(OPERATORS), directory], check=True)
    assert as_user(AUTHOR, [], lambda: save(directory, str(OPERATORS))) is None
    (folder,) = directory.iterdir()
    assert not as_user(COLLEAGUE, [AUTHOR], lambda: os.access(folder / "incident.json", os.R_OK))
    as_user(COLLEAGUE, [], lambda: save(directory))
    assert as_user(OPERATOR, [OPERATORS], lambda: readable(directory)) == (1, 1)
    for _ in range(3):  # each user's limit counts only that user's
        as_user(OPERATOR, [OPERATORS], lambda: save(directory, keep=2))
    assert sorted(p.stat().st_uid for p in directory.iterdir()) == [
        AUTHOR,
        COLLEAGUE,
        *[OPERATOR] * 2,
    ]


def test_a_member_needs_no_prepared_directory_and_others_are_told_the_fix(shared):
    assert as_user(AUTHOR, [OPERATORS], lambda: save(shared / "a", str(OPERATORS))) is None
    assert as_user(OPERATOR, [OPERATORS], lambda: readable(shared / "a")) == (1, 0)
    assert "install -d" in as_user(COLLEAGUE, [], lambda: save(shared / "b", str(OPERATORS)))
    assert [path.stat().st_mode & 0o777 for path in (shared / "b").iterdir()] == [0o700]
