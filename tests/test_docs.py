"""Every Python example in the docs runs, and every link between them leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from server.serving import Server
from tiny_chat import save_tiny_chat_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(
        code,
        id=f"{page.stem}-{index}",
        marks=pytest.mark.hub if re.search("Smol|MiniLM", code) else (),
    )
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


@pytest.fixture(scope="module")
def served():
    with Server("HuggingFaceTB/SmolLM2-135M-Instruct", "--num-gpu-blocks-override=64") as server:
        yield server.ready()


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, request, tmp_path):
    if ":8000" in code:
        code = re.sub(r"[\w.]+:8000", f"127.0.0.1:{request.getfixturevalue('served').port}", code)
    if "70B" in code:
        small = f'"{save_tiny_chat_model(tmp_path)}", device="cpu"'
        code = code.replace('"meta-llama/Llama-3.3-70B-Instruct"', small).replace("=4)", "=2)")
    code = code.replace("[:16384]", "[:256]")  # the tokens of a measurement
    code = code.replace("step in range(8)", "step in range(1)").replace("n=16", "n=2")  # training
    code = f"import gc; gc.set_threshold(50_000)\n{code}"  # for quicker imports
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert bool(result.stdout.strip()) == ("print(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
            assert anchor in slugs, f"{path}#{anchor}"
