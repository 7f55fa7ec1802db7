"""What is hidden in an exception's message, and what is left for the reader."""

import json
import os

import pytest

from rankwatch.probe import exit_report, secrets

KEY = "q7Zp2LmX9vRt4KcW8nBd5HsY"
WITH_A_SECRET = [
    ("could not connect to postgresql://ann:{}@db:5432/runs", "hunter2"),
    ("could not connect to postgresql://ann:{}@db:5432/runs", "p@ss:w0rd!"),
    ("Error 111 connecting to redis://:{}@cache:6379/0", "hunter2"),
    ("cannot clone https://{}@git.example.com/acme/data.git", KEY),
    ("403 Forbidden for url: https://example.com/shard?token={}&part=3", KEY),
    ("403 for https://b.example.com/x?X-Amz-Expires=60&X-Amz-Signature={}", KEY),
    ("403 for https://b.example.com/x?sv=2022-11-02&sig={}", f"{KEY}%2B%3D"),
    ("400 for https://example.com/v1/models?key={}", KEY),
    ("404 for https://hooks.example.com/services/T01ABCDEF/B01ABCDEF/{}", KEY),
    ("401 with Authorization: Bearer {}", KEY),
    ("Invalid header value b'Bearer {}\\n'", KEY),
    ("401 with Authorization: Basic {}", "YW5uOmh1bnRlcjI="),
    ("401, headers={{'Authorization': 'Token {}'}}", KEY),
    ("401, headers={{'authorization': '{}'}}", KEY),
    ("401 with X-API-Key: {}", KEY),
    ('bad config {{"api_key": "{}", "lr": 0.1}}', KEY),
    ("bad config {{'token': '{}'}}", KEY),
    ("bad config {{'password': '{}'}}", "s3cr!t"),
    ("invalid dsn: host=db user=ann password={} dbname=runs", "p@ss!word"),
    ("Client(aws_secret_access_key='{}') failed", f"{KEY}/+x"),
    ("bad connection string AccountName=acme;AccountKey={};Suffix=x", f"{KEY}=="),
    ("Command '['login', '--token', '{}']' returned non-zero exit status 1.", KEY),
    ("Command 'mysql --password {} runs' returned non-zero exit status 1.", "hunter2"),
    ("Command '['mysql', '--password', '{}']' returned non-zero exit status 1.", "hunter2"),
    *(
        ("{} was refused", start + KEY)
        for start in ["hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-proj-", "sk-ant-", "AKIA"]
    ),
    ("{} has expired", f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.{KEY}"),
]
ORDINARY = [
    "corrupt shard 17",
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.15 GiB",
    'Missing key(s) in state_dict: "encoder.layers.0.self_attention.key.weight"',
    "unexpected key: model.layers.10.mlp.down_proj.weight",
    "Token indices sequence length is longer than the specified maximum (2049 > 2048)",
    "set pad_token=eos_token, or pass pad_token='<|endoftext|>'",
    "max_new_tokens=100000000 with pad_token_id=50256",
    "Invalid token: authentication required",
    'password authentication failed for user "ann"',
    "the following arguments are required: --password",
    "404 for https://example.com:8443/acme/model/resolve/main/config.json?download=true",
    "cannot clone ssh://git@example.com:22/acme/data.git",
    "cannot read abfss://training-data@acme.example.net/shard-00017.tar",
    "[Errno 2] No such file or directory: '/data/hf_datasets_cache/task-0123456789abcdef01'",
    "[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.7]:53112",
]


@pytest.fixture(autouse=True)
def _no_other_secrets(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(secrets, "tokens", set())


@pytest.mark.parametrize(("message", "secret"), WITH_A_SECRET)
def test_a_secret_is_hidden_and_the_rest_of_the_message_stays(message, secret):
    assert secrets.hide(message.format(secret)) == message.format("<hidden>")


@pytest.mark.parametrize("message", ORDINARY)
def test_an_ordinary_message_is_left_alone(message):
    assert secrets.hide(message) == message


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "DB_PASSWORD", "AUTHORIZATION"])
def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(name):
    os.environ[name] = "open sesame"
    assert secrets.hide("'open sesame' was refused") == "'<hidden>' was refused"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZER_PATH", "/models/llama"),
        ("GIT_AUTHOR_NAME", "annabel"),
        ("USE_AUTH", "false"),
        ("MAX_TOKENS", "1000000"),
    ],
)
def test_a_variable_that_only_sounds_secret_hides_nothing(name, value):
    os.environ[name] = value
    assert secrets.hide(f"cannot use {value}") == f"cannot use {value}"


def test_the_jobs_own_token_is_hidden():
    secrets.tokens.add("open sesame")
    assert secrets.hide("sent open sesame") == "sent <hidden>"


@pytest.mark.parametrize(("message", "secret"), WITH_A_SECRET)
def test_a_secret_is_also_hidden_inside_json(message, secret):
    hidden = secrets.hide(json.dumps({"note": message.format(secret)}))
    assert json.loads(hidden) == {"note": message.format("<hidden>")}


@pytest.mark.parametrize(
    "value",
    [
        {"password": None, "api_key": 1234567890123456789, "token": 0.12345678901234567},
        {"password": "", "secret": True, "prompt": "password="},
        {"password:": ["password: ", "--password ", "token=", "Bearer "], "b": [["password="]]},
        {"http://host": "ann@example.com", "url": "http://host:80", "to": "ann@example.com"},
    ],
)
def test_json_without_a_secret_stays_as_it_is(value):
    assert json.loads(secrets.hide(json.dumps(value))) == value


@pytest.mark.parametrize("describe", [exit_report.describe, exit_report.describe_unfinished])
@pytest.mark.parametrize("padding", [0, 290])
def test_no_part_of_a_secret_is_in_a_report_even_where_the_message_is_cut(describe, padding):
    os.environ["HF_TOKEN"] = KEY
    report = describe(ValueError(f"{'x' * padding} {KEY} was refused"))
    assert KEY[:4] not in json.dumps(report)


def test_describing_an_exception_prints_none_of_its_objects():
    class Tensor:
        def __repr__(self):
            raise AssertionError("this would wait for the GPU")

    error = RuntimeError(Tensor(), "loss is nan")
    assert exit_report.describe_unfinished(error)["message"] == "loss is nan"
    assert exit_report.describe(error)["error"] == "RuntimeError"
