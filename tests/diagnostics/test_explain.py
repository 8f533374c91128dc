"""The page, in a real browser."""

import json
import re

import numpy as np
import onnx
import pytest
from mlir_text import forall, match, matmul, script
from onnx import TensorProto, helper, numpy_helper
from playwright.sync_api import expect, sync_playwright
from system_tools import require_tool

from stepwell.cli.reports import explain

HOSTILE = "</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"
MODEL = f"""
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        y = torch.nn.functional.linear(x, self.weight, self.bias)  # {HOSTILE}
        y = y.relu()
        y = y.softmax(-1).index_fill(0, x[:1, 0].long() * 0, 2).cumsum(0)
        y = torch.while_loop(lambda y: y.sum() < 1e4, lambda y: (y @ y + 1,), (y,))[0] + y
        return self.last(y)

def whole():
    model = Net(40, 33)
    model.last = torch.atan
    return model.requires_grad_(False), (torch.randn(33, 40),)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(48, 48)

    def finish(self, x):
        return nn.functional.layer_norm(x, (48,))

    def forward(self, x):
        return self.finish(self.linear(self.linear(x)))

def blocks():
    model = nn.Sequential()
    model.body = nn.Sequential(Block(), Block())
    model.a_head_whose_name_is_far_too_long_for_a_column_of_any_table_on_a_narrow_screen = nn.Linear(48, 7)
    return model, (torch.randn(33, 48),)

def partial():
    return nn.Sequential(nn.Linear(5, 5), Exponential(), nn.Tanh()), (torch.randn(5, 5),)

class Exponential(nn.Module):
    def forward(self, x):
        return torch.linalg.matrix_exp(x)

def branches_in_python():
    return (lambda x: x.exp() if x.sum() > 0 else x), (torch.ones(5),)

def branches():
    return (lambda x: torch.cond(x.sum() < 0, lambda x: x @ x, lambda x: x.exp(), (x,))), (torch.ones(99, 99),)

def halves():
    return (lambda x: (x @ x).softmax(0)), (torch.ones(32, 32).half(),)
"""
STAGES = ["input", "linalg", "kernels", "tiles", "vector", "buffers", "llvm-dialect", "llvm-ir", "asm"]


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """Open the page of a function in `MODEL`, or of a file, at an address. Each page is written once."""
    browser = require_tool("chromium", "chromium-browser", "google-chrome")
    folder, troubles, written = tmp_path_factory.mktemp("explain"), [], {}
    (file := folder / "<b>net.py").write_text(MODEL)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda request: request.url.endswith(".html") or troubles.append(request))

        def show(source, address="", **options):
            if (key := (source, *options.items())) not in written:
                written[key] = folder / f"{len(written)}.html"
                named = f"{file}:{source}" if isinstance(source, str) else str(source)
                explain(named, output=written[key], threads=1, **options)
            page.set_viewport_size({"width": 1280, "height": 720})
            page.goto("about:blank")
            page.goto(written[key].as_uri() + address)
            return page

        yield show
    assert not troubles


def row(page, number):
    return page.locator(f"#launches tr[data-launch='{number}']")


def stage(page, name):
    return page.locator("#stages").get_by_role("button", name=name, exact=True)


def column(page, number):
    return page.locator(f"#launches td:nth-child({number})").all_inner_texts()


def expect_chosen(page, number, name):
    expect(page.locator("tr.chosen")).to_have_attribute("data-launch", str(number))
    expect(page.locator("#stages [aria-pressed=true]")).to_have_text(name)


def test_a_source_line_leads_to_its_kernel_at_every_stage(show):
    page = show("whole")
    expect(page.locator("h1")).to_have_text("<b>net.py:whole")
    row(page, 0).click()
    expect(page.locator("#source .marked")).to_contain_text([HOSTILE, "y.relu()"])
    expect(page.locator("#source")).to_contain_text("aten.relu")
    expect(page.locator("#source")).to_contain_text("while they are in registers")
    assert page.locator("img, b").count() == 0
    expect(page.locator("#stages button")).to_have_text(STAGES)
    texts = {"input": "torch.aten.relu", "linalg": "linalg.generic", "tiles": "stepwell.schedule", "vector": "vector."}
    for name, text in (texts | {"llvm-ir": "define void"}).items():
        stage(page, name).click()
        expect(page.locator("#listing")).to_contain_text(text)
        expect(page.locator("#listing")).not_to_contain_text("_untiled")
    page.locator("#launches tr[data-launch]").last.click()
    page.locator("rect[data-launch='0']").click()
    expect_chosen(page, 0, "llvm-ir")
    expect(page.locator("#fallbacks")).to_contain_text("calls the C library for atan")
    expect(page.locator("#copies")).to_contain_text("A loop changes its values in place")


