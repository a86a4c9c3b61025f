"""A resume continues the run's own latest state, with the same data, or stops."""

import json
import shutil
from pathlib import Path

import pytest

from mastercopy import MastercopyError
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.store import TRACKER
from mastercopy.storage import manifest as manifests
from tasks.seq2seq.pairs import XSUM_SPLITS
from tests.support import faults
from tests.support.launch import ROOT, launch
from tests.support.programs import (
    NO_DROPOUT,
    QUICK,
    SHAPE,
    assert_same_files,
    finetune,
    logged,
    manifest,
    pretrain,
    run_program,
    write_lines,
)
from training.run_history import latest_checkpoint

RUN = "--train-iters 8 --save-interval 2 --eval-iters 0 --resume"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir() or path.is_symlink())


def resumed_from(folder):
    """The checkpoint that `--resume` would continue."""
    latest = latest_checkpoint(RunFolder(folder), None)
    latest.close()
    return str(latest.location)


def assert_cannot_resume(folder, *words):
    with pytest.raises(MastercopyError) as refusal:
        resumed_from(folder)
    assert [word for word in words if word not in str(refusal.value)] == []


def test_a_copy_under_a_higher_number_is_not_the_latest():
    pretrain(f"{RUN} --exit-interval 4").succeeded()
    shutil.copytree("ck/glm/2", "ck/glm/20261225")
    assert "ck/glm/4 (mastercopy checkpoint) after iteration 4" in pretrain(f"{RUN} --keep-last 1").succeeded().output
    assert names("ck/glm") == ["20261225", "8"]


def test_a_run_leaves_the_runs_below_it_alone():
    pretrain(f"{RUN} --train-iters 2 --experiment-name exp/2").succeeded()
    outcome = pretrain(f"{RUN} --train-iters 4 --experiment-name exp --exit-interval 2").succeeded()
    assert "Continuing" not in outcome.output
    assert "Saved ck/exp/02" in outcome.output
    assert (
        "ck/exp/02 (mastercopy checkpoint) after"
        in pretrain(f"{RUN} --train-iters 4 --experiment-name exp").succeeded().output
    )
    assert (names("ck/exp"), names("ck/exp/2")) == (["02", "2", "4"], ["2"])


def test_where_the_latest_is_unclear_a_resume_stops_and_changes_nothing():
    pretrain(f"{RUN} --exit-interval 4").succeeded()
    pretrain(f"{RUN} --exit-interval 6 --experiment-name other").succeeded()
    shutil.copytree("ck/other/6", "ck/glm/6")
    pretrain(RUN, 2).refused("ck/glm/6 was saved by another run", "--load")

    later = {"format_version": 2, "tensors": "x" * manifests.MAX_BYTES}
    Path("ck/glm/6/manifest.json").write_text(json.dumps(later))
    assert_cannot_resume("ck/glm", "format version 2", "Upgrade")
    assert names("ck/glm") == ["2", "4", "6"]

    for name in names("ck/glm"):
        shutil.rmtree(f"ck/glm/{name}")
        Path("ck/glm", name).symlink_to(f"../../unmounted/{name}")
    assert_cannot_resume("ck/glm", "is a link to ../../unmounted/", "missing")
    assert names("ck/glm") == ["2", "4", "6"]


def test_a_folder_of_the_first_release_resumes_and_is_pruned_as_the_runs_own():
    fixture = ROOT / "tests/fixtures/format-1"
    for name in ("2", "20261225"):
        shutil.copytree(fixture / "2", f"ck/glm/{name}")
    Path("ck/glm/latest_checkpointed_iteration.txt").write_text("2")
    flags = f"--save ck --resume --train-data '{fixture}/corpus.txt' --split 1,0,0 --train-iters 4 --lr 1e-2 --fp16"
    flags += f" --log-interval 1 {NO_DROPOUT}"
    launch(run_program, 1, "pretrain", f"{flags} --exit-interval 1").succeeded()
    assert names("ck/glm") == ["2", "20261225", "3"]
    launch(run_program, 1, "pretrain", f"{flags} --keep-last 1").succeeded()
    assert names("ck/glm") == ["20261225", "4"]
    assert logged("glm", "loss") == pytest.approx([5.572488, 5.540480], abs=1e-3)  # of the run that saved it


