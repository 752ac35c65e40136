"""The `sweep` command, its grid and its tables."""

import csv
import shutil
from unittest import mock

import numpy as np
import pytest
from helpers import replace_spec
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.config.sampling import SampleSettings
from pguide_jax.evaluation.evaluator import Evaluator
from pguide_jax.evaluation.results import Evaluation
from pguide_jax.main import main
from pguide_jax.sampling.chunks import FlowDivergedError
from pguide_jax.sweeps.grid import Grid, Point
from pguide_jax.sweeps.results import PointResult, Sweep
from pguide_jax.visualization import sweep_plots
from pguide_jax.workflows.sweep import _load_named_models


@pytest.fixture
def evaluated_options(monkeypatch):
    """Record each evaluation's options. The first with w = 7 is interrupted; w = 9 diverges."""
    calls, evaluate_model = [], Evaluator.evaluate_model

    def record_call(self, model, options):
        arguments = options.model_dump()
        calls.append(arguments)
        if arguments["w"] == 7 and calls.count(arguments) == 1:
            raise KeyboardInterrupt
        if arguments["w"] == 9:
            raise FlowDivergedError
        return evaluate_model(self, model, options)

    monkeypatch.setattr(Evaluator, "evaluate_model", record_call)
    return calls


def read_rows(directory):
    return list(csv.DictReader((directory / "sweep.csv").read_text().splitlines()))


def test_rows_are_evaluations_on_shared_noise(workdir, model, tmp_path):
    flags = "--w=1,1.5", "--w_cfg=1,2", "--steps=2,4", "--num=40", "--seed=5", "--repeats=1"
    assert main(["sweep", f"--model={workdir}", f"--out={tmp_path}", *flags]) == 0
    rows = read_rows(tmp_path)
    assert [row["seed"] for row in rows] == ["5"] * 8 + ["6"] * 4
    for row in rows:
        assert float(row["passes"]) == int(row["steps"]) * (1 + (row["w_cfg"] == "2.0"))
    # The model's stored w of 1.1 does not apply to CFG's rows.
    single_evaluation = pguide_jax.evaluate(
        model, num=40, metrics="classifier", seed=5, steps=4, w=1, w_cfg=2
    )
    assert float(rows[7]["fd_classifier"]) == single_evaluation.scores["fd_classifier"]

    best = min(rows[:2], key=lambda row: float(row["fd_classifier"]))
    assert (rows[8]["w"], rows[8]["steps"]) == (best["w"], "2")
    distances = [float(row["fd_classifier"]) for row in (best, rows[8])]
    table = (tmp_path / "sweep.md").read_text(encoding="utf-8")
    assert f"**{distances[0]:.4g}**" in table and f"| {distances[1]:.4g} |" in table
    assert "±" not in table
    assert "24 held-out images" in table
    assert f"\\textbf{{{distances[0]:.4g}}}" in (tmp_path / "sweep.tex").read_text("utf-8")
    assert f"& {distances[1]:.4g} &" in (tmp_path / "best.tex").read_text("utf-8")
    for name in ("scale", "passes", "tradeoff", "samples"):
        assert (tmp_path / f"{name}.png").is_file()
        pdf = (tmp_path / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def create_result(distance, method="pguide", warnings=None, model_name="model", **arguments):
    point = Point(model_name, method, SampleSettings().arguments | {"seed": 0} | arguments)
    scores = {"fd_classifier": distance, "accuracy": 1 / (1 + distance), "passes": 50}
    evaluation = Evaluation(scores=scores, flags=warnings or {}, protocols={}, samples={"count": 9})
    return PointResult(point, evaluation)


def test_error_bars_exclude_the_selecting_seed():
    results = [create_result(1, w=1.1), create_result(50, w=1.2)]
    repeats = [create_result(value, w=1.1, seed=seed) for seed, value in enumerate((8, 10, 12), 1)]
    sweep = Sweep(results, repeats, None, [])
    assert "| 10 ± 2 |" in str(sweep)

    with mock.patch.object(Axes, "errorbar", autospec=True, side_effect=Axes.errorbar) as errorbar:
        sweep_plots.plot_metrics_by_passes(sweep)
    *_, means, deviations = errorbar.call_args_list[0].args
    assert (means, deviations.tolist()) == ([10], [2])


@pytest.mark.parametrize(
    ("scale", "distances", "diverged_value", "expected_value"),
    [
        ("w", {1: 9, 1.5: 5, 1.2: 7}, None, 1.5),
        ("w", {1.2: 7, 1.1: 5, 1.5: 9}, None, 1.1),
        ("w", {1.2: 5, 1: 9, 1.5: 7}, None, None),
        ("w", {1: 9, 1.5: 5}, 2, None),
        ("w", {1.5: 5}, None, None),
        ("w_distill", {1: 5, 2: 9}, None, None),
        ("w_distill", {1: 9, 2: 5}, None, 2),
    ],
)
def test_a_best_scale_at_the_grid_boundary_is_reported(
    scale, distances, diverged_value, expected_value
):
    method = {"w": "pguide", "w_distill": "distilled"}[scale]
    results = [
        create_result(distance, method, **{scale: value}) for value, distance in distances.items()
    ]
    diverged = [create_result(0, w=diverged_value).point] if diverged_value else []
    lines = [line for line in str(Sweep(results, [], None, diverged)).split("\n") if "edge" in line]
    assert len(lines) == (expected_value is not None)
    assert all(f"{scale}={expected_value} " in line for line in lines)


@pytest.mark.parametrize(("best_w", "expected"), [(2, []), (3, [(3, "w")])])
def test_the_outer_scale_of_a_joint_grid_has_one_optimum(best_w, expected):
    results = [
        create_result(abs(w - best_w) + abs(w_cfg - 2), "joint", w=w, w_cfg=w_cfg)
        for w in (1, 2, 3)
        for w_cfg in (1, 2, 3)
    ]
    optima = Sweep(results, [], None, []).find_boundary_optima()
    assert [(point.arguments["w"], scale) for point, scale in optima] == expected


def test_the_table_has_the_warnings_of_repeats_and_held_out_images():
    repeat = create_result(2, seed=1, warnings={"accuracy": "REPEAT_WARNING"})
    held_out = create_result(3, warnings={"fd_classifier": "HELD_OUT_WARNING"}).evaluation
    table = str(Sweep([create_result(1)], [repeat], held_out, []))
    assert "REPEAT_WARNING" in table and "HELD_OUT_WARNING" in table


def test_the_tradeoff_plot_joins_the_scales_of_each_curve():
    results = [create_result(3, w=1.2), create_result(1, w=1.1)]
    results.append(create_result(4, "distilled", model_name="$^$", solver="flow_map", steps=1))
    figure = sweep_plots.plot_tradeoffs(Sweep(results, [], None, []))
    (axes,) = figure.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[0.5, 1], [0.25, 3]],
        [[0.2, 4]],
        [[0.5, 1]],  # the ring around the lowest scale
    ]
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels[:4] == ["P-Guide (model)", "Distilled, flow map ($^$)", "1 step", "50 steps"]
    figure.draw_without_rendering()  # This fails if the name is parsed as mathematics.


