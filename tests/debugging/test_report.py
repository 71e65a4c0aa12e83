import html
import json
import os
import re
import subprocess
from html.parser import HTMLParser

import pytest

import eightfold as ef
from eightfold.quanters import AUTO, FixedRange
from tests.debugging.cases import IMAGES, chain, debugged, planted
from tests.support import run, sqnr
from tests.support.packages import need_program

ODD_NAME = '</script><img src=x onerror="document.title=1">{{ 7*7 }}&amp;\x1b[31m'
SHOWN_NAME = ODD_NAME.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def debugger():
    model, config = chain(), ef.QuantConfig()
    model.graph.node[2].name = ODD_NAME
    config.add_layer_config(ODD_NAME, FixedRange(0, 0.5), AUTO)
    return debugged(model, config=config)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_is_one_offline_file_with_the_verdict_first(debugger, tmp_path):
    debugger.save_report(tmp_path / "réport 1.html")
    text = (tmp_path / "réport 1.html").read_text("utf-8")
    links = [v for _, given in Page(text).tags for k, v in given.items() if k in ("src", "href")]
    assert links and all(link.startswith("#") for link in links)
    assert not re.search(r"https?:|url\(|@import", text)
    order = ["One layer hurts", "Output SQNR", "Error along", 'id="layers"', 'id="config"']
    assert sorted(order, key=text.index) == order


def test_names_stay_text(debugger):
    page = Page(debugger.report())
    tags = [tag for tag, _ in page.tags]
    assert "img" not in tags and tags.count("script") == 1
    assert SHOWN_NAME in page.texts


def test_the_config_in_the_report_mends_the_model(tmp_path):
    report = debugged(quantized_model=planted("c2", activation=FixedRange(0, 0.5))).report()
    config = html.unescape(re.search(r'<pre id="config">(.*?)</pre>', report, re.S)[1])
    (tmp_path / "config.toml").write_text(config)
    mended = ef.quantize(chain(), IMAGES, config=tmp_path / "config.toml")
    assert sqnr(run(chain(), IMAGES), run(mended, IMAGES)) > 30


def test_a_notebook_shows_it_in_a_frame_of_its_own(debugger):
    ((tag, attributes),) = Page(debugger._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", debugger.report())
    assert ef.QuantizationDebugger(chain(), IMAGES)._repr_html_() is None


def test_dead_layers_are_drawn():
    assert "Healthy" in debugged(data=IMAGES * 0).report()


STEPS = """
const names = () => [...table.tBodies].filter((x) => x.offsetHeight).map((x) => x.querySelector(".name").textContent);
const press = (label) => [...table.querySelectorAll("button")].find((x) => x.textContent == label).click();
const seen = {ranked: names()};
press("Layer"); seen.byDepth = names();
press("Weights"); press("Weights"); seen.byWeights = names();
filter.value = "GEMM"; filter.dispatchEvent(new Event("input")); seen.filtered = names();
seen.count = document.getElementById("count").textContent;
document.querySelector('[data-position="1"]').dispatchEvent(new Event("click"));
seen.detail = document.querySelector("#layer-1 .detail").innerText;
seen.overflows = document.documentElement.scrollWidth > innerWidth;
seen.title = document.title;
document.body.textContent = JSON.stringify(seen);
"""  # noqa: E501


@pytest.mark.extras
def test_sorting_and_filtering_in_chromium(debugger, tmp_path):
    chromium = need_program("chromium")
    page = tmp_path / "report.html"
    page.write_text(
        debugger.report().replace("</body>", f"<script>{STEPS}</script></body>"), "utf-8"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=500,900 --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))
    statistics = {
        name.replace(ODD_NAME, SHOWN_NAME): x for name, x in debugger.layer_statistics.items()
    }
    assert seen["ranked"][0] == SHOWN_NAME
    assert seen["byDepth"] == list(statistics)
    assert seen["byWeights"] == sorted(
        statistics, key=lambda x: -statistics[x].get("weight_sqnr", 0)
    )
    assert (seen["filtered"], seen["count"]) == (["head"], "1 of 5 layers")
    assert "too narrow" in seen["detail"]
    assert (seen["overflows"], seen["title"]) == (False, "Quantization report")
