"""The search for sampling defaults."""

import csv
import math

import pytest
from helpers import assert_trees_equal, replace_spec

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.evaluation.evaluator import Evaluator
from pguide_jax.evaluation.results import Evaluation
from pguide_jax.main import main
from pguide_jax.sampling.options import SamplingOptions
from pguide_jax.sweeps import search as search_module
from pguide_jax.sweeps.grid import Grid
from pguide_jax.sweeps.results import PointResult
from pguide_jax.sweeps.search import Cost, Ranking, Search, run_coordinate_descent
from pguide_jax.workflows.tune import _run_trials, _select_candidates


def get_settings(point):
    return SampleSettings(
        **{name: value for name, value in point.arguments.items() if name != "seed"}
    )


def test_descent_handles_coupled_coordinates_and_constant_regions():
    def compute_cost(values):
        return (values["a"] - values["b"]) ** 2 / 4 + abs(values["b"] - 7) + (values["c"] > 1)

    minimum = run_coordinate_descent(
        dict.fromkeys("abc", range(10)), {"a": 1, "b": 2, "c": 6}, compute_cost
    )
    assert minimum == {"a": 7, "b": 7, "c": 1}


def test_every_solver_is_tried():
    costs = {"euler": 2, "ab2": 3, "heun": 1}
    minimum = run_coordinate_descent(
        {"solver": list(costs)}, {"solver": "ab2"}, lambda values: costs[values["solver"]]
    )
    assert minimum == {"solver": "heun"}


@pytest.mark.parametrize("passes", [2, 3, 7])
@pytest.mark.parametrize("method", ["pguide", "cfg", "interval_cfg", "joint"])
def test_trials_are_distinct_and_use_the_pass_budget(model, method, passes):
    trials = []

    def measure_cost(point):
        trials.append(get_settings(point))
        return Cost(0, abs(trials[-1].w - 1.5) + abs(math.log(trials[-1].w_cfg / 4)))

    Search(passes=passes).search_method(model.spec, method, measure_cost)
    assert len(set(trials)) == len(trials)
    for settings in trials:
        assert passes - 3 <= settings.passes <= passes
        assert settings.solver == "heun" or settings.passes >= passes - 1
    expected_scales = (
        (1.5 if method in ("pguide", "joint") else 1),
        (1 if method == "pguide" else 4),
    )
    assert expected_scales in [(settings.w, settings.w_cfg) for settings in trials]


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("cfg", {"w_cfg": 10, "shift": 5}, ["w_cfg", "shift"]),
        ("cfg", {"w_cfg": 2, "w": 3}, []),
        ("distilled", {"w_distill": 4}, ["w_distill"]),
        ("distilled", {"w_distill": 1}, []),
        ("defaults", {"shift": 5}, []),
        ("unguided", {"shift": 5, "steps": 1}, []),
    ],
)
def test_settings_at_a_limit_of_the_search_are_found(model, method, arguments, expected):
    point = Search().create_point(method, SampleSettings(**arguments))
    spec = model.spec.model_copy(update={"max_w_distill": 4})
    assert search_module.find_boundary_settings(point, spec) == expected


class FakeCache:
    """Evaluates a point with a function from its arguments to (distance, accuracy)."""

    def __init__(self, compute_metrics):
        self.compute_metrics, self.diverged = compute_metrics, []

    def evaluate_point(self, point, log_prefix):
        distance, accuracy = self.compute_metrics(point.arguments)
        scores = {"fd_classifier": distance, "accuracy": accuracy}
        return PointResult(point, Evaluation(scores=scores, flags={}, protocols={}, samples={}))


def find_candidates(spec, compute_metrics, ranking, passes=4):
    trials = _run_trials(
        Search(passes=passes), spec, ["distilled"], FakeCache(compute_metrics), ranking
    )
    return [point.arguments for point in _select_candidates(trials, ranking)]


@pytest.mark.parametrize(("passes", "best_steps", "expected"), [(8, 2, 2), (8, 6, 6), (5, 6, 5)])
def test_a_flow_map_is_searched_over_steps_grid_and_scale(
    flow_map_spec, passes, best_steps, expected
):
    def compute_metrics(arguments):
        optimum = {"steps": best_steps, "shift": 0.5, "w_distill": 1}
        return 1 + sum(abs(arguments[name] - value) for name, value in optimum.items()), 1

    spec = flow_map_spec.model_copy(update={"min_w_distill": 1.2})
    best = find_candidates(spec, compute_metrics, Ranking(0, False), passes)[0]
    assert best["solver"] == "flow_map"
    assert (best["steps"], best["shift"], best["w_distill"]) == (expected, 0.5, 1.2)


