"""The page in headless Chromium, against a real gateway and workers."""

import asyncio
import json
import re
import shutil
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from playwright.async_api import async_playwright, expect

from tests.support.cluster import Cluster, Service
from tests.support.tools import tool

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> &amp; <b>bold</b>"
# Notes each length that the first reply's text has had.
WATCH_REPLY = """() => {
  window.lengths = new Set();
  const note = () => lengths.add(document.querySelector(".reply .text").textContent.length);
  const changes = { childList: true, subtree: true };
  new MutationObserver(note).observe(document.querySelector("#transcript"), changes);
}"""

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    """Fails the test if a script throws, breaks the page's policy or opens a dialog."""
    program, faults = tool("chromium"), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        page = await browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        yield page
        await browser.close()
    assert not faults


@asynccontextmanager
async def proxy(prefix, target):
    """Yields the URL at which it serves whatever is at `target()`, and nothing else."""

    async def forward(request):
        headers = {"Authorization": request.headers.get("Authorization", "")}
        url, body = f"{target()}/{request.match_info['rest']}", await request.read()
        try:
            async with aiohttp.request(request.method, url, headers=headers, data=body) as answer:
                headers = {"Content-Type": answer.headers["Content-Type"]}
                return web.Response(body=await answer.read(), status=answer.status, headers=headers)
        except aiohttp.ClientError:
            return web.Response(status=502, text="<h1>Bad Gateway</h1>")

    app = web.Application()
    app.router.add_route("*", prefix + "{rest:.*}", forward)
    async with LocalServer(app) as server:
        yield str(server.make_url(prefix))


async def send(page, message, **settings):
    """Returns the reply, once it has ended."""
    replies = await page.locator(".reply").count()
    if settings and not await page.locator("#schema").is_visible():
        await page.locator("summary").press("Enter")
    for name, value in settings.items():
        await page.fill(f"#{name.replace('_', '-')}", str(value))
    await page.fill("#message", message)
    await page.press("#message", "Enter")
    reply = page.locator(".reply").nth(replies)
    await expect(reply).to_have_attribute("aria-busy", "false")
    return reply


async def test_a_chat_streams_grows_the_tree_and_stays_text(page, start_gateway):
    gateway, urls = start_gateway(), []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(gateway.url)
    await expect(page.locator("#advice h2")).to_have_text("Both roles have room")
    for worker in gateway.workers():
        await expect(page.locator(f".stage.{worker['role']} .worker b")).to_have_text(worker["id"])
    nodes = page.get_by_role("treeitem")
    await expect(nodes).to_have_count(0)

    await page.evaluate(WATCH_REPLY)
    reply = await send(page, MARKUP, temperature=0, max_tokens=150)
    body = {"messages": [{"role": "user", "content": MARKUP}], "temperature": 0, "max_tokens": 150}
    expected = gateway.ok("/v1/chat/completions", body | {"cache_salt": "apart"})
    assert (
        await reply.locator(".text").text_content() == expected["choices"][0]["message"]["content"]
    )
    assert await page.evaluate("lengths.size") > 3
    assert await page.locator(".user").text_content() == MARKUP
    await expect(reply.locator(".timeline")).to_contain_text(re.compile("queue.*prefill.*decode"))
    await expect(reply.locator(".timeline")).to_contain_text("cached 0% of")
    await expect(nodes).to_have_count(2)

    reply = await send(page, "Again", schema=json.dumps({"const": MARKUP}))
    assert json.loads(await reply.locator(".text").text_content()) == MARKUP
    await expect(reply.locator(".forced").first).to_be_visible()
    await expect(reply.locator(".timeline")).to_contain_text(re.compile(r"cached [1-9]\d?% of"))
    await expect(page.locator("#transcript :is(img, script, .text b)")).to_have_count(0)
    await expect(page.get_by_role("treeitem", name="2 recent requests")).to_be_visible()
    await expect(page.locator(".chart .figure").first).to_contain_text(re.compile(r"\d m?s"))

    await nodes.first.press("End")
    await expect(page.locator(".node:focus")).to_have_count(1)
    await expect(page.locator("#tree-note")).to_contain_text("Held by")
    assert "onerror" not in await page.locator("#cluster").inner_html()

    gateway.ok("/flush_cache", {})
    await expect(nodes).to_have_count(0)
    assert all(url.startswith(gateway.url) for url in urls)


