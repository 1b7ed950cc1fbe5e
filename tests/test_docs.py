"""The manual's examples run, and what it names exists."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fullmatch_jax import config

ROOT = Path(__file__).parents[1]
PAGES = {
    p: p.read_text() for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLES = [
    pytest.param(code, id=path.name)
    for path, text in PAGES.items()
    for code in re.findall(r"```python\n(.*?)```", text, re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_settings_and_links_exist(path):
    for name, value in re.findall(r"--config\.([a-z_]+)=([^\s'`]+)", PAGES[path]):
        config.as_config({name: value})
    for page, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[path]):
        text = (path.parent / (page or path.name)).read_text(errors="ignore")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert anchor in [
            "",
            *(h.lower().replace(" ", "-").replace("'", "") for h in headings),
        ]