def test_names_stay_text_in_tables():
    name, warning = "[a]_b & 5% \\input{c}\n$~^#--", "The class '<b>'\n\\input{c} is unknown."
    sweep = Sweep([create_result(1, warnings={"accuracy": warning}, model_name=name)], [], None, [])
    assert r"'\<b\>'" in str(sweep)
    lines = [line for line in sweep.format_latex().splitlines() if not line.startswith("%")]
    assert lines[0] == r"\begin{tabular}{llrrrrr}" and len(lines) == 7
    assert lines[4].split(" & ")[0] == (
        r"{[}a{]}\_b \& 5\% \textbackslash{}input\{c\} "
        r"\$\textasciitilde{}\textasciicircum{}\#-{}-"
    )


def test_each_setting_takes_the_most_steps_within_the_pass_budget(model):
    grid = Grid(methods="pguide,cfg,interval_cfg", w=1.1, w_cfg=(1, 2), passes=(1, 7))
    points = grid.model_copy(update={"solver": ("euler",)}).create_points({"": model.spec})
    assert [(p.method, p.pass_budget, p.scale, p.arguments["steps"]) for p in points] == [
        ("pguide", 1, 1.1, 1),
        ("pguide", 7, 1.1, 7),
        ("cfg", 7, 1, 7),
        ("cfg", 7, 2, 3),
        ("interval_cfg", 7, 1, 7),
        ("interval_cfg", 7, 2, 5),  # The steps at t = 0.2 and 0.4 take two passes.
    ]
    assert len({point.curve_key for point in points}) == 4


@pytest.mark.parametrize("model_names", [("student", "teacher"), ("teacher", "student")])
def test_a_flow_map_and_its_teacher_keep_their_own_solvers(plain_model, flow_map_spec, model_names):
    specs = {name: flow_map_spec if name == "student" else plain_model.spec for name in model_names}

    def list_families(**options):
        return {point.family_key for point in Grid(**options).create_points(specs)}

    solver, steps = plain_model.spec.sampling.solver, plain_model.spec.sampling.steps
    assert list_families() == {
        ("teacher", "cfg", solver, steps),
        *(("student", "distilled", "flow_map", steps) for steps in (1, 2, 4)),
    }
    assert list_families(passes=2, solver="flow_map,euler") == {
        ("teacher", "cfg", "euler", 2),
        ("student", "distilled", "euler", 2),
        ("student", "distilled", "flow_map", 2),
    }
    with pytest.raises(PGuideError, match="w_distill=9"):
        list_families(passes=2, w_cfg=2, w_distill=9)
    with pytest.raises(PGuideError, match="flow_map"):
        Grid(solver="flow_map,euler").create_points({"teacher": plain_model.spec})