async def test_the_playground_tints_drafts_stops_and_explains_mistakes(page, start_gateway):
    gateway = start_gateway()
    await page.goto(gateway.url)
    repetitive = {"type": "string", "pattern": "^[ab]{80}$"}
    reply = await send(page, "Hello", schema=json.dumps(repetitive), temperature=0)
    await expect(reply.locator(".drafted").first).to_be_visible()

    await page.fill("#schema", "{")
    await page.fill("#message", "Kept")
    await page.press("#message", "Enter")
    await expect(page.locator("#form-error")).to_contain_text("The schema is not JSON")
    reply = await send(page, "Kept", schema='{"type": "<b>none</b>"}')
    await expect(reply.locator(".error")).to_contain_text("<b>none</b>")
    await expect(page.locator("#message")).to_have_value("Kept")

    await page.fill("#schema", json.dumps({"type": "string", "minLength": 5000}))
    await page.fill("#max-tokens", "1500")
    await page.press("#message", "Enter")
    reply = page.locator(".reply").last
    await expect(reply.locator(".text")).not_to_be_empty()
    await page.keyboard.press("Escape")
    await expect(reply).to_contain_text("Stopped.")
    gateway.wait_until_idle()
    assert gateway.metrics()["kvrelay_requests_total", "cancelled"] == 1


@pytest.mark.slow
async def test_a_key_a_proxy_a_phone_and_a_restart(page, start_gateway, llama, tmp_path):
    """The gateway comes back with a model that has no chat template."""
    gateway = start_gateway(keys=["ann"])
    await page.set_viewport_size({"width": 360, "height": 740})
    async with proxy("/team/llm/", lambda: gateway.url) as url:
        await page.goto(url)
        for key, problem in [("é", "ASCII"), ("bob", "refused"), ("ann", None)]:
            await expect(page.locator("#key")).to_be_focused()
            await page.keyboard.type(f"{key}\n")
            if problem:
                await expect(page.locator("#key-error")).to_contain_text(problem)
        await expect(page.locator("#link")).to_have_text("Live")
        await page.reload()
        await expect(page.locator("#message")).to_be_in_viewport()
        await expect((await send(page, "Hello", max_tokens=4)).locator(".timeline")).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

        async def background():
            return await page.evaluate("getComputedStyle(document.documentElement).background")

        light = await background()
        await page.emulate_media(color_scheme="dark")
        assert await background() != light
        await page.press("#theme", "Enter")
        assert await background() == light

        gateway.kill()
        await expect(page.locator("#advice h2")).to_have_text("The gateway does not answer")
        await expect((await send(page, "Hello")).locator(".error")).to_contain_text("502")

        base = shutil.copytree(llama.folder, tmp_path / "base")
        (base / "chat_template.jinja").unlink()
        gateway = start_gateway(keys=["ann"], model=base)
        await expect(page.locator("#link")).to_have_text("Live")
        await page.click("#clear")
        await expect(page.locator("#hint")).to_contain_text("no chat template")
        reply = await send(page, "The quick", schema='{"const": "brown fox"}', max_tokens=30)
        await expect(reply.locator(".text")).to_have_text('"brown fox"')

        await page.fill("#message", "A draft")
        await page.click("#forget-key")
        await expect(page.locator("#key")).to_be_focused()
        await expect(page.locator("main")).to_be_hidden()
        await page.keyboard.type("ann\n")
        await expect(page.locator("#link")).to_have_text("Live")
        for _ in range(2):
            for field in ("#message", "#schema"):
                await expect(page.locator(field)).to_have_value("")
            await page.reload()


