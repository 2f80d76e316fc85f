import base64

import pytest

from gpunb.drawing import recompressed

SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="600" height="300">{}</svg>'


def test_a_recompressed_picture_is_smaller_and_draws_the_same():
    vl_convert = pytest.importorskip("vl_convert")

    def drawn(png):
        link = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        return vl_convert.svg_to_png(SVG.format(f'<image href="{link}"/>'))

    original = vl_convert.svg_to_png(SVG.format('<circle cx="90" cy="90" r="70" fill="teal"/>'))
    smaller = recompressed(original)
    assert len(smaller) < len(original)
    assert drawn(smaller) == drawn(original) != drawn(b"")
