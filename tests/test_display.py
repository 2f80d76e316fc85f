import altair as alt
import pandas as pd
import pytest

from gpunb import charts, display


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (1.2e-5, "s", "12.0 µs"),
        (9.997e-4, "s", "1.00 ms"),
        (4e3, "s", "4,000 s"),
        (3.35e12, "B/s", "3.35 TB/s"),
    ],
)
def test_quantity(value, unit, text):
    assert display.quantity(value, unit) == text


def test_markdown_text_is_inert():
    assert not set(display.markdown_text("<b>*a*</b>\n[x](y) `$z$` |")) & set("<>*[]`$|\n")


@pytest.mark.parametrize("can_draw", [False, True])
def test_a_chart_is_bundled_in_the_theme(monkeypatch, can_draw):
    if can_draw:
        pytest.importorskip("vl_convert")
    monkeypatch.setattr(charts, "can_draw", lambda: can_draw)
    chart = (
        alt.Chart(pd.DataFrame({"x": [1]})).mark_point().encode(x="x").configure_axis(grid=False)
    )
    data, _ = charts.mime_bundle(chart)
    assert data[charts.VEGA_LITE]["config"]["axis"] == charts.THEME["axis"] | {"grid": False}
    assert "grid" not in charts.THEME["axis"]
    assert data.get(charts.PNG, "").startswith("iVBOR") == can_draw


def test_a_chart_has_no_limit_on_rows():
    chart = alt.Chart(pd.DataFrame({"x": range(6000)})).mark_tick().encode(x="x")
    (rows,) = charts.specification(chart)["datasets"].values()
    assert len(rows) == 6000


def test_github_finds_no_mention_link_or_emoji():
    text = display.markdown_text("@someone #12 https://a.b www.a.b :tada: snake_case")
    assert (text.count("&#8288;"), text[-10:]) == (5, "snake_case")
