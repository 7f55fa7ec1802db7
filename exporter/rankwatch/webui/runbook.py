"""A runbook as HTML."""

import asyncio
import functools
import itertools

from aiohttp import web

from rankwatch import access, runbooks, webui


async def answer(request: web.Request) -> web.Response:
    """The route ``/runbooks/{alert}``."""
    known, name = runbooks.every(), request.match_info["alert"].removesuffix(".md")
    if name not in known:
        raise web.HTTPNotFound(text=f"there is no such runbook; there are: {', '.join(known)}\n")
    if not access.is_from_browser(request):
        return web.Response(text=known[name], headers={"Vary": "Accept"})
    text = await asyncio.to_thread(page, name)
    return web.Response(text=text, content_type="text/html", headers=webui.HEADERS)


@functools.cache
def page(name: str, home: str | None = "../") -> str:
    """A whole page. ``home`` is the address that its header leads back to."""
    return webui.render("runbook.html", name=name, body=body(name), home=home)


@functools.cache
def body(name: str, top_heading: int = 1) -> str:
    """Markup to put inside an element of the class ``runbook``, with the filter ``safe``."""
    from markdown_it import MarkdownIt  # most agents never show a runbook

    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = parser.parse(runbooks.every()[name])
    columns: list[str] = []
    cells = 0
    for token, following in itertools.pairwise(tokens):
        if token.type in ("heading_open", "heading_close"):
            token.tag = f"h{min(int(token.tag[1]) + top_heading - 1, 6)}"
        elif token.type == "table_open":
            columns, cells = [], 0
        elif token.type == "th_open":
            columns.append(following.content.replace("`", ""))
        elif token.type == "td_open":  # on a phone, a row becomes a list of labelled cells
            token.attrSet("data-label", columns[cells % len(columns)])
            cells += 1
    return str(parser.renderer.render(tokens, parser.options, {}))
