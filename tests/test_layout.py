"""The order in which the packages import each other, and the names that users rely on."""

import ast
import graphlib
import pkgutil

import pytest

from testing.shared import ROOT

# A module imports only from its own part, and from those above it.
ORDER = """
    dass_kernels
    dass_kernels.reference
    dass_kernels.arguments
    dass_kernels.gpu
    dass_kernels.cpu dass_kernels.cuda dass_kernels.triton
    dass_kernels.dispatch
    dass_kernels.ops
    dass_kernels.nn
    dass_kernels.streaming
    dass_kernels.guards
    dass_kernels.replay
    dass_kernels.accelerate
    dass
    dass.metrics
    dass.data
    dass.models
    dass.report
    dass.runs
    dass.inference
    dass.training
    dass.study
    dass.video
    dass.analysis dass.moments dass.tubes dass.federated dass.video.two_stream
    dass.cli
    testing
    benchmarks
    tests
"""
RANKS = {part: rank for rank, line in enumerate(ORDER.splitlines()) for part in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in sorted({part.partition(".")[0] for part in RANKS})
    for path in (ROOT / top).rglob("*.py")
}
# These gather public names from the parts below them.
FRONTS = {"dass", "dass.__main__", "dass_kernels"}

PUBLIC = """
    dass:load dass:DassError dass:__version__ dass.data:check dass.metrics:evaluate
    dass:SequenceClassifier dass.analysis:summarize dass.analysis:review
    dass.metrics:evaluate_tracks
    dass.study:run_study dass.models:build dass.models:import_state_dict dass.models:MultiStageTCN
    dass.models:Output dass.models:Segmenter.loss dass.models:Segmenter.decode
    dass.models:Segmenter.fit_loss_weights dass.training:TrainConfig dass.training:train
    dass.training:evaluate_run dass.training:import_run dass.training:export_run
    dass.training:Monitor.started dass.training:Monitor.checked_file dass.training:Monitor.noted
    dass.training:Monitor.finished_step dass.training:Monitor.finished_epoch
    dass.training:Monitor.finished_pretraining_epoch dass.training:Predictor.predict
    dass.training:Predictor.segments dass.training:Predictor.probabilities
    dass.training:Predictor.stream dass.video:extract dass.video:Extractor dass.video:render
    dass.video:VideoPredictor dass.moments:train dass.moments:load dass.moments:Config.preset
    dass.moments:Finder.find dass.moments:Finder.sentence_scores dass.tubes:train dass.tubes:load
    dass.tubes:Config.preset dass.tubes:Source dass.tubes:Finder.tubes dass.video.two_stream:train
    dass.video.two_stream:load dass.video.two_stream:Config.preset
    dass.video.two_stream:Classifier.evaluate dass.federated:Config dass.federated:simulate
    dass.federated:serve dass.federated:join dass.federated:back_cross_entropy
    dass.federated:pseudo_labels dass.federated:RegionBank dass.federated:Listener
    dass_kernels.accelerate.patching:blank dass_kernels.accelerate.patching:restore
""".split()  # noqa: SIM905


def part_of(module):
    return max((part for part in RANKS if f"{module}.".startswith(f"{part}.")), key=len)


def imports_of(module):
    """Also those inside functions, but not those that only a type checker follows."""

    def walk(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield inner if (inner := f"{node.module}.{alias.name}") in FILES else node.module
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    return {name for name in walk(ast.parse(FILES[module].read_text("utf-8"))) if name in FILES}


@pytest.fixture(scope="module")
def graph():
    return {module: imports_of(module) - {module} for module in FILES}


def test_each_part_imports_only_those_before_it(graph):
    wrong = [
        f"{module} imports {other}"
        for module in graph.keys() - FRONTS
        for other in graph[module]
        if part_of(other) != part_of(module) and RANKS[part_of(other)] >= RANKS[part_of(module)]
    ]
    assert wrong == []


def test_no_modules_import_each_other(graph):
    graphlib.TopologicalSorter({m: graph[m] for m in graph if m.startswith("dass")}).prepare()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_there_and_described(name):
    assert pkgutil.resolve_name(name).__doc__


@pytest.mark.parametrize(
    "package",
    [m for m, p in FILES.items() if "__all__ =" in p.read_text("utf-8") and m.startswith("dass")],
)
def test_every_name_in_all_can_be_imported(package):
    exec(f"from {package} import *", {})
