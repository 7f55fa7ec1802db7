"""What a program written against the release relies on, as far as it shows without a worker."""

import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import entry_points

import msgspec
import pytest
import typer
import yaml

import rankwatch
from rankwatch.cli.app import app
from rankwatch.records.journal import read_events
from tests.harness import released
from tests.harness.released import INTERFACE, assert_compatible, fields
from tests.harness.site import RANKWATCH, ROOT
from tests.harness.waiting import TIMEOUT, becomes

JOURNALS = released.FOLDER / "journals"


def command(*arguments, **more):
    return subprocess.run(
        [*RANKWATCH, *arguments], capture_output=True, text=True, timeout=TIMEOUT, **more
    )


# Python and the command line


def signature_of(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind = parameter.name, parameter.kind
        if kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
            yield f"{name} at position {position}"
        if kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} by keyword"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults to {parameter.default!r}"
        elif kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"requires {name}"


def test_python_functions():
    exported = {name: getattr(rankwatch, name) for name in rankwatch.__all__}
    today = {name: set(signature_of(one)) for name, one in exported.items() if callable(one)}
    assert_compatible("python", today)


def usage_of(click_command):
    arguments = [one for one in click_command.params if one.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"argument {position}"
        if argument.nargs == -1:
            yield f"argument {position} may be repeated"
        if argument.required:
            yield f"requires argument {position}"
    for option in click_command.params:
        for flag in [*option.opts, *option.secondary_opts] if option not in arguments else ():
            yield flag if option.is_flag else f"{flag} VALUE"
            if option.multiple:
                yield f"{flag} may be repeated"
            if option.required:
                yield f"requires {flag}"


def test_commands():
    root = typer.main.get_command(app)
    today = {f"rankwatch {name}": set(usage_of(one)) for name, one in root.commands.items()}
    assert_compatible("commands", {"rankwatch": set(usage_of(root)), **today})


def test_both_ways_to_call_the_program():
    (script,) = entry_points(group="console_scripts", name="rankwatch")
    assert callable(script.load())
    assert command("--version").stdout == f"rankwatch {rankwatch.__version__}\n"


@pytest.mark.parametrize("way", ["flag", "variable", "keyword"])
def test_options_take_effect(site, way):
    """The journal is where an option leaves the job for the agent, whichever release that is."""
    (site.directory / "token").write_text("sesame")
    options = yaml.safe_load(yaml.dump(INTERFACE["options"]).replace("DIR", str(site.directory)))
    given = {name: option["given"] for name, option in options.items()}
    given |= {"listen": site.address, "runtime_dir": str(site.directory / "elsewhere")}
    for name in given:
        site.env.pop(f"RANKWATCH_{name.upper()}", None)
    journals = f"pathlib.Path({given['runtime_dir']!r}, {site.address!r}).glob('*/journal')"
    show = f"import pathlib; print(*(path.read_text() for path in {journals}))"
    if way == "flag":
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        job = site.run([sys.executable, "-c", show], "--no-spawn-agent", *flags)
    elif way == "variable":
        variables = {f"RANKWATCH_{name.upper()}": value for name, value in given.items()}
        job = site.run([sys.executable, "-c", show], env=variables | {"RANKWATCH_SPAWN_AGENT": "0"})
    else:
        start = f"import rankwatch; rankwatch.start(spawn_agent=False, **{given!r})"
        job = site.start([sys.executable, "-c", f"{start}; {show}"])
    assert job.wait() == 0
    written = re.search(r'^\{"event": "settings".*', job.output, re.MULTILINE)
    assert written, f"no journal where listen and runtime_dir say:\n{job.output}"
    settings = json.loads(written[0])
    expected = {name: option["written"] for name, option in options.items()}
    assert {name: settings.get(name) for name in options} == expected
    assert not list(site.directory.rglob("agent.json")), "spawn_agent is not obeyed"


@pytest.mark.parametrize("name", ["CERT", "KEY", "CA"])
def test_the_tls_variables_are_read(site, name):
    env = site.env | {f"RANKWATCH_TLS_{name}_FILE": str(site.directory / "absent.pem")}
    done = command("run", "--no-spawn-agent", "--", "true", env=env)
    assert (done.returncode, f"--tls-{name.lower()}-file" in done.stderr) == (2, True)


# The verdict


def diagnosed(folder, *flags):
    done = command("diagnose", "--json", *flags, folder)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_the_json_of_diagnose():
    found = diagnosed(ROOT / "tests/data/gloo/2.13-sleep", "--tables")
    assert_compatible("output", {"rankwatch diagnose --json --tables": fields(found)})


@pytest.mark.parametrize("status", INTERFACE["verdict"]["status"])
def test_every_field_and_value_of_the_verdict(tmp_path, status):
    """No job shows every field, so they pass through ``diagnose`` as an incident's verdict."""
    verdict = json.loads((released.FOLDER / "verdict.json").read_text())
    culprits = [verdict["culprits"][0] | {"cause": one} for one in INTERFACE["verdict"]["cause"]]
    verdict |= {"status": status, "culprits": culprits}
    (tmp_path / "verdict.json").write_text(json.dumps(verdict))
    found = diagnosed(tmp_path)
    assert [warning for warning in found["warnings"] if "is left out" in warning] == []
    assert not released.broken_in("verdict", "its JSON", fields(verdict), fields(found))
    assert found["status"] == status
    assert [one["cause"] for one in found["culprits"]] == INTERFACE["verdict"]["cause"]


# HTTP


@pytest.fixture(scope="module")
def agent(shared_site):
    shared_site.agent()
    return shared_site


def test_routes_and_their_methods(agent):
    replies = {route: agent.get(route, method="DELETE") for route in INTERFACE["routes"]}
    refused = {route: reply for route, reply in replies.items() if reply.status == 405}
    assert_compatible(
        "routes", {route: one.headers["Allow"].split(",") for route, one in refused.items()}
    )


def test_query_parameters(agent):
    """A query is checked before the job is looked for, so only a bad one gets a 400."""

    def is_accepted(route, query):
        return agent.get(f"{route}?{query}").status != 400

    today = {}
    for route, queries in INTERFACE["queries"].items():
        bad = "run=a&run=b" if route == "/" else "nonsense=1"  # the page ignores unknown names
        assert not is_accepted(route, bad), f"{route} is gone or checks nothing"
        today[route] = [query for query in queries if is_accepted(route, query)]
    assert_compatible("queries", today)


# Metrics, rules and the chart


def rows_of(table):
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", table, re.MULTILINE)
    return {name: [cell.strip() for cell in rest.split("|")] for name, rest in rows}


def test_metrics_states_and_reasons():
    """The reference is generated from what the agent exports, and another test keeps it fresh."""
    metrics, *others = re.split(r"^## ", (ROOT / "docs/metrics.md").read_text(), flags=re.MULTILINE)
    today = {
        name: {kind, *(f"label {label}" for label in re.findall(r"\w+", labels))}
        for name, (kind, labels, *_) in rows_of(metrics).items()
    }
    assert_compatible("metrics", today)
    assert_compatible("label values", {text.split()[0].lower(): rows_of(text) for text in others})


def test_what_generate_writes(tmp_path):
    assert command("generate", "--out", tmp_path).returncode == 0
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")]
    uids = [json.loads(path.read_text())["uid"] for path in tmp_path.glob("dashboards/*.json")]
    groups = yaml.safe_load((tmp_path / "alerts/rankwatch.rules.yml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    records = [rule["record"] for rule in rules if "record" in rule]
    assert_compatible(
        "generated", {"files": files, "dashboard uids": uids, "recorded series": records}
    )
    alerts = {}
    for rule in rules:
        if "alert" in rule:
            facts = alerts.setdefault(rule["alert"], {"is an alert"})
            facts |= {f"severity {rule['labels']['severity']}"}
            facts |= {f"annotation {name}" for name in rule["annotations"]}
    assert_compatible("alerts", alerts)


LIMITS = ["pattern", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"]
LIMITS += ["minProperties", "maxProperties", "uniqueItems", "propertyNames"]


def chart_values(schema, definitions, path, default):
    """Each value that the schema describes, with what it accepts and what values.yaml gives it."""
    for part in [schema, *schema.get("allOf", ())]:
        schema = schema | definitions.get(part.get("$ref", "").rpartition("/")[2], {})
    types, properties = schema.get("type", []), schema.get("properties", {})
    facts = {f"accepts {one}" for one in ([types] if isinstance(types, str) else types)}
    facts |= {f"accepts {json.dumps(one)}" for one in schema.get("enum", ())}
    facts |= {f"requires {name} {json.dumps(schema[name])}" for name in LIMITS if name in schema}
    if "enum" in schema:
        facts.add("requires one of a list")
    if schema.get("additionalProperties") is False:
        facts.add("requires known keys")
    given = default if isinstance(default, dict) else {}
    facts |= {f"requires key {key}" for key in schema.get("required", ()) if key not in given}
    if default is not None and not (properties and given):
        facts.add(f"defaults to {json.dumps(default)}")
    yield path or "the whole", facts
    below = {f"{path}.{key}": (one, given.get(key)) for key, one in properties.items()}
    below |= {
        f"{path}./{k}/": (one, None) for k, one in schema.get("patternProperties", {}).items()
    }
    below[f"{path}.*"] = schema.get("additionalProperties"), None
    below[f"{path}[]"] = schema.get("items"), None
    for name, (one, value) in below.items():
        if isinstance(one, dict):
            yield from chart_values(one, definitions, name.lstrip("."), value)


def test_chart_values():
    schema = json.loads((ROOT / "helm/rankwatch/values.schema.json").read_text())
    defaults = yaml.safe_load((ROOT / "helm/rankwatch/values.yaml").read_text())
    assert_compatible("chart", dict(chart_values(schema, schema["definitions"], "", defaults)))


# A released probe with today's agent


def contains(actual, part):
    if isinstance(part, dict):
        return all(key in actual and contains(actual[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(actual) == len(part) and all(map(contains, actual, part))
    return actual == part


@pytest.mark.parametrize(
    "path", sorted(JOURNALS.glob("*/*")), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_every_line_of_a_released_journal_is_read(path):
    for line in path.read_bytes().splitlines(keepends=True):
        events, _ = read_events(line)
        assert events, f"this line is now skipped: {line}"
        read = json.loads(msgspec.json.encode(events[0]))
        written = json.loads(line)
        written.pop("fingerprint", None)  # Only other probes read it.
        lost = [key for key, item in written.items() if not contains(read, {key: item})]
        assert not lost, f"{lost} is now dropped or changed in {line}"


HOLD_LOCKS = """
import fcntl, signal, sys
files = [open(path, "a") for path in sys.argv[1:]]
for file in files:
    fcntl.lockf(file, fcntl.LOCK_EX)
print("locked", flush=True)
signal.pause()
"""


def test_an_agent_started_as_a_released_probe_starts_it_exports_that_probes_job(site):
    agent_dir, journals = site.runtime / site.address, []
    agent_dir.mkdir(mode=0o700, parents=True)
    for rank in (0, 1):
        text = (JOURNALS / f"finished/rank-{rank}").read_text()
        events = map(json.loads, text.replace('"/jobs/', f'"{site.directory}/').splitlines())
        # The job must appear to be still running. Its store is left out, because that port may now
        # belong to another program.
        events = [
            e | {"store": None} for e in events if e["event"] not in ("destroyed", "farewell")
        ]
        journals.append(agent_dir / f"worker-{events[0]['pid']}-0000000{rank}/journal")
        journals[-1].parent.mkdir()
        journals[-1].write_text("".join(json.dumps(event) + "\n" for event in events))
    holder = site.start([sys.executable, "-c", HOLD_LOCKS, *journals])
    becomes(lambda: holder.output, "locked\n")
    assert site.start([sys.executable, "-m", "rankwatch.agent", agent_dir]).wait() == 0
    groups = {"run": "llm", "desc": "default_pg", "backend": "gloo", "size": 2}
    becomes(lambda: site.metrics().by("rank", "torch_process_group_info", **groups), {0: 1, 1: 1})
    assert site.metrics().value("rankwatch_stuck_after_seconds", run="llm") == 90
    assert site.agent_pid()