def test_a_renamed_checkpoint_that_is_later_than_the_tracked_one_stops_a_resume():
    pretrain(f"{RUN} --exit-interval 4").succeeded()
    Path("ck/glm/4").rename("ck/glm/4.bad")
    Path("ck/glm", TRACKER).write_text("2\n")
    assert_cannot_resume("ck/glm", "names 2", "4.bad holds the later iteration 4")
    Path("ck/glm", TRACKER).write_text("4.bad\n")
    assert resumed_from("ck/glm") == "ck/glm/4.bad"


def as_of_the_first_release():
    for folder in (file.parent for file in Path("ck").rglob("manifest.json")):
        content = manifests.read(folder)
        for field in ("run", "tag", "global_batch_size"):
            content["record"].pop(field, None)
        for field in ("updates", "validations_since_best", "owes_validation"):
            content["record"]["progress"].pop(field)
        (folder / "manifest.json").write_bytes(manifests.encode(content))
    for file in Path("ck").rglob(".run.json"):
        file.unlink()


def test_without_identities_an_earlier_try_or_a_stranger_is_neither_continued_nor_pruned():
    pretrain(f"{RUN} --lr 0.5").succeeded()
    shutil.copytree("ck/glm/8", "ck/glm/first-try")
    pretrain("--train-iters 8 --save-interval 2 --eval-iters 0 --overwrite --exit-interval 4").succeeded()
    pretrain(f"{RUN} --exit-interval 3 --seed 77 --experiment-name other").succeeded()
    shutil.copytree("ck/other/3", "ck/glm/3")
    as_of_the_first_release()
    shutil.copytree("ck/glm", "ck/broken")
    Path("ck/broken/4/model.safetensors").unlink()
    assert_cannot_resume("ck/broken", "ck/broken/3 was saved by another run")

    assert "Continuing ck/glm/4 " in pretrain(f"{RUN} --keep-last 1 --exit-interval 6").succeeded().output
    assert "Continuing ck/glm/6 " in pretrain(f"{RUN} --keep-last 1").succeeded().output
    assert names("ck/glm") == ["3", "8", "first-try", "superseded-1"]


def test_a_best_of_another_iteration_stops_a_resume():
    flags = "--epochs 4 --batch-size 21 --resume --exit-interval 1"
    finetune(flags, 1, faults.every_validation_is_better).succeeded()
    shutil.copytree("ck/glm/best", "earlier")
    finetune(flags, 1, faults.every_validation_is_better).succeeded()
    shutil.copytree("earlier", "ck/glm/best", dirs_exist_ok=True)
    finetune(flags).refused("best holds iteration 1", "best is that of 2")


def test_a_best_that_was_renamed_is_found_again():
    flags = "--epochs 3 --batch-size 21 --lr 1e-9 --save-epoch 9 --resume"
    finetune(f"{flags} --exit-interval 2").succeeded()
    Path("ck/glm/best").rename("ck/glm/mine")
    assert "with the weights of epoch 1" in finetune(flags).succeeded().output
    assert_same_files("ck/glm/best", "ck/glm/mine")


def test_a_task_file_that_reads_other_columns_is_another_task():
    rows = [{"a": "one", "b": "two", "x": label, "y": "good"} for label in ("good", "bad")]
    for split in ("train", "val"):
        write_lines(f"cb/{split}.jsonl", rows)

    def run(field, label_field):
        task = {"pattern": f"{{{field}}} is [MASK].", "labels": {"good": "g", "bad": "b"}, "label_field": label_field}
        write_lines("task.json", [task])
        return finetune("--task task.json --pattern-id 0 --epochs 2 --resume --exit-interval 1")

    run("a", "x").succeeded()
    run("b", "x").refused("the task file's fields changed")
    run("a", "y").refused("the task file's label_field changed")


