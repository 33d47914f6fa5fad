"""The HTML report in a real browser."""

import shutil

import pytest

from tests.conftest import ROOT, command, python

MARKUP = "<img src=x onerror=alert(1)></pre><b>"
TESTS = f"""
import pytest, torch
from scratchnet import ops
from scratchnet_conformance import check_op, check_training
from tests.deep_models import recipe, torchs_loop

@pytest.mark.parametrize("name", [{MARKUP!r}])
def test_faulty(name):
    check_op(ops.relu, lambda g, cache: g, like="relu")

def test_layers():
    given = recipe("mlp", steps=1)
    given["like"].add_module({MARKUP!r}, torch.nn.Linear(10, 10))
    check_training(torchs_loop(given, ("9", "backward", 0.1)), **given)
"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "test_mine.py").write_text(TESTS)
    python(
        "-m", "pytest", "--scratchnet-report=fault.html", cwd=folder, env={"PYTHONPATH": str(ROOT)}
    )
    command(
        "verify",
        "xor",
        "--profile",
        "quick",
        "--dtype",
        "float64",
        "--report",
        folder / "verify.html",
    )
    command("compare", "ball", "--epochs", 30, "--report", folder / "compare.html")
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def test_pages(browser, pages):
    for name, verdict in (("fault", "fault"), ("verify", "pass"), ("compare", "pass")):
        for width in (1280, 360):
            page, fetched = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda request, fetched=fetched: fetched.append(request.url))
            page.goto((pages / f"{name}.html").as_uri())
            assert page.inner_text("#verdict") == verdict
            assert len(fetched) == 1
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#matrix tr").count() > 1 and "torch" in page.inner_text("dl")
            if verdict == "pass":
                assert page.locator("polyline").first.bounding_box()["width"] > 200
            else:
                assert (
                    MARKUP in page.inner_text(".failure h3") and not page.locator("img, b").count()
                )
                bars = [page.locator(f".layers .{kind}").count() for kind in ("wrong", "within")]
                assert bars == [6, 8]
                assert page.locator(".map .wrong").first.is_visible()
