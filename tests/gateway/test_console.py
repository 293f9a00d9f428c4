"""The console and the API reference in a real browser."""

import shutil
import signal
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from kvferry.gateway.auth.tenants import read_tenants
from tests.support.gateway import format_tool_call, run_gateway_processes, run_scripted_gateway
from tests.support.scripted_worker import run_scripted_cluster
from tests.support.waiting import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
DISABLE_DNS_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
MARKUP = "<img src=x onerror=alert(1)>"
LONG_REPLY = "port bow " * 900

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=CHROMIUM, args=[*OFFLINE_FLAGS, DISABLE_DNS_FLAG]
        )
        expect.set_options(timeout=30_000)
        yield browser
        await browser.close()


@asynccontextmanager
async def open_console(browser, url):
    """Yield the console page. Fail on a script error or a cross-origin request."""
    async with await browser.new_context() as context:
        page, errors, urls = await context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        context.on("request", lambda request: urls.append(request.url))
        await page.goto(url)
        yield page
    assert not errors and all(request_url.startswith(url) for request_url in urls)


def get_text_box(page):
    return page.get_by_role("textbox", name="Message")


async def send_message(page, text):
    await get_text_box(page).fill(text)
    await page.get_by_role("button", name="Send").click()


async def start_long_reply(api, page, question):
    api.queue_replies(LONG_REPLY)
    api.worker.step_s = 0.05
    reply_index = await page.locator(".content").count()
    await send_message(page, question)
    await expect(page.locator(".content").nth(reply_index)).to_contain_text("port bow")


async def test_api_key_tool_loop_and_receipt(browser):
    cluster = {"prefill": 1, "prefill_at": "remote", "max_model_len": 4096}
    async with (
        run_scripted_gateway(cluster=cluster, api_keys=["sesame"]) as api,
        open_console(browser, api.url) as page,
    ):
        await expect(page.get_by_role("status")).to_contain_text("needs an API key")
        await page.get_by_label("API key").fill("sesame")
        await expect(page.locator("#workers")).to_contain_text("prefill-0")

        api.queue_replies(format_tool_call("get_weather", city="Oban"), f"Wet. {MARKUP}")
        await send_message(page, "Is it raining?")
        await expect(page.locator(".call")).to_have_text('get_weather {"city": "Oban"}')
        await expect(get_text_box(page)).to_have_attribute("placeholder", "The result of get_weather")
        await send_message(page, "rain, 9 degrees")
        await expect(page.locator(".content").last).to_have_text(f"Wet. {MARKUP}")
        assert "rain, 9 degrees" in api.last_prompt and "Oban" in api.last_prompt
        await expect(page.locator("#totals dd").first).to_have_text("2")
        await expect(page.locator("#waterfall")).to_contain_text("prefill to decode")
        await expect(page.locator("#figures tr")).to_have_count(13)


async def test_tools_field_and_multiline_message(browser):
    async with run_scripted_gateway() as api, open_console(browser, api.url) as page:
        await page.get_by_text("Tools", exact=True).click()
        for tools, expected_error in [("[{", "Tools is not valid JSON"), ("[null]", "Tools: entry 1")]:
            await page.get_by_label("Tools, as JSON").fill(tools)
            await send_message(page, "And tomorrow?")
            await expect(page.locator("li.error").last).to_contain_text(expected_error)
            await expect(get_text_box(page)).to_have_value("And tomorrow?")

        await page.get_by_label("Tools, as JSON").fill('{"name": "read_tide_table"}')
        await get_text_box(page).fill("")
        await page.keyboard.insert_text("first\n  second")  # Simulates a paste.
        await page.keyboard.press("Shift+Enter")
        await page.keyboard.type("third\n")
        await expect(page.locator(".content")).to_have_text("Aye")
        assert "first\n  second\nthird<|im_end|>" in api.last_prompt and "read_tide_table" in api.last_prompt


