"""What a start, a save and a load cost as ranks are added. Unlike timings, counts hold on two cores."""

import ctypes
import gc
import re
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import utils
from mastercopy.checkpoint import saving
from mastercopy.runtime import ranks
from mastercopy.storage.disk import ChecksummedFile
from mastercopy.storage.location import Url
from model.family import Family
from model.huggingface.reader import TransformersReader
from tests.gpu import counting
from tests.gpu.support import RANKS
from tests.support import llamas, zoo
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_files, manifest, pretrain, pretrain_flags, run_program, weights
from training import checkpointer, resume

LAYOUTS = {
    "DDP": "",
    "ZeRO-1 with tensor parallelism": "--zero-stage 1 --model-parallel-size 2",
    "ZeRO-3": "--zero-stage 3",
    "FSDP": "--fsdp",
}
RUN = "--hidden-size 128 --bf16 --train-iters 1 --eval-iters 0 --global-batch-size 8 --overwrite"
FILE_BYTES = 400_000  # so that there are more files than ranks, as with a large model
WORLDS = [pytest.param(2, marks=pytest.mark.long), 4, pytest.param(8, marks=pytest.mark.long)]


def _small_files():
    saving.MAX_FILE_BYTES = FILE_BYTES


def _bytes_read():
    """By the kernel's count, which leaves out sockets."""
    return int(Path("/proc/self/io").read_text().split()[1])


class _Meter:
    """Counts what this rank does while it starts, loads and saves."""

    def __init__(self):
        self.counts, self._phase = Counter(), None
        self._as_phase(utils, "_open_as_it_is", "load")
        self._as_phase(resume.RunStart, "load", "load")
        self._as_phase(checkpointer, "save_run", "save")
        self._count(Family, "initial_value", lambda value: {"drawn": value.numel()})
        for name in ("all_gather", "all_reduce", "all_to_all_single", "broadcast"):
            self._count(dist, name, self._agreement)
        self._count(threading.Thread, "start", lambda _: {f"{self._phase} threads": 1})
        self._write = ChecksummedFile.write
        ChecksummedFile.write = lambda file, data: self._meet_other_writers(file, data)

    def _as_phase(self, owner, name, phase):
        original = getattr(owner, name)

        def measured(*args, **keywords):
            self._phase, before = phase, _bytes_read()
            result = original(*args, **keywords)
            self.counts[f"{phase} bytes"] += _bytes_read() - before
            self._phase = None
            return result

        setattr(owner, name, measured)

    def _count(self, owner, name, amounts):
        original = getattr(owner, name)

        def counted(*args, **keywords):
            result = original(*args, **keywords)
            self.counts.update(amounts(result) if self._phase else {})
            return result

        setattr(owner, name, counted)

    def _agreement(self, _):
        is_agreement = sys._getframe(2).f_globals["__name__"] == ranks.__name__
        return {f"{self._phase} {'rounds' if is_agreement else 'tensor collectives'}": 1}

    def _meet_other_writers(self, file, data):
        """Stand still with a first tensor in hand, until every other rank has one too."""
        self._write(file, data)
        if self._phase == "save" and file._file.tell() > len(data) and "writers at once" not in self.counts:
            Path(f"writing-{self.name}-{ranks.rank()}").touch()
            deadline = time.monotonic() + 60
            while (count := len(list(Path().glob(f"writing-{self.name}-*")))) < ranks.world_size():
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            self.counts["writers at once"] = count

    def run(self, name, flags):
        self.name, self.counts = name, Counter()
        run_program("pretrain", pretrain_flags(f"{RUN} {flags} --experiment-name {name}"))
        return dict(self.counts)


def _counts_of_each_layout(url):
    _small_files()
    meter, counts = _Meter(), {}
    for number, (name, layout) in enumerate(LAYOUTS.items()):
        counts[name] = {
            "new": meter.run(f"new{number}", layout),
            "deep": meter.run(f"deep{number}", f"{layout} --num-layers 4"),
            "folder": meter.run(f"folder{number}", f"{layout} --load ck/new0/1"),
            "deep folder": meter.run(f"again{number}", f"{layout} --num-layers 4 --load ck/deep0/1"),
            "pretrained": meter.run(f"tuned{number}", f"{layout} --load-pretrained ck/new0/1 --no-save"),
        }
        meter.run(f"bucket{number}", f"{layout} --load {url}/base")
        if ranks.rank() == 0:
            Url(f"{url}/end-of-run/{number}").read()
    return counts


