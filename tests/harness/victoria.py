"""A real VictoriaMetrics and vmalert with the shipped rules, beside a running ``monitoring``."""

import contextlib

from rankwatch.demo.processes import fetch, free_port, running
from rankwatch.mixin import rules
from rankwatch.mixin.files import to_yaml
from tests.harness import needs
from tests.harness.waiting import TIMEOUT


@contextlib.contextmanager
def victoria(age, watched, sites, labels, *, interval="1s", delay="1s", listen="127.0.0.1"):
    """Yields its URL. It uses the same Alertmanager, where the targets' ``labels`` set it apart.

    ``age`` is "old" or "new". ``delay`` is how long it waits for late samples, or None for its own
    default of 30 s.
    """
    directory = sites[0].directory / f"victoria-{age}"
    directory.mkdir()
    targets = [{"targets": [site.address for site in sites], "labels": labels}]
    scraping = {"scrape_configs": [{"job_name": "rankwatch", "static_configs": targets}]}
    scraping["global"] = {"scrape_interval": interval}
    (directory / "scrape.yml").write_text(to_yaml(scraping))
    (directory / "rules.yml").write_text(to_yaml(rules.rule_file()))

    with contextlib.ExitStack() as cleanup:

        def start(name, host, *flags):
            address = f"{host}:{free_port()}"
            command = [needs.program(f"{name}-{age}"), f"-httpListenAddr={address}", *flags]
            started = cleanup.enter_context(running(command, directory / f"{name}.log"))
            started.wait_for(name, lambda: fetch(f"http://{address}/health"), TIMEOUT)
            return f"http://{address}"

        url = start(
            "victoria-metrics",
            listen,
            f"-storageDataPath={directory / 'data'}",
            f"-promscrape.config={directory / 'scrape.yml'}",
            "-memory.allowedBytes=200MB",
            *[f"-search.latencyOffset={delay}"] * bool(delay),
        )
        start(
            "vmalert",
            "127.0.0.1",
            f"-rule={directory / 'rules.yml'}",
            f"-evaluationInterval={interval}",
            f"-datasource.url={url}",
            f"-remoteWrite.url={url}",
            f"-notifier.url=http://{watched.alertmanager.address}",
            *[f"-rule.evalDelay={delay}"] * bool(delay and age == "new"),
        )
        yield url
        log = (directory / "vmalert.log").read_text().splitlines()
        assert [line for line in log if "\terror\t" in line] == []
