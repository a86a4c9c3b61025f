"""The library's folders are layers. Imports inside functions and under TYPE_CHECKING count too."""

import grimp

from tests.support.launch import ROOT

# Each imports only from those after it. `tools` and `api` do not import each other.
LAYERS = [{"hf"}, {"tools", "api"}, {"live"}, {"formats"}, {"runs"}, {"checkpoint"}, {"storage"}, {"runtime"}]


def test_every_folder_has_a_layer():
    folders = {path.parent.name for path in ROOT.glob("mastercopy/*/__init__.py")}
    assert folders - {"trainer"} == set().union(*LAYERS) - {"api"}


def test_imports_point_down():
    graph = grimp.build_graph("mastercopy", cache_dir=None)
    assert graph.direct_import_exists(importer="mastercopy.runs", imported="mastercopy.storage", as_packages=True)
    assert graph.find_illegal_dependencies_for_layers([*LAYERS, {"errors"}], containers={"mastercopy"}) == set()