def test_a_link_a_reload_and_back_keep_the_kernel_and_the_stage(show):
    page = show("blocks", "#kernel=contraction_0&stage=linalg")
    row(page, 3).click()
    stage(page, "asm").click()
    address = "#" + page.url.partition("#")[2]
    assert address == "#kernel=contraction_0&launch=3&stage=asm"
    page.reload()
    expect_chosen(page, 3, "asm")
    for move, number, name in [
        (page.go_back, 3, "linalg"),
        (page.go_back, 0, "linalg"),
        (page.go_forward, 3, "linalg"),
    ]:
        move()
        expect_chosen(page, number, name)
    page.goto(page.url.partition("#")[0] + "#kernel=rows_1&stage=vector")  # pasted over the open page
    expect_chosen(page, 2, "vector")
    expect_chosen(show("blocks", address), 3, "asm")
    expect(page.locator("#notice")).to_be_empty()


@pytest.mark.parametrize(
    ("address", "notice"),
    [
        ("#kernel=__proto__", "no kernel “__proto__”"),
        ("#kernel=<b>%", "no kernel “<b>%”"),
        ("#kernel=rows_1&launch=9", "no launch “9”"),
        ("#kernel=rows_1&stage=constructor", "no stage “constructor”"),
        ("#sort=-toString", "no column “-toString”"),
        ("#anything", "names no kernel"),
    ],
)
def test_a_bad_address_is_named_and_the_page_still_works(show, address, notice):
    page = show("blocks", address)
    expect(page.locator("#notice")).to_contain_text(notice)
    expect(page.locator("#listing")).to_contain_text("func.func")
    row(page, 0).click()
    stage(page, "asm").click()
    expect_chosen(page, 0, "asm")
    expect(page.locator("#notice")).to_be_empty()


def test_the_keyboard_reaches_the_stages_without_changing_the_kernel(show):
    page = show("blocks", "#kernel=contraction_0&stage=input")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator("#launches td :focus").count():
            break
    for key in ("ArrowUp", "End", "Home", "ArrowDown", "ArrowDown", "Tab", "Tab"):
        page.keyboard.press(key)
    expect(stage(page, "input")).to_be_focused()
    expect_chosen(page, 2, "input")
    page.keyboard.press("ArrowRight")
    expect(stage(page, "linalg")).to_be_focused()
    expect_chosen(page, 2, "linalg")
    for _ in range(3):
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("th[data-sort=limit]")).to_have_attribute("aria-sort", "ascending")
    expect_chosen(page, 2, "linalg")
    page.go_back()
    page.go_back()  # over all the arrow keys at once
    expect_chosen(page, 0, "input")


def test_a_launch_shows_its_own_layer_and_no_other(show):
    page = show("blocks", "#stage=input")
    assert column(page, 3)[:6] == [f"body.{n}{part}" for n in (0, 1) for part in (".linear", ".linear", "")]
    listings = set()
    for number in (0, 1, 3, 4):  # two calls of each of two layers, all from one line
        row(page, number).click()
        stage(page, "input").click()
        listings.add(text := page.locator("#listing").inner_text())
        assert text.count("torch.aten.addmm") == 1
        stage(page, "linalg").click()
        assert page.locator("#listing").inner_text().count('"reduction"') == 1
    assert len(listings) == 4
    row(page, 5).click()
    expect(page.locator("#source .marked")).to_contain_text(["return nn.functional.layer_norm"])


def test_the_slowest_is_named_and_the_table_sorts(show):
    page = show("blocks")
    slowest = page.locator("tr.slowest").get_attribute("data-launch")
    expect_chosen(page, slowest, "tiles")
    assert "kernel=" in page.url
    expect(page.locator("#time a").first).to_have_attribute("data-launch", slowest)
    expect(page.locator("#memory")).to_contain_text(re.compile(r"kB at the peak:\s+\d+\.\d kB of weights"))
    times = [float(text) for text in column(page, 4)]
    assert times[int(slowest)] == max(times)
    for is_descending in (True, False):
        page.locator("th[data-sort=time] button").click()
        assert [float(text) for text in column(page, 4)] == sorted(times, reverse=is_descending)
    page.locator("th[data-sort=kernel] button").click()
    page.reload()
    assert column(page, 2) == sorted(column(page, 2))
    page.locator("th[data-sort=order] button").click()
    assert [float(text) for text in column(page, 4)] == times


@pytest.mark.parametrize("width", [1920, 1280, 1160, 900, 700, 360])
def test_no_column_is_cut_off(show, width):
    page = show("blocks")
    page.set_viewport_size({"width": width, "height": 720})
    for box in ("html", "#kernels", "#source", "#stages"):
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth"), box