def test_an_edited_xsum_article_is_other_data():
    write_lines(f"data/{XSUM_SPLITS}", [{"train": ["7"], "validation": ["7"], "test": ["7"]}])
    article = "[SN]URL[SN]\nx\n[SN]FIRST-SENTENCE[SN]\nShort.\n\n[SN]RESTBODY[SN]\n{}\n"
    flags = f"--block-lm {SHAPE} {QUICK} --task xsum --data-dir data --src-seq-length 40 --tgt-seq-length 8"
    flags += " --epochs 2 --no-validation --resume --exit-interval 1"
    Path("data/7.summary").write_text(article.format("A boat."))
    launch(run_program, 1, "finetune", flags).succeeded()
    Path("data/7.summary").write_text(article.format("A church."))
    launch(run_program, 1, "finetune", flags).refused("the train articles changed")


def test_a_damaged_corpus_cache_is_made_again():
    flags = "--train-iters 2 --eval-iters 0 --cache-dir cache"
    pretrain(f"{flags} --experiment-name whole", 2).succeeded()
    (tokens,) = Path("cache").glob("corpora/*/tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    outcome = pretrain(flags, 2).succeeded()
    assert_same_files("ck/glm/2", "ck/whole/2")
    assert "is tokenised again" in outcome.output


@pytest.mark.parametrize("run", [finetune, pytest.param(pretrain, marks=pytest.mark.long)])
def test_a_global_batch_size_gives_the_same_run_on_any_number_of_ranks(run):
    flags = f"{NO_DROPOUT} --warmup 0.3 " + ("--epochs 2" if run is finetune else "--train-iters 6")
    run(f"{flags} --batch-size 7 --experiment-name whole").succeeded()
    for ranks, layout in ((3, ""), (2, "--zero-stage 3"), (2, "--model-parallel-size 2")):
        outcome = run(
            f"{flags} {layout} --global-batch-size 7 --batch-size 2 --resume --exit-interval 2", ranks, _passes
        )
        assert "global batch changes" not in outcome.succeeded().output
        assert max(max(sizes) for sizes in outcome.values) == 2
    assert logged("glm", "lr") == logged("whole", "lr")
    assert logged("glm", "loss") == pytest.approx(logged("whole", "loss"), abs=2e-4)


def _passes():
    """The number of samples in each training pass of this rank."""
    from engines import microbatch

    sizes, share = [], microbatch.Division._slice

    def patched(*args):
        found = share(*args)
        sizes.append(found.stop - found.start)
        return found

    microbatch.Division._slice = patched
    return sizes


@pytest.mark.parametrize("length", ["", "--lr-decay-iters 16"])
def test_a_changed_global_batch_is_reported_and_the_rate_keeps_its_place_by_samples(length):
    write_lines("cb/train.jsonl", [{"premise": "a", "hypothesis": "b", "label": "neutral"}] * 16)
    flags = "--epochs 2 --batch-size 2 --lr-decay-style linear --lr-decay-ratio 0 --no-validation --resume"
    finetune(f"{flags} {length} --exit-interval 8").succeeded()
    outcome = finetune(f"{flags} {length} --exit-interval 10 --global-batch-size 4", 2).succeeded()
    assert "global batch changes" not in finetune(f"{flags} {length}").succeeded().output
    samples_before = [*range(0, 16, 2), *range(16, 32, 4)]
    assert logged("glm", "lr") == pytest.approx([1e-2 * (1 - seen / 32) for seen in samples_before])
    assert "the global batch changes from 2 to 4" in outcome.output
    assert manifest("ck/glm/12")["record"]["global_batch_size"] == 4


def test_pretraining_with_another_global_batch_goes_on_at_its_rate_and_ends_at_the_floor():
    flags = "--train-iters 8 --eval-iters 0 --lr-decay-style linear --lr-decay-ratio 0 --batch-size 2 --resume"
    pretrain(f"{flags} --exit-interval 4").succeeded()
    outcome = pretrain(f"{flags} --global-batch-size 4 --train-iters 6").succeeded()
    samples_before = [0, 2, 4, 6, 8, 12]
    assert logged("glm", "lr") == pytest.approx([1e-2 * (1 - seen / 16) for seen in samples_before])
    assert "the global batch changes from 2 to 4" in outcome.output
