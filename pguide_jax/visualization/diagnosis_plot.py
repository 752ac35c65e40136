"""The plot of the first-order diagnostic."""

from matplotlib.figure import Figure

from pguide_jax.evaluation.first_order import Diagnosis

_TITLES = {
    "cosine": "cos(J·Δz, CFG)",
    "steered_cosine": "cos(steering, CFG)",
    "remainder": "‖steering − J·Δz‖ / ‖J·Δz‖",
    "size_ratio": "‖CFG‖ / ‖J·Δz‖",
}


def plot_diagnosis(diagnosis: Diagnosis) -> Figure:
    """Return a figure with one panel for each measure: its median and quartiles against t."""
    figure = Figure((11, 2.9), layout="constrained")
    panels = figure.subplots(1, len(_TITLES))
    for axes, (measure, title) in zip(panels, _TITLES.items(), strict=True):
        for reference_path in diagnosis.values:
            lower, median, upper = diagnosis.compute_quartiles(reference_path, measure)
            axes.plot(diagnosis.times, median, label=f"around the {reference_path} path")
            axes.fill_between(diagnosis.times, lower, upper, alpha=0.2)
        axes.set(title=title, xlabel="t", xlim=(0, 1))
        axes.set_ylim((-1.05, 1.05) if measure.endswith("cosine") else (0, None))
        axes.grid(alpha=0.3)
    panels[0].legend(loc="lower left")
    return figure
