"""Opens reports in headless Chromium, and uses them as a reader would.

Usage: check_report.py BINARY [FOLDER]

It needs the `playwright` package and `chromium` on the PATH. With a folder, the reports and their screenshots stay there.
"""

import html
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, Page, expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/cli/programs"


def settle(page: Page) -> None:
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def picture(page: Page, canvas: str) -> str:
    settle(page)
    return str(page.locator(canvas).evaluate("(canvas) => canvas.toDataURL()"))


def hover(page: Page, canvas: str, x: float, y: float) -> str:
    """The details that show at a point of a canvas."""
    page.locator(canvas).scroll_into_view_if_needed()
    settle(page)
    page.locator(canvas).hover(position={"x": x, "y": y})
    expect(page.locator("#tip")).to_be_visible()
    return str(page.locator("#tip").inner_text())


def check_timeline(page: Page) -> None:
    whole, curve = picture(page, "#slices"), picture(page, "#curve")
    assert "of the step" in hover(page, "#slices", 600, 30)
    assert "free" in hover(page, "#curve", 600, 100)
    page.click("#zoom-in")
    half = page.inner_text("#view")
    assert " from " in half and picture(page, "#slices") != whole and picture(page, "#curve") != curve
    hover(page, "#slices", 600, 30)
    page.mouse.down()
    page.mouse.move(300, 500)
    page.mouse.up()
    moved = page.inner_text("#view")
    assert moved != half and moved.split(" from ")[0] == half.split(" from ")[0]
    page.click("#zoom-reset")
    assert picture(page, "#slices") == whole
    hover(page, "#slices", 600, 30)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#view")).to_contain_text(" from ")
    page.click("#zoom-reset")
    page.fill("#find", "all_gather")
    assert page.inner_text("#found") != "Slices found: 0." and picture(page, "#slices") != whole
    page.fill("#find", "")
    page.click("#theme")
    assert picture(page, "#slices") != whole
    page.click("#theme")


def check_tables(page: Page) -> None:
    rows = page.locator("#causes tbody tr")
    expect(rows).to_have_count(10)
    page.click("#causes .more")
    everything = rows.count()
    page.fill("#causes input", "REDUCE_scatter")
    assert 0 < rows.count() < everything and all("reduce_scatter" in row for row in rows.all_inner_texts())
    page.fill("#causes input", "")
    for descends in (True, False):
        page.click("#causes th:nth-child(4)")
        sent = rows.evaluate_all("(rows) => rows.map((row) => Number(row.cells[3].dataset.v))")
        assert sent == sorted(sent, reverse=descends) and sent[0] != sent[-1]
    line = page.locator("#lines .place").first
    line.click()
    assert set(page.locator("#causes .place").all_inner_texts()) == {line.inner_text()}
    assert page.inner_text("#found") not in ("", "Slices found: 0.")
    page.fill("#find", "")


def check_search(page: Page) -> None:
    check_timeline(page)
    check_tables(page)
    assert page.locator("#plans tbody tr").count() > 1


def check_tiles(page: Page) -> None:
    page.click("#arguments tbody tr:nth-child(3)")
    details = hover(page, "#mesh", 96, 96)
    assert details.split("\n") == ["device 5", "data 1", "model 1", "holds [512:1024, 0:512]", "copies 2"], details


def check_pipeline(page: Page) -> None:
    folded = picture(page, "#slices")
    page.locator("#slices").click(position={"x": 30, "y": 30})
    assert picture(page, "#slices") != folded
    page.fill("#arguments input", "[0:12] mlp")
    page.locator("#arguments tbody tr").first.click()
    assert "parts by region" in page.inner_text("#tile-caption")
    assert "holds [0:" in hover(page, "#mesh", 5, 5)
    expect(page.locator("#memory-region option")).to_have_count(4)


def check_pod(page: Page) -> None:
    assert hover(page, "#mesh", 1, 1).startswith("device 0\n")
    assert "\ntp 3\n" in hover(page, "#mesh", 1, 378)


