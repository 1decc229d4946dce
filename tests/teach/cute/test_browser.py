"""A lesson in real JupyterLab and real Chromium: run it, then hover, click and edit."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[3]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
PATIENCE = 240_000  # Milliseconds: a cold run of the lesson compiles several cells.


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """JupyterLab on loopback, serving a copy of the chapter whose outputs have been cleared."""
    home = tmp_path_factory.mktemp("lab")
    chapter = shutil.copytree(ROOT / "course" / "02_cute_concepts", home / "chapter")
    for path in chapter.glob("*.ipynb"):
        notebook = nbformat.read(path, 4)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs, cell.execution_count = [], None
        nbformat.write(notebook, path)
    settings = home / "settings" / "@jupyterlab" / "notebook-extension"
    settings.mkdir(parents=True)
    # Cells out of view must be in the page too.
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    notices = settings.with_name("apputils-extension")
    notices.mkdir()
    (notices / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    token = secrets.token_hex()
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
        "FA_KERNELS_SCORES": str(home / "scores"),
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--ServerApp.ip=127.0.0.1",
        "--ServerApp.port=0",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        f"--LabApp.extra_labextensions_path={ROOT / 'fa_kernels' / 'teach' / 'lab'}",
    ]
    with (home / "log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=chapter, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not (pages := list(home.glob("runtime/jpserver-*-open.html"))):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.5)
        info = json.loads(Path(str(pages[0]).replace("-open.html", ".json")).read_text())
        yield f"http://127.0.0.1:{info['port']}/lab/tree/{{}}?reset&token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium on PATH: apt-get install chromium"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        page.set_default_timeout(PATIENCE)
        yield page
        browser.close()


def run_lesson(page, url, cells):
    """Run a lesson's first `cells` code cells, or all. The result collects widgets' messages."""
    sent = []

    def listen(socket):
        socket.on(
            "framesent", lambda frame: sent.append(frame) if b"comm_msg" in raw(frame) else None
        )

    def raw(frame):
        return frame.encode() if isinstance(frame, str) else frame

    page.on("websocket", listen)
    page.goto(url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    if cells is None:
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    else:
        page.locator(".jp-CodeCell .jp-InputPrompt").nth(cells).click()
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-above')")
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
    return sent


def point_at(page, explorer, table, row, column):
    """Move the mouse to a cell, found from its table's printed row and column numbers."""
    explorer.scroll_into_view_if_needed()
    x, y = explorer.evaluate(
        """(root, [table, row, column]) => {
          const texts = [...root.querySelectorAll("svg text")];
          const headings = texts.slice(texts.findIndex((text) => text.textContent == table));
          const find = (number, isRow) => headings.find((text) => text.textContent == number
            && (text.getAttribute("text-anchor") == "end") == isRow).getBoundingClientRect();
          const [across, down] = [find(String(column), false), find(String(row), true)];
          return [across.x + across.width / 2, down.y + down.height / 2];
        }""",
        [table, row, column],
    )
    page.mouse.move(x, y)
    return x, y


def test_a_whole_lesson_runs_and_its_layout_can_be_hovered_and_edited(lab, page):
    from playwright.sync_api import expect

    sent = run_lesson(page, lab.format("01_layout.ipynb"), None)
    expect(page.locator(".jp-OutputArea").get_by_text("Not yet: layout_transpose")).to_be_visible()
    languages = page.evaluate(
        """[...jupyterapp.shell.currentWidget.content.model.cells]
             .filter((cell) => cell.sharedModel.source.startsWith("%%cuda"))
             .map((cell) => cell.mimeType)"""
    )
    assert set(languages) == {"text/x-c++src"}
    explorer = page.locator(".cute-explorer")
    offsets = "offset of each coordinate"

    expect(explorer.locator("svg")).to_be_visible()
    sent.clear()
    point_at(page, explorer, offsets, 2, 3)
    expect(explorer.locator(".tip")).to_have_text("(2,3) → 2·8 + 3·1 = 19")
    expect(explorer.locator(".hovered")).to_have_count(2)  # The cell, and its place in memory.
    assert sent == []

    explorer.locator(".editor").fill("(4,8):(8,<b>)")
    expect(explorer.locator(".error")).to_contain_text("(4,8):(8,<b>)")
    expect(explorer.locator(".error")).to_contain_text("^ expected a number")
    explorer.locator(".editor").fill(" (_4, _8) : (_1, _5)")
    expect(explorer.locator(".error")).to_be_hidden()
    expect(explorer.locator("svg")).to_contain_text("(4,8):(1,5)")
    point_at(page, explorer, offsets, 2, 3)
    expect(explorer.locator(".tip")).to_have_text("(2,3) → 2·1 + 3·5 = 17")
    assert sent, "an edit does go to the kernel, so the listener works"


def test_a_click_lights_a_threads_cells_in_a_b_and_c(lab, page):
    from playwright.sync_api import expect

    sent = run_lesson(page, lab.format("07_tiled_mma.ipynb"), 3)
    explorer = page.locator(".cute-explorer")
    expect(explorer.locator("svg")).to_be_visible()
    expect(explorer.locator(".editor")).to_be_hidden()
    sent.clear()

    spot = point_at(page, explorer, "C (M, N)", 9, 2)
    expect(explorer.locator(".tip")).to_have_text("C (M, N) at (9,2): thread 5, value 2")
    page.mouse.click(*spot)
    expect(explorer.locator(".lit")).to_have_count(8 + 4 + 4)
    expect(explorer.locator(".selection")).to_contain_text("B (N, K): (1,2) (1,3) (1,10) (1,11)")
    page.mouse.click(*spot)
    expect(explorer.locator(".lit")).to_have_count(0)
    explorer.locator(".picker").fill("31")
    expect(explorer.locator(".selection")).to_contain_text("C (M, N): (7,6) (7,7) (15,6) (15,7)")
    assert sent == []