def _size(folder, pattern="*"):
    return sum(path.stat().st_size for path in Path(folder).glob(pattern))


@pytest.mark.parametrize("world", WORLDS)
def test_the_ranks_read_and_draw_once_write_at_once_and_agree_in_a_fixed_number_of_rounds(store, world):
    pretrain(f"{RUN} --experiment-name base", 1, _small_files).succeeded()
    store.upload("ck/base/1", "base")
    fetched, on_disk = {-1: 0}, []

    def look(request):
        on_disk.extend(Path("disk").rglob("*.safetensors"))
        if found := re.fullmatch(r"\w+ end-of-run/(\d)", request):
            fetched[int(found[1])] = sum(store.received)

    store.before_request = look
    by_rank = launch(_counts_of_each_layout, world, store.url).succeeded().values
    size, values = _size("ck/new0/1"), sum(map(torch.numel, weights("ck/new0/1").values()))
    assert len(list(Path("ck/new0/1").glob("*.safetensors"))) > world
    assert on_disk == []
    for number, layout in enumerate(LAYOUTS):
        runs = [each[layout] for each in by_rank]
        total = {run: sum((Counter(each[run]) for each in runs), Counter()) for run in runs[0]}
        from_bucket = (fetched[number] - fetched[number - 1]) / _size("ck/base/1")
        from_folder = total["folder"]["load bytes"] / size
        pretrained = total["pretrained"]["load bytes"] / (size - _size("ck/new0/1", "optimizer*"))
        print(
            f"\n{layout} on {world}: reads {from_folder:.3f}, {from_bucket:.3f}, {pretrained:.3f}; {runs[0]['folder']}"
        )
        assert all(1 <= each <= 1.1 for each in (from_folder, from_bucket, pretrained)), layout
        assert total["new"]["drawn"] == values
        for each in runs:
            assert each["new"]["writers at once"] == world
            assert "save tensor collectives" not in each["new"], "no tensor is assembled on all ranks"
            assert (each["folder"]["save threads"], each["folder"]["load threads"]) == (1, 2)
            for shallow, deep in (("new", "deep"), ("folder", "deep folder")):
                for phase in ("load rounds", "save rounds"):
                    assert each[shallow][phase] == each[deep][phase], (layout, shallow, phase)
        for loaded, saved in ((f"folder{number}", "new0"), (f"bucket{number}", "base")):
            files = [manifest(f"ck/{name}/1")["files"] for name in (loaded, saved)]
            assert all(files[0][name] == entry for name, entry in files[1].items() if name != "rng.json")


def _reads_of_a_hugging_face_model():
    meter, counts = _Meter(), {}
    for name, layout in {"first imports": "", **LAYOUTS}.items():
        meter.counts = Counter()
        run_program("pretrain", pretrain_flags(f"--load-pretrained base --train-iters 0 --no-save {layout}", ""))
        counts[name] = meter.counts["load bytes"]
    return counts


@pytest.mark.parametrize("world", WORLDS)
def test_a_hugging_face_model_is_read_once(world):
    llamas.save("llama2", "base", hidden_size=256, intermediate_size=1024)
    by_rank = launch(_reads_of_a_hugging_face_model, world).succeeded().values
    for layout in LAYOUTS:
        reads = sum(each[layout] for each in by_rank) / _size("base", "*.safetensors")
        assert 0.99 <= reads <= 1.1, layout  # the header is mapped, and so not counted


def _loads_by_transformers(layouts):
    with mock.patch.object(TransformersReader, "_load", autospec=True, side_effect=TransformersReader._load) as load:
        for number, layout in enumerate(layouts):
            flags = f"--load-pretrained base --train-iters 1 --lr 0 --eval-iters 0 --experiment-name {number} {layout}"
            run_program("pretrain", pretrain_flags(flags, ""))
    return load.call_count