def test_the_schedule_that_ran_is_put_in_words(show, tmp_path):
    (edits := tmp_path / "edits.json").write_text(json.dumps({"contraction_0": {"rows": 3, "passes": 2}}))
    page = show("blocks", "#kernel=contraction_0", schedules=edits)
    for words in ("A tile of 3 rows by", "the depth in 2 passes", "rows=3"):
        expect(page.locator("#source")).to_contain_text(words)
    row(page, 2).click()
    expect(page.locator("#source")).to_contain_text("one row at a time")


def test_what_runs_in_pytorch_is_named_at_the_top(show):
    page = show("partial")
    expect(page.locator("#fallbacks")).to_contain_text("aten.linalg_matrix_exp in layer 1 at <b>net.py:")
    assert page.locator("#fallbacks").bounding_box()["y"] < page.locator("#panes").bounding_box()["y"]
    expect(page.locator("#launches code")).to_contain_text(["1/contraction", "2/elementwise"])
    assert column(page, 3) == ["layer 0", "layer 2"]
    row(page, 1).click()
    page.reload()
    expect_chosen(page, 1, "tiles")


def test_a_branch_in_python_counts_as_falling_back(show):
    expect(show("branches_in_python").locator("#fallbacks")).to_contain_text("torch.compile ends a graph here")


@pytest.mark.parametrize(("source", "words"), [("branches", "It did not run"), ("whole", "It is inside a loop")])
def test_a_product_that_does_not_run_once_has_no_limit(show, source, words):
    page = show(source)
    page.locator("#launches tr", has_text="contraction").last.click()
    expect(page.locator("#source")).to_contain_text(words)
    expect(page.locator("tr.chosen td").last).not_to_contain_text("%")


def test_only_the_cpus_kernels_have_limits_beside_an_accelerator(show):
    page = show("halves", target="npu")
    expect(page.locator("#launches tr", has_text="npu_contraction")).to_contain_text(re.compile(r"\*[^%]*$"))
    expect(page.locator("#launches tr[data-launch]").last).to_contain_text("%")


def test_the_nodes_of_onnx_are_named_and_integers_are_counted_as_such(show, tmp_path):
    nodes = [
        helper.make_node("MatMul", [x, "w"], [y], name=f"/{y}/MatMul") for x, y in (("x", "first"), ("first", "second"))
    ]
    ports = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, (64, 256))] for name in ("x", "second"))
    weights = [numpy_helper.from_array(np.ones((256, 256), np.float32), "w")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "net", *ports, weights)), tmp_path / "net.onnx")
    page = show(tmp_path / "net.onnx", "#stage=input", precision="int8")
    page.locator("#launches tr", has_text="contraction").last.click()
    expect(page.locator("tr.chosen .label")).to_have_text("/second/MatMul")
    expect(page.locator("#source")).to_contain_text("GOP/s")
    assert page.locator("#listing").inner_text().count("onnx.MatMul") == 1


def test_a_kernel_that_a_script_made_has_its_line_and_its_stages(show, tmp_path):
    (tmp_path / "m.mlir").write_text(matmul(13, 17, 5))
    (tmp_path / "tile.mlir").write_text(script(match("linalg.matmul"), forall([4, 0])))
    page = show(tmp_path / "m.mlir", "#kernel=written_0&stage=kernels", transform=tmp_path / "tile.mlir")
    expect(page.locator("#source .marked")).to_contain_text(["linalg.matmul"])
    expect(page.locator("#source")).to_contain_text("It has none, since it runs as it was written.")
    expect(page.locator("#listing")).to_contain_text("scf.forall")
    expect(page.locator("#stages button")).to_have_text(STAGES)
    expect(page.locator("#copies")).to_contain_text("The tensor that it updates is the caller's")


def test_a_hand_written_loop_is_shown_whatever_its_bufferization_needs(show, tmp_path):
    (tmp_path / "m.mlir").write_text("""!t = tensor<4xf32>
    func.func @main(%a: !t, %b: !t) -> !t {
      %r:2 = affine.for %i = 0 to 3 iter_args(%x = %a, %y = %b) -> (!t, !t) {
        %sum = arith.addf %x, %y : !t
        affine.yield %y, %sum : !t, !t
      } {stepwell.as_written}
      return %r#1 : !t
    }""")
    page = show(tmp_path / "m.mlir", "#stage=input")
    assert column(page, 2) == ["written_0"]
    expect(page.locator("#listing")).to_contain_text("affine.for")
    expect(page.locator("#copies")).to_contain_text("`scf.yield`")