@pytest.mark.parametrize(
    ("ranking", "expected_scale"),
    [
        (Ranking(0, False), 1.5),
        (Ranking(0, True), 2),
        (Ranking(0.75, True), 2.5),
        (Ranking(1, True), 3),
    ],
)
def test_the_search_enforces_the_minimum_accuracy(flow_map_spec, ranking, expected_scale):
    distances = {1: 12, 1.1: 11, 1.25: 10.5, 1.5: 10, 1.75: 10.1, 2: 10.2, 2.5: 15, 3: 20}

    def compute_metrics(arguments):
        return distances[arguments["w_distill"]], 0.3 + arguments["w_distill"] / 5

    scales = [a["w_distill"] for a in find_candidates(flow_map_spec, compute_metrics, ranking)]
    assert scales[0] == expected_scale
    # The stored scale of 2 is a candidate only if it reaches the minimum accuracy.
    assert (2 in scales) == (ranking.min_accuracy == 0)


def test_the_search_and_the_grid_keep_a_diffusion_models_time_grid(plain_model):
    sampling = plain_model.spec.sampling.model_copy(update={"time_grid": "linear_beta"})
    spec = plain_model.spec.model_copy(update={"sampling": sampling})
    points = Grid(methods="interval_cfg", w_cfg=2, passes=12).create_points({"": spec})
    Search(passes=12).search_method(
        spec, "interval_cfg", lambda point: points.append(point) or Cost(0, 0)
    )
    assert len(points) > 1
    for point in points:
        options = SamplingOptions.resolve_arguments(spec, point.arguments)
        assert options.time_grid == "linear_beta" and options.passes <= 12


def test_each_model_gets_the_methods_that_it_supports(model, plain_model):
    search = Search()
    assert search.select_methods(model.spec) == ["pguide", "cfg", "interval_cfg"]
    assert search.select_methods(plain_model.spec) == ["unguided", "cfg", "interval_cfg"]
    assert Search(passes=1).select_methods(plain_model.spec) == ["unguided"]
    steered_student = replace_spec(plain_model, has_offsets=True, max_w_distill=1.5)
    assert search.select_methods(steered_student.spec) == ["steered_distilled"]


@pytest.mark.slow
def test_the_best_setting_on_a_new_seed_becomes_the_default(model, tmp_path, monkeypatch, capfd):
    flags = f"--model={model.directory}", f"--out={tmp_path}", "--passes=2", "--num=40", "--seed=7"
    assert main(["tune", *flags]) == 0
    rows = list(csv.DictReader((tmp_path / "tune.csv").read_text().splitlines()))
    assert {row["passes"] for row in rows} <= {"1", "2"} and (tmp_path / "samples.png").is_file()
    assert {"pguide", "cfg", "defaults"} <= {row["method"] for row in rows}

    min_accuracy = pguide_jax.evaluate(model, num=40, seed=7).scores["accuracy"] - 0.01

    def get_best_row(seed):
        return min(
            (
                row
                for row in rows
                if row["seed"] == seed and (seed == "8" or float(row["accuracy"]) >= min_accuracy)
            ),
            key=lambda row: float(row["fd_classifier"]) / float(row["accuracy"]),
        )

    tuned = pguide_jax.load(tmp_path)
    assert_trees_equal(tuned.weights, model.weights)
    assert tuned.run([0]).passes <= 2
    evaluation = pguide_jax.evaluate(tuned, num=40, metrics="classifier", seed=8)
    assert evaluation.scores["fd_classifier"] == pytest.approx(
        float(get_best_row("8")["fd_classifier"])
    )
    setting_names = "w", "w_cfg", "solver", "steps", "shift"
    candidates = [[row[key] for key in setting_names] for row in rows if row["seed"] == "8"]
    assert [get_best_row("7")[key] for key in setting_names] in candidates

    monkeypatch.setattr(
        Evaluator,
        "evaluate_model",
        lambda *_: pytest.fail("The second run sampled instead of using its cache."),
    )
    capfd.readouterr()
    assert pguide_jax.tune(model, tmp_path, passes=2, num=40, seed=7).spec == tuned.spec
    # Cached points report their warnings: once in the search, and once with the result.
    assert capfd.readouterr().err.count(evaluation.flags["fd_classifier"]) == 2
    with pytest.raises(PGuideError, match=r"passes.* 2 .* 3"):
        pguide_jax.tune(model, tmp_path, passes=3, num=40, seed=7)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--passes=0"], "passes"),
        (["--min_accuracy=95"], "min_accuracy"),
        (["--min_accuracy=0.9", "--metrics=dinov2"], "min_accuracy"),
        (["--passes=1", "--methods=cfg"], "passes=1"),
        (["--methods=distilled"], "w_distill"),
        (["--methods=best"], "'best'"),
        (["--metrics=memorisation"], "--metrics"),
    ],
)
def test_invalid_searches_are_rejected_before_any_work(
    workdir, assert_rejected, tmp_path, flags, expected_text
):
    assert_rejected(["tune", f"--model={workdir}", f"--out={tmp_path}/out", *flags], expected_text)
