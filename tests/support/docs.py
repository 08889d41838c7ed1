"""The docs' examples, for tests to run."""

import re

from tests.support.models import ROOT


def blocks(page, language="python"):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(code, replacing=None, **names):
    """Runs an example with `names` defined, and gives all names."""
    for old, new in (replacing or {}).items():
        assert old in code
        code = code.replace(old, new)
    exec(code, names)
    return names
