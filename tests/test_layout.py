import pydoc
import subprocess
import sys

from lungbook.utils.files import PACKAGE


def test_every_public_name_is_in_the_reference():
    import lungbook

    reference = "".join(page.read_text("utf-8") for page in PACKAGE.parent.glob("book/api_*.md"))
    for name in lungbook.__all__:
        assert getattr(lungbook, name).__doc__
        assert f":: lungbook.{name}" in reference


def test_public_signatures_show_no_expanded_type_alias():
    import lungbook

    for name in lungbook.__all__:
        text = pydoc.render_doc(getattr(lungbook, name))
        assert "_SupportsArray" not in text, name


def test_documented_submodules_need_no_import():
    code = "import lungbook; assert lungbook.metrics.auc([0, 1], [0.2, 0.9]) == 1"
    subprocess.run([sys.executable, "-c", code], check=True)