def test_only_rank_0_has_transformers_load_a_model_whose_experts_it_stacks():
    zoo.save("qwen3_moe", folder="base")
    layouts = ["--fsdp --lora-rank 2", "--zero-stage 3", ""]
    assert launch(_loads_by_transformers, 3, layouts).succeeded().values == [3, 0, 0]
    wanted = AutoModelForCausalLM.from_pretrained("base").model.layers[1].mlp.experts.gate_up_proj
    for number in range(len(layouts)):
        (found,) = (
            each for name, each in weights(f"ck/{number}/1").items() if name.endswith("1.mlp.experts.gate_up_proj")
        )
        assert torch.equal(found, wanted)


class _Mallinfo(ctypes.Structure):
    _fields_ = [("numbers", ctypes.c_size_t * 10)]


def _extra_mebibytes(work):
    """What `work` allocates at most, beyond what stays. The resident set would also count freed memory."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo

    def allocated():
        numbers = mallinfo().numbers
        return numbers[4] + numbers[7]  # mapped blocks, and those in use on the heap

    def sample():
        while not ended.wait(0.001):
            samples.append(allocated())

    gc.collect()
    ended, samples = threading.Event(), [allocated()]
    threading.Thread(target=sample).start()
    work()
    ended.set()
    return max(samples) - max(samples[0], allocated()) >> 20


def _extra_memory(flags):
    """Of a save, and of a load into the same model and optimizer."""
    extra, save = [], checkpointer.Checkpointer.save

    def measured(self, tag, *more):
        extra.append(_extra_mebibytes(partial(save, self, tag, *more)))
        source = utils.open_source(f"ck/glm/{tag}", verifies_first=False)
        extra.append(_extra_mebibytes(partial(utils.load_run, self.state, source, self.args)))

    checkpointer.Checkpointer.save = measured
    run_program("pretrain", pretrain_flags(flags))
    return extra


@pytest.mark.parametrize(
    "layout", [pytest.param(each, marks=[pytest.mark.long] * (each != "FSDP")) for each in LAYOUTS]
)
def test_a_save_and_a_load_need_a_few_buffers_and_one_tensor(layout):
    """The checkpoint has 624 MiB, its largest tensor 64, and a buffer 4."""
    flags = f"--hidden-size 512 --num-layers 12 --make-vocab-size-divisible-by 32768 {LAYOUTS[layout]}"
    flags += " --bf16 --train-iters 1 --eval-iters 0 --batch-size 1 --seq-length 16"
    by_rank = launch(_extra_memory, 2, flags).succeeded().values
    print(f"\n{layout}: {by_rank}")
    assert max(map(max, by_rank)) <= 64 + 8 * 4


def _what_a_pause_copies():
    copies, copy = [], saving.Relay.take_snapshot

    def watched(relay):
        waits = counting.start().waits.total()
        copy(relay)
        size = sum(piece.nbytes for piece in relay._snapshot.values())
        is_pinned = all(map(counting.is_pinned, relay._snapshot.values()))
        copies.append((size, is_pinned, counting.start().waits.total() - waits))

    saving.Relay.take_snapshot = watched
    return copies


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["--fsdp", f"--model-parallel-size {RANKS}"])
def test_a_background_save_pauses_only_to_copy_each_value_once_into_pinned_memory(layout):
    flags = f"{layout} --bf16 --train-iters 1 --make-vocab-size-divisible-by 2 --deterministic --no-apex"
    with on_gpus():
        by_rank = pretrain(f"{flags} --async-save", RANKS, _what_a_pause_copies).succeeded().values
        pretrain(f"{flags} --experiment-name blocking", RANKS).succeeded()
    sizes, are_pinned, waits = zip(*(copy for (copy,) in by_rank), strict=True)
    assert sum(sizes) == 3 * sum(tensor.nbytes for tensor in weights("ck/glm/1").values())
    assert max(sizes) < 1.2 * sum(sizes) / RANKS
    assert all(are_pinned)
    assert set(waits) == {1}
    assert_same_files("ck/glm/1", "ck/blocking/1")