def test_a_flow_map_is_swept_inside_its_range_of_scales(flow_map_spec):
    def list_scales(**changes):
        points = Grid(steps=1).create_points({"": flow_map_spec.model_copy(update=changes)})
        return [(point.method, point.arguments["w_distill"]) for point in points]

    assert list_scales(min_w_distill=2) == [("distilled", 2), ("distilled", 3)]
    assert list_scales(max_w_distill=1) == [("unguided", 1)]


def test_a_sweep_resumes_and_never_reuses_a_stale_result(
    workdir, tmp_path, evaluated_options, monkeypatch
):
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: path.touch())  # for speed
    workdir_copy = shutil.copytree(workdir, tmp_path / "=1+1|$^$")
    output_directory = tmp_path / "out"

    def run_sweep(*flags):
        previous_count = len(evaluated_options)
        status = main(
            ["sweep", f"--model={workdir_copy}", f"--out={output_directory}", "--num=40", *flags]
        )
        return status, [arguments["w"] for arguments in evaluated_options[previous_count:]]

    assert run_sweep("--w=1,7,2") == (130, [1, 7])
    assert run_sweep("--w=1,7,2") == (0, [7, 2])
    assert [(row["model"], row["w"]) for row in read_rows(output_directory)] == [
        ("'=1+1|$^$", w) for w in ("1.0", "7.0", "2.0")
    ]
    assert "| =1+1\\|\\$^\\$ |" in (output_directory / "sweep.md").read_text(encoding="utf-8")
    assert run_sweep("--w=1,2", "--methods=pguide,mean_only") == (0, [2])
    assert run_sweep("--w=2", "--num_reference=50") == (0, [2])

    throughput = read_rows(output_directory)[0]["images_per_second"]
    assert run_sweep("--w=9,2", "--num_reference=50", "--batch_size=8") == (0, [9])
    (row,) = read_rows(output_directory)
    assert row["images_per_second"] != throughput and "diverged" in (
        output_directory / "sweep.md"
    ).read_text("utf-8")

    for path in (output_directory / "points").glob("*/metrics.json"):
        path.write_text("{")
    assert run_sweep("--w=2") == (0, [2])
    model = pguide_jax.load(workdir_copy)
    prior = model.weights.prior._replace(mean=model.weights.prior.mean + 0.1)
    other_model = pguide_jax.Model(
        model.spec, model.weights._replace(prior=prior), directory=workdir_copy
    )
    previous_distance = float(read_rows(output_directory)[0]["fd_classifier"])
    assert (
        pguide_jax.sweep(other_model, output_directory, w=2, num=40).rows[0]["fd_classifier"]
        != previous_distance
    )


def test_models_with_colliding_names_are_all_kept(model, tmp_path):
    models = [
        pguide_jax.Model(model.spec, model.weights, directory=tmp_path / name)
        for name in ("a", "a (3)", "a")
    ]
    assert list(_load_named_models(models).values()) == models


def test_each_model_gets_the_methods_that_it_supports(model):
    specs = {"learned": model.spec, "plain": replace_spec(model, prior_kind="standard").spec}

    def get_pairs(specs, **options):
        return {point[:2] for point in Grid(**options).create_points(specs)}

    assert get_pairs(specs) == {("learned", "pguide"), ("plain", "cfg")}
    assert get_pairs({"learned": model.spec}) == {("learned", "pguide"), ("learned", "cfg")}
    assert get_pairs(specs, methods="cfg") == {("learned", "cfg"), ("plain", "cfg")}
    joint = Grid(methods="joint", w=np.array([1, 2]), w_cfg=(1, 2, 3)).create_points(
        {"": model.spec}
    )
    assert (len(joint), len({point.curve_key for point in joint})) == (6, 2)


def test_invalid_grids_are_rejected_before_any_work(workdir, assert_rejected, tmp_path):
    (tmp_path / "unrelated.txt").write_text("unrelated")
    many_scales = ",".join(str(i / 100) for i in range(101))
    for flags, expected_text in (
        ([f"--out={tmp_path}"], str(tmp_path)),
        (["--w=1,big"], "'big'"),
        (["--methods=pguide,classifier"], "w_classifier"),
        (["--methods=pguide", "--w_cfg=2"], "w_cfg"),
        (["--methods=interval_cfg", "--steps=1"], "cfg_interval"),
        (["--steps=4,0"], "steps"),
        (["--steps=4", "--passes=4"], "passes"),
        (["--passes=4,0"], "passes"),
        (["--methods=cfg", "--passes=1"], "passes=1"),
        (["--methods=cfg", "--passes=4", "--shift=0"], "shift"),
        (["--metrics=memorisation"], "--metrics"),
        (["--methods=joint", f"--w={many_scales}", f"--w_cfg={many_scales}"], "10,000"),
    ):
        assert_rejected(
            ["sweep", f"--model={workdir}", f"--out={tmp_path / 'out'}", *flags], expected_text
        )
