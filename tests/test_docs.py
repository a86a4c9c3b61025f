"""The manual's examples and links."""

import os
import re
import shlex
from pathlib import Path

import commands
from mastercopy.live import zero
from tests.support import hf
from tests.support.launch import ROOT, launch


def _run_python(code):
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
    exec(code, {"BASE": "base", "dataset": hf.ROWS})


def run_without_trainer(code):
    zero.import_deepspeed()  # spares the test DeepSpeed's minutes of compiling
    _run_python(code)


def test_the_library_page_runs(capsys):
    hf.save_bert()
    (_, beginning), *blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)
    assert len(blocks) == 11
    for language, code in blocks:
        if language == "python":
            launch(_run_python if "Trainer(" in code else run_without_trainer, 2, beginning + code).succeeded()
            continue
        for line in code.splitlines():
            command, _, printed = line.replace("$BASE", "base").partition("# ")
            commands.main(shlex.split(command)[1:])
            assert printed in capsys.readouterr().out, line


def test_the_architecture_page_names_files_and_definitions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    source = "".join(path.read_text() for path in ROOT.glob("[!.]*/**/*.py") if path != Path(__file__))
    source += "".join(path.read_text() for path in ROOT.glob("*.py"))
    for name in re.findall(r"`([\w./]+)`", page):
        if "/" in name:
            assert (ROOT / name).exists() or name == "mastercopy/trainer/" or name.startswith(".."), name
        elif not name.endswith(".py"):
            assert all(re.search(rf"\b{part}\b", source) for part in name.split(".")), name


def test_the_manual_stays_short():
    pages = list(ROOT.glob("docs/*.md"))
    assert len(pages) == 13
    assert sum(len(page.read_text().split()) for page in pages) < 20_000


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = Path(page.parent, target) if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
