"""Every command of the manual runs as it is written, in one folder, with public data under the names that it uses.

Left out are blocks that say that they need a cluster, `make`, and the pages that have a test of their own.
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

from tests.support import hf, s3
from tests.support.launch import ROOT, launch
from tests.support.programs import json_lines
from tests.test_docs import run_without_trainer

pytestmark = pytest.mark.long

# A page uses what those before it leave.
PAGES = [
    *("downloads", "tutorial", "pretraining", "finetuning", "data", "predicting", "exporting", "checkpoints"),
    *("interface", "from-glm", "precision", "scaling", "buckets", "rescue", "llama", "scripts", "generation"),
    *("support", "gpus", "../README", "adapters", "results"),
]
TESTED_ELSEWHERE = ["transformers", "performance", "architecture", "glossary"]


def blocks_of(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("manual")
    data = shared / "data"
    with chdir(folder):
        for name in ("scripts", "config_tasks", "tests", "finetune_gpt2.py"):
            Path(name).symlink_to(ROOT / name)
        Path("data").mkdir()
        shutil.make_archive("CB", "zip", data / "superglue", "CB")
        links = {
            "data/COPA": "superglue/COPA",
            "data/RTE": "superglue/RTE",
            "data/news_text_document.bin": "megatron/ag_news_text_document.bin",
            "data/news_text_document.idx": "megatron/ag_news_text_document.idx",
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
        beginning, *_, saves_theirs = (code for language, code in blocks_of("transformers") if language == "python")
        hf.save_bert()
        launch(run_without_trainer, 2, beginning + saves_theirs).succeeded()
    return folder


def test_every_page_is_listed():
    assert {path.stem for path in ROOT.glob("docs/*.md")} == {*PAGES, *TESTED_ELSEWHERE} - {"../README"}


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_run(page, folder, moto_port):
    s3.new_client(moto_port).create_bucket(Bucket="my-bucket")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{moto_port}",
        "HF_MODULES_CACHE": str(folder / "modules"),
    }
    for language, code in blocks_of(page):
        if re.search(r"^#.* a cluster|^make ", code, re.M):
            continue
        started = time.monotonic()
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3600)
        print(f"\n{code}{done.stdout}{done.stderr}[{time.monotonic() - started:.0f} s]")
        assert done.returncode == 0, code
