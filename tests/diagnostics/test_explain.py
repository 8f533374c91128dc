"""The page, in a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright
from system_tools import require_tool
from torch_mlir import ir

from stepwell.cli.reports import explain
from stepwell.diagnostics.explain.copies import kernel_copies
from stepwell.ir.mlir.context import building

HOSTILE = "</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"
MODEL = f"""
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        y = torch.nn.functional.linear(x, self.weight, self.bias)  # {HOSTILE}
        y = y.relu()
        y = y.softmax(-1).index_fill(0, x[:1, 0].long() * 0, 2).cumsum(0)
        y = torch.while_loop(lambda y: y.sum() < 1e4, lambda y: (y @ y + 1,), (y,))[0] + y
        return self.last(y)

def whole():
    model = Net(40, 33)
    model.last = torch.sin
    return model.requires_grad_(False), (torch.randn(33, 40),)

def partial():
    return torch.nn.Sequential(torch.nn.Linear(5, 5), Inverse(), torch.nn.Tanh()), (torch.randn(5, 5),)

class Inverse(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)
"""


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    browser = require_tool("chromium", "chromium-browser", "google-chrome")
    folder, troubles = tmp_path_factory.mktemp("explain"), []
    (script := folder / "<b>net.py").write_text(MODEL)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda request: request.url.endswith(".html") or troubles.append(request))

        def show(function):
            explain(f"{script}:{function}", output=folder / f"{function}.html", threads=1)
            page.goto((folder / f"{function}.html").as_uri())
            return page

        yield show
    assert not troubles


def test_a_source_line_leads_to_its_kernel_at_every_stage(show):
    page = show("whole")
    expect(page.locator("h1")).to_have_text("<b>net.py:whole")
    page.locator("#launches tr[data-launch]").first.click()
    expect(page.locator("#source .marked")).to_contain_text([HOSTILE, "y.relu()"])
    expect(page.locator("#source")).to_contain_text("aten.relu")
    expect(page.locator("#source")).to_contain_text("while they are in registers")
    assert page.locator("img, b").count() == 0
    stages = {"input": "torch.aten.relu", "linalg": "linalg.generic", "vector": "vector.", "llvm-ir": "define void"}
    for stage, text in stages.items():
        page.get_by_role("button", name=stage, exact=True).click()
        expect(page.locator("#listing")).to_contain_text(text)
    assert page.get_by_role("button").count() == 8
    page.locator("#launches tr[data-launch]").last.click()
    page.locator("rect[data-launch='0']").click()
    expect(page.locator("tr.chosen")).to_have_attribute("data-launch", "0")
    expect(page.locator("#fallbacks")).to_contain_text("calls the C library for sin")
    expect(page.locator("#copies")).to_contain_text("A loop changes its values in place")


def test_what_runs_in_pytorch_is_named(show):
    page = show("partial")
    expect(page.locator("#fallbacks")).to_contain_text("linalg_inv")
    expect(page.locator("#launches code")).to_contain_text(["1/contraction", "2/elementwise"])


def test_a_copy_for_a_conflict_is_explained():
    text = """func.func @f(%x: tensor<4xf32>, %v: f32, %i: index) -> (tensor<4xf32>, f32) {
      %y = tensor.insert %v into %x[%i] : tensor<4xf32> loc("net.py":7:0)
      %old = tensor.extract %x[%i] : tensor<4xf32>
      return %y, %old : tensor<4xf32>, f32 }"""
    with building():
        (copy,) = kernel_copies("f", ir.Module.parse(text))
    assert (copy.type, copy.source) == ("memref<4xf32>", "net.py:7")
    assert copy.why.startswith("`tensor.insert` writes to a tensor whose old contents are read later")
