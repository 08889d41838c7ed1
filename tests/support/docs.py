"""The docs' examples, for tests to run."""

import re
from textwrap import dedent

from tests.support.models import ROOT

ADDRESS = "127.0.0.1:50051"
PAGES = [
    "../README.md",
    *sorted(str(p.relative_to(ROOT / "docs")) for p in ROOT.glob("docs/**/*.md")),
]


def fences(page):
    """Each fenced block's language and text."""
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(r"^( *)```(.*?)\n(.*?)^\1```$", text, re.MULTILINE | re.DOTALL)
    return [(language, dedent(code)) for _, language, code in found]


def blocks(page, language="python"):
    return [code for written, code in fences(page) if written == language]


def run(code, replacing=None, **names):
    """Runs an example with `names` defined, and gives all names."""
    for old, new in (replacing or {}).items():
        assert old in code
        code = code.replace(old, new)
    exec(code, names)
    return names
