"""What the status page, an incident's report and the runbooks' pages share.

A template extends ``page.html``, which inlines the stylesheet, and imports ``parts.html``.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import rankwatch
from rankwatch.ranks import in_words
from rankwatch.webui import verdicts, wait_graph, wording

if TYPE_CHECKING:
    import jinja2

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'"
HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


def render(template: str, package: str = __name__, /, **values: object) -> str:
    """The template is in the folder ``templates`` of ``package``, or in this package's."""
    return _environment(package).get_template(template).render(values)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    import jinja2  # most agents never show a page

    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, __name__)]),
        autoescape=True,
        trim_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        draw_waits=wait_graph.draw,
        duration=wording.duration,
        headline=verdicts.headline,
        in_words=in_words,
        is_library=wording.is_library,
        runbook_for=verdicts.runbook_for,
        split_path=wording.split_path,
        version=rankwatch.__version__,
    )
    return environment
