import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from support import metrics, predictions, run_file

ODD_NAMES = ["<script>alert(1)</script>", "$x_1$", "a/b ΔG‡", "=1+1", "能量"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key == "src"]

    def handle_data(self, data):
        self.text += data


def words_in(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter() if element.tag.endswith("text")}


def test_the_page_holds_its_numbers_and_plots(cli, tmp_path):
    cli("run", run_file(tmp_path, train=200, learning_curve=[50, 200], data={"units": {"U0": "kcal/mol"}}))
    page, plots = Page(tmp_path / "run" / "report.html"), tmp_path / "run" / "plots"
    assert f"{metrics(tmp_path / 'run')['test']['U0']['mae']:#.3g}" in page.text
    stems = {"learning-curves", "parity", "values", "coefficients", "pairs", "stages"}
    assert {path.stem for path in plots.glob("*.png")} == stems
    embedded = {base64.b64decode(re.sub("^data:image/svg.xml;base64,", "", source)) for source in page.sources}
    assert embedded == {(plots / f"{stem}.svg").read_bytes() for stem in stems}
    assert {"RMAE", "MAE", "U0", "mu"} <= words_in((plots / "learning-curves.svg").read_bytes())


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_in_every_output(cli, tmp_path):
    rng = np.random.default_rng(0)
    labels = {"a": np.repeat(["<b>x</b>", "-NO2", "007", "NA"], 10), "b": [f"@{i}" for i in range(10)] * 4}
    rows = pd.DataFrame(labels | {name: rng.normal(size=40) for name in ODD_NAMES} | {"constant": 1.0})
    rows.assign(id=[f"=HYPERLINK({i})<blink>" for i in range(40)]).to_csv(tmp_path / "t.csv", index=False)
    settings = {"descriptor": None, "baseline": {"hip": {"rho": "a", "sigma": "b"}}, "split": {"train": 32}}
    cli("run", run_file(tmp_path, data={"source": "t.csv", "properties": None}, **settings))
    output = tmp_path / "run"

    page = Page(output / "report.html")
    assert not {"script", "blink"} & page.tags
    assert all(name in page.text for name in ODD_NAMES)
    assert {"$x_1$", "能量"} <= words_in((output / "plots" / "parity.svg").read_bytes())
    assert {"<b>x</b>", "007", "NA"} <= words_in((output / "plots" / "hip-rankings.svg").read_bytes())
    assert metrics(output)["properties"] == [*ODD_NAMES, "constant"]
    assert predictions(output).constant.tolist() == pytest.approx([1.0] * 8)
    for name in ("predictions.csv", "rho.csv", "sigma.csv"):
        cells = pd.read_csv(output / name, header=None, dtype=str, keep_default_na=False).to_numpy().ravel()
        assert not [cell for cell in cells if re.match(r"[=@]|-[A-Z]", cell)]


def test_the_page_says_when_its_plots_lack_an_added_property(cli, tmp_path):
    cli("run", run_file(tmp_path, train=50, split={"train": 50}))
    ids = re.findall(r"id=(\d+)", (tmp_path / "run" / "training.xyz").read_text())
    pd.DataFrame({"id": ids, "fresh": np.arange(50.0)}).to_csv(tmp_path / "v.csv", index=False)
    cli("add-property", tmp_path / "run", tmp_path / "v.csv")
    text = Page(tmp_path / "run" / "report.html").text
    assert "fresh" in text and "redraws" in text
    cli("report", tmp_path / "run")
    assert "redraws" not in Page(tmp_path / "run" / "report.html").text
    assert "fresh" in words_in((tmp_path / "run" / "plots" / "values.svg").read_bytes())