def check_too_large(page: Page) -> None:
    expect(page.locator(".warning").first).to_contain_text("does not fit")


def check_hosts(page: Page) -> None:
    assert "host memory" in page.inner_text("#tile-caption")


def check_no_links(page: Page) -> None:
    expect(page.locator("#links")).to_contain_text("no links to show")


def check_names(page: Page) -> None:
    assert "</script><img src=d onerror=alert(4)>.mlir" in page.inner_text("h1")
    assert page.inner_text("#chosen") == "arg0 (</script><img src=b onerror=alert(2)>)"
    assert "\"'><!--<script>&amp;" in page.inner_text("#arguments")
    assert "</script><img src=c onerror=alert(3)>.py:7" in hover(page, "#slices", 100, 30)
    assert "<img src=a onerror=alert(1)>" in hover(page, "#mesh", 5, 5)
    page.click("#lines .place")
    expect(page.locator("#causes tbody tr")).to_have_count(1)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def visit(browser: Browser, file: Path, check: Callable[[Page], None], ready: str = "body[data-ready]") -> None:
    """Runs a check on a page, which must log nothing, open no dialog and ask for nothing but itself."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    page.set_default_timeout(20_000)
    events: list[str] = []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.on("request", lambda request: events.append(request.url))
    try:
        page.goto(file.as_uri())
        page.wait_for_selector(ready)
        check(page)
        settle(page)
        if len(sys.argv) > 2:
            page.screenshot(path=file.with_suffix(".png"), full_page=True)
    finally:
        assert events == [file.as_uri()], events
    page.close()
    print(f"ok {file.stem}")


def check_frame(page: Page) -> None:
    frame = page.frame_locator("iframe")
    expect(frame.locator("body[data-ready]")).to_be_visible()
    frame.get_by_role("link", name="Shardings").click()
    expect(frame.locator("#mesh")).to_be_in_viewport()


def main(binary: str, folder: Path) -> None:
    hostile = folder / "</script><img src=d onerror=alert(4)>.mlir"
    hostile.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(PROGRAMS / "hostile.mlir", hostile)
    mlp = PROGRAMS / "mlp.mlir"
    cases: list[tuple[str, Path | str, str, Callable[[Page], None]]] = [
        ("search", ROOT / "examples/qwen3_train.mlir.gz", "--cluster tpu-v5e:8", check_search),
        ("tiles", mlp, "--cluster tpu-v5e:8", check_tiles),
        ("pipeline", "gpt2", "--cluster h100:16 --parallel pp=4,fsdp=2,tp=2 --batch 32 --remat none", check_pipeline),
        ("pod", "llama3.1-70b", "--cluster tpu-v5p:8960 --parallel dp=35,fsdp=64,tp=4 --remat full", check_pod),
        ("too-large", mlp, "--cluster tpu-v5e:8 --memory 1MiB --strategy propagate", check_too_large),
        ("hosts", ROOT / "examples/embedding.mlir", "--cluster tpu-v5e --host-embeddings", check_hosts),
        ("ideal", mlp, "", check_no_links),
        ("nothing", PROGRAMS / "identity.mlir", "", check_no_links),
        ("names", hostile, "--cluster tpu-v5e:2 --strategy propagate", check_names),
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, program, options, check in cases:
            file = folder / f"{name}.html"
            command = [binary, "plan", str(program), *options.split(), "--report", str(file)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == (1 if name == "too-large" else 0), done.stderr
            visit(browser, file, check)
        # A notebook shows the page in a frame like this one.
        source, file = html.escape((folder / "tiles.html").read_text("utf-8")), folder / "frame.html"
        frame = f'<iframe sandbox="allow-scripts" width="1000" height="600" srcdoc="{source}"></iframe>'
        file.write_text(f'<!doctype html><meta charset="utf-8">{frame}', "utf-8")
        visit(browser, file, check_frame, ready="iframe")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2] if len(sys.argv) > 2 else scratch).resolve())
