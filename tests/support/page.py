"""Opens the page of `spillway html` in headless Chromium, and points at its parts."""

import contextlib

from harness import spillway


def expect(element):
    from playwright import sync_api  # A GPU's machine collects these tests, and needn't have it.

    return sync_api.expect(element)


@contextlib.contextmanager
def opened(browser, folder, *reports):
    """Requires that nothing is said on the console, and that nothing but the page is asked for."""
    spillway(folder, "html", *reports, "-o", "page.html")
    address, said, requests = (folder / "page.html").as_uri(), [], []
    with browser.new_page(viewport={"width": 1200, "height": 2400}) as page:
        page.on("console", lambda message: said.append(message.text))
        page.on("pageerror", said.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
    assert said == [] and requests == [address]


def point_in(element, across, down):
    box = element.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def hover(page, chart, element, across=0.5, down=0.5):
    """Gives the chart's label."""
    page.mouse.move(*point_in(element, across, down), steps=3)
    return page.locator(f"#{chart} .hoverlayer")


def plot_of(page, chart):
    return page.locator(f"#{chart} .nsewdrag")


def frame(page, chart, name):
    return page.locator(f"#{chart} .slice", has_text=name).first.locator("path")
