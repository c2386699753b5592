import contextlib
import shutil

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def opened(file, width=1200):
    """Yield the page once its plots are drawn. It must ask for nothing but itself, and report no error."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page, trouble = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
        page.on(
            "request",
            lambda request: request.url.startswith(("data:", "blob:", file.as_uri())) or trouble.append(request.url),
        )
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.goto(file.as_uri(), timeout=120_000)
        page.wait_for_selector("body.drawn", timeout=120_000)
        yield page
        browser.close()
    assert not trouble, trouble