async def test_typed_work_is_kept_and_a_double_click_is_one_action(page, start_gateway):
    await page.goto(start_gateway().url)
    wrapper = json.dumps({"name": "reply", "schema": {"const": "the lazy dog jumps"}})
    reply = await send(page, "Hello", schema=wrapper, system="Be brief")
    await expect(reply.locator(".text")).to_have_text('"the lazy dog jumps"')
    assert "K tokens/s" not in await reply.locator(".timeline").text_content()

    await page.click("#example")
    await page.fill("#message", "A draft")
    await page.reload()
    for field, value in {"#schema": wrapper, "#system": "Be brief", "#message": "A draft"}.items():
        await expect(page.locator(field)).to_have_value(value)
    await expect(page.locator(".reply .text")).to_have_text('"the lazy dog jumps"')
    await expect(page.locator("summary")).to_contain_text("schema on")

    error = (await send(page, "Hello", schema='{"type": "objekt"}')).locator(".error")
    await expect(error).to_contain_text("objekt")
    assert "%json" not in await error.text_content()

    await page.fill("#schema", json.dumps({"type": "string", "minLength": 5000}))
    await page.fill("#max-tokens", "1500")
    await page.dblclick("#send")
    await expect(page.locator(".reply .text").last).not_to_be_empty()
    await page.fill("#message", "Half typed")
    await expect(page.locator("#send")).to_have_text("Stop")
    await page.dblclick("#send", delay=100)
    await expect(page.locator(".reply").last).to_contain_text("Stopped.")
    await expect(page.locator("#message")).to_have_value("Half typed")


async def test_figures_go_blank_once_their_window_has_passed(page, start_gateway):
    gateway = start_gateway()
    gateway.complete("Hello", 5)
    await page.goto(gateway.url)
    figures = page.locator(".chart .figure")
    await expect(figures.first).to_contain_text(re.compile(r"\d m?s.*last 10 s"))

    async def a_minute_later(route):
        feed = await (await route.fetch()).json()
        await route.fulfill(json=feed | {"history": feed["history"] + [{"seconds": 1}] * 60})

    await page.route("**/v1/dashboard", a_minute_later)
    await expect(figures.locator("span")).to_have_text(["\N{EN DASH}"] * 4)
    await expect(page.locator("#charts")).not_to_contain_text("reused")
    await page.unroute_all(behavior="ignoreErrors")


async def test_the_short_role_is_named_and_so_are_lost_workers(page, llama):
    defaults = {"LOCAL_PREFILL_TOKENS": 128, "MAX_STEP_TOKENS": 512}
    with Cluster(llama.folder, **defaults) as cluster:
        gateway, prefill = cluster.gateway(), cluster.prefill()
        decode = cluster.decode(fault="computes_prompts_slowly")
        gateway.wait_to_see(prefill, decode)
        await page.goto(gateway.url)
        banner, events = page.locator("#advice h2"), page.locator("#events li")
        flags = "--requests", 48, "--concurrency", 48, "--output-tokens", 4, "--vocab-size", 400
        cluster.services.append(bench := Service(["bench", "--url", gateway.url, *flags], None, {}))
        await expect(banner).to_have_text("Add a decode worker")
        assert gateway.metrics()["kvrelay_queued_prompt_tokens"] == 0
        await asyncio.to_thread(bench.kill)

        prefill.kill()
        await expect(banner).to_contain_text(f"{prefill.id} was lost")
        successor = cluster.prefill()
        await expect(events.first).to_contain_text(f"restarted in place of {prefill.id}")
        assert await asyncio.to_thread(successor.stop) == 0
        await expect(banner).to_have_text(f"{successor.id} has drained and left")
        await expect(events).to_contain_text(["left", "is draining", "restarted", "was lost"])
