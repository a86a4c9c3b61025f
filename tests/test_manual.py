"""Every command of the manual runs as it is written, in one folder, with public data under the names that it uses.

Left out are blocks that say that they need a cluster, `make`, `pip`, and the benchmarks and the library's page,
which have tests of their own.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support import s3
from tests.support.launch import ROOT
from tests.support.programs import json_lines

pytestmark = pytest.mark.long

# A page uses what those before it leave.
PAGES = [
    *("tutorial", "pretraining", "data", "finetuning", "using", "checkpoints", "reference", "from-glm", "gpus"),
    *("models", "architecture", "results"),
]
TESTED_ELSEWHERE = ["library"]


def blocks_of(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("manual")
    data = shared / "data"
    with chdir(folder):
        for name in ("scripts", "config_tasks", "tests", "examples"):
            Path(name).symlink_to(ROOT / name)
        Path("data").mkdir()
        shutil.make_archive("CB", "zip", data / "superglue", "CB")
        links = {
            "data/COPA": "superglue/COPA",
            "data/stsb": "stsb",
            "data/banking77": "banking77",
            "data/RTE": "superglue/RTE",
            "data/news_text_document.bin": "megatron/ag_news_text_document.bin",
            "data/news_text_document.idx": "megatron/ag_news_text_document.idx",
            "alpaca_en.json": "chat/alpaca_en.json",
            "corpus.txt": "wikitext/wiki.test.raw",
            "wiki.test.raw": "wikitext/wiki.test.raw",
            "wiki.test.tokens": "wikitext/wiki.test.tokens",
            "wiki.valid.tokens": "wikitext/wiki.valid.tokens",
            "lambada_test.jsonl": "lambada/lambada_test.jsonl",
        }
        for name, target in links.items():
            Path(name).symlink_to(data / target)
        Path("summaries").mkdir()
        rows = json_lines(data / "scitldr/dev.jsonl")
        for split, own in (("train", rows[:16]), ("val", rows[16:20])):
            for side in ("source", "target"):
                texts = (" ".join(" ".join(row[side]).split()) for row in own)
                Path(f"summaries/{split}.{side}").write_text("\n".join(texts))
    return folder


def run_blocks(page, folder, **variables):
    """Run a page's blocks in `folder`, and return their standard output."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "HF_MODULES_CACHE": str(folder / "modules"),
        **variables,
    }
    printed = ""
    for language, code in blocks_of(page):
        if re.search(r"^#.* a cluster|^make |^pip |^python -m benchmarks ", code, re.M):
            continue
        started = time.monotonic()
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3600)
        print(f"\n{code}{done.stdout}{done.stderr}[{time.monotonic() - started:.0f} s]")
        assert done.returncode == 0, code
        printed += done.stdout
    return printed


def test_every_page_is_listed():
    assert {path.stem for path in ROOT.glob("docs/*.md")} == {*PAGES, *TESTED_ELSEWHERE}


def test_the_readme_runs_with_only_the_clones_example(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = run_blocks("README.md", tmp_path)
    assert "Where is my package?,shipping," in printed
    assert "You charged my card too much.,billing," in printed
    assert "'label': 'shipping'" in printed


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_run(page, folder, moto_port):
    s3.new_client(moto_port).create_bucket(Bucket="my-bucket")
    run_blocks(f"docs/{page}.md", folder, AWS_ENDPOINT_URL=f"http://127.0.0.1:{moto_port}")