async def test_stopped_and_interrupted_replies_remain_in_the_history(browser):
    async with run_scripted_gateway() as api, open_console(browser, api.url) as page:
        await start_long_reply(api, page, "First question")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator(".note")).to_have_text("Stopped.")
        await expect(page.locator("#summary")).to_contain_text("Aborted after")
        first_reply = await page.locator(".content").text_content()

        await start_long_reply(api, page, "Second question")
        await get_text_box(page).fill("Third question")
        await page.keyboard.press("Enter")
        await expect(page.locator(".content").last).to_have_text("Aye")
        await expect(page.locator("#messages .role")).to_have_text(["user", "assistant"] * 3)
        assert f"First question<|im_end|>\n<|im_start|>assistant\n{first_reply}<|im_end|>" in api.last_prompt
        assert "Second question<|im_end|>\n<|im_start|>assistant\nport" in api.last_prompt

        await expect(page.get_by_role("button", name="Send")).to_be_visible()
        api.worker.step_gate.clear()
        await send_message(page, "Fourth question")
        await page.get_by_role("button", name="Stop").click()  # Before the first token.
        await expect(page.locator(".note")).to_have_count(3)
        await expect(page.locator("li.user").last).to_contain_text("Fourth question")


async def test_key_change_clears_the_tenants_data_and_admin_sees_cluster_totals(browser):
    tenants = read_tenants(["key-a", "key-b"], admin_keys=["key-admin"])
    async with run_scripted_gateway(tenants=tenants) as api, open_console(browser, api.url) as page:
        api.worker.rates = {"blocks_total": 100, "blocks_cached": 30}
        await page.get_by_label("API key").fill("key-a")
        await send_message(page, "Secret one")
        await expect(page.locator("#summary")).to_contain_text("Completed")
        await start_long_reply(api, page, "Secret two")

        await page.get_by_label("API key").fill("key-b")
        await wait_until(lambda: api.worker.aborted_ids)
        await expect(page.locator("#totals dd").first).to_have_text("0")
        await expect(page.locator("#scope")).to_have_text("Totals of your tenant")
        await expect(page.locator("#messages li, #waterfall tr, #recent option:not(:empty)")).to_have_count(0)
        await send_message(page, "Ahoy")
        await expect(page.locator(".content")).to_have_text("Aye")
        assert "Secret" not in api.last_prompt
        assert "cluster_totals" not in await api.get("/v1/cluster", headers={"x-api-key": "key-b"})

        await page.get_by_label("API key").fill("key-admin")
        await expect(page.locator("#totals dd").first).to_have_text("3")
        await expect(page.locator("#scope")).to_have_text("Totals of all tenants")
        await expect(page.locator("#workers td:nth-child(n + 6)")).to_have_text(["0", "30", "70"])
        await expect(page.locator("th:has(.swatch)")).to_have_text(["In use", "Cached", "Free"])


async def test_migration_and_token_limit_are_shown(browser):
    async with run_scripted_gateway(cluster={"decode": 2}) as api, open_console(browser, api.url) as page:
        for worker in api.workers:
            worker.step_s = 0.05
        await start_long_reply(api, page, "Ahoy")
        busy_worker, idle_worker = sorted(api.workers, key=lambda worker: not worker.running)
        idle_worker.step_s, idle_worker.chunk = 0, 256
        api.queue_replies(LONG_REPLY * 2)
        await busy_worker.stop()
        await expect(page.locator(".note")).to_contain_text("Reached the token limit")
        await expect(page.locator("#summary")).to_contain_text(f"migrated to {idle_worker.info.id}")
        await expect(page.locator("#waterfall")).to_contain_text("migration")


async def test_unresponsive_gateway_marks_statistics_stale(browser):
    async with (
        run_scripted_cluster(lambda _: [500]) as (info, _),
        run_gateway_processes(1, info) as (gateways, http),
    ):
        async with http.get("/health") as response:
            url = str(response.url.origin())
        async with open_console(browser, url) as page:
            await expect(page.get_by_role("status")).to_have_text("ready")
            gateways[0].send_signal(signal.SIGSTOP)
            await expect(page.get_by_role("status")).to_have_text("Not responding")
            await expect(page.get_by_text("These statistics are stale")).to_be_visible()
            gateways[0].send_signal(signal.SIGCONT)
            await expect(page.get_by_role("status")).to_have_text("ready")
            await expect(page.locator("#stale")).to_be_hidden()


async def test_api_reference_opens_from_the_console_without_a_key(browser):
    async with run_scripted_gateway(api_keys=["sesame"]) as api, open_console(browser, api.url) as page:
        async with page.context.expect_page() as opened:
            await page.get_by_role("link", name="API reference").click()
        reference = await opened.value
        await expect(reference.get_by_role("link", name="ChatCompletionChunk")).to_be_visible()
        row = reference.locator("#ChatCompletionRequest ~ table").first.locator("tr", has_text="temperature")
        await expect(row.locator("td")).to_contain_text(["temperature", "number", "1", "0 to 100"])
