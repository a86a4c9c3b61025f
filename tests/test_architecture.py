"""The rules of docs/architecture.md. Imports inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
import re

import grimp
import pytest

from mastercopy import trainer
from tests.support.launch import ROOT

LAYERS = [
    {"benchmarks"},
    {"commands"},
    {"pretrain_gpt2", "finetune_gpt2", "generate_samples"},
    {"training"},
    {"tasks"},
    {"train_utils"},
    {"utils"},
    {"engines"},
    {"model"},
    {"arguments"},
    {"data_utils"},
    {"mpu"},
    {"fp16"},
    {"ops"},
    {"mastercopy"},
]
TOP_LEVEL = set().union(*LAYERS)
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for name in TOP_LEVEL
    for path in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py"))
}


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(*TOP_LEVEL, cache_dir=None)


def files_matching(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_every_package_and_root_module_has_a_layer():
    found = {path.stem for path in ROOT.glob("*.py")} | {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert found == TOP_LEVEL | {"tests", "hatch_build"}


def test_imports_point_down(graph):
    assert graph.find_modules_that_directly_import("utils") >= {"train_utils", "training.resume"}  # roots are scanned
    assert graph.find_illegal_dependencies_for_layers(LAYERS) == set()


def test_no_module_imports_itself_through_others(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules  # a cycle raises, and is named


def test_only_the_registries_name_a_family_or_an_engine(graph):
    def importers(package):
        inside = {package, *graph.find_descendants(package)}
        return {module for each in inside for module in graph.find_modules_that_directly_import(each)} - inside

    assert importers("model.huggingface") == {"model.registry"}
    assert importers("model.glm") == {"model.registry", "model", "commands.selftest.kernels"}
    assert importers("engines.deepspeed") == {"engines.registry"}


def test_only_the_dispatcher_picks_a_backend():
    asking = files_matching(r"\.is_cpu\b|has_flash_attention|has_gpu\(|device\.type\b")
    assert {name for name in asking if name.startswith(("ops", "model", "mpu", "fp16"))} == {"ops/dispatch.py"}


def test_settings_are_not_rewritten_and_the_models_flags_are_read_in_one_place():
    assert all(name.startswith("arguments/") for name in files_matching(r"replace\((self\.)?_?(args|settings)\b"))
    resolved = (
        "block_lm|num_layers|hidden_size|num_attention_heads|max_position_embeddings|vocab_size|seq_length|"
        "src_seq_length|attend_padding|tokenizer_type|task_mask|fix_command_token"
    )
    assert files_matching(rf"args\.({resolved})\b") == {"model/spec.py", "model/tokenizer_choice.py"}


def test_the_programs_do_not_go_through_the_2021_signatures():
    old = {
        "get_model",
        "setup_model_and_optimizer",
        "train_step",
        "load_pretrained",
        "save_checkpoint",
        "load_checkpoint",
    }
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and not name.startswith("benchmarks/"):
                assert not old & {alias.name for alias in node.names}, name
            if isinstance(node, ast.FunctionDef) and node.name in old and "/" not in name:
                assert not node.args.kwonlyargs, node.name


def test_the_wheel_holds_the_whole_root_and_qualifies_each_import_of_it():
    roots = {*trainer.PACKAGES, *trainer.MODULES}
    assert roots == TOP_LEVEL - {"benchmarks", "mastercopy"}
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(trainer.qualified(text))):
            imported = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            imported += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            assert roots.isdisjoint(each.partition(".")[0] for each in imported), name
