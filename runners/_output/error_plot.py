"""Draws error against time step."""

import io
import itertools
import math

from .._data.frames import Results

_COLUMNS = 3
_DASHES = ("-", "--", "-.", ":")
_FLOOR, _CEILING = 1e-3, 1e9  # for exact steps, and for NaN


def error_plot(results: Results, suffix: str) -> bytes:
    """A panel for each tensor that has a time axis: at the requested size, and where a runner first failed."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, tuple[float, ...]]] = {}
    for comparison, outcomes in results:
        regimes = {"default", *(outcome.first_failure.regime for outcome in outcomes if outcome.first_failure)}
        ran = {check.regime for outcome in outcomes for check in outcome.checks}
        for outcome in outcomes:
            for check in outcome.checks:
                if check.by_step and (check.regime in regimes or "default" not in ran):
                    title = f"{comparison.family.name}: {check.tensor}, {check.regime}"
                    panels.setdefault(title, {})[outcome.runner.name] = check.by_step

    columns = min(len(panels), _COLUMNS) or 1
    rows = math.ceil(len(panels) / columns) or 1
    figure = Figure(figsize=(5 * columns, 3.4 * rows), layout="constrained")
    if not panels:
        figure.text(0.5, 0.5, "No tensor with a time axis was scored.", ha="center")
    styles: dict[str, tuple[str, str]] = {}
    unused = itertools.cycle((f"C{index % 10}", _DASHES[index % len(_DASHES)]) for index in range(20))
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="time step", ylabel="largest error / allowed")
        axes.set_yscale("log")
        axes.set_title(title, parse_math=False)
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.axhline(1, color="black", linewidth=0.8)
        handles = []
        for name, steps in lines.items():
            colour, dash = styles[name] = styles.get(name) or next(unused)
            shown = [min(max(step, _FLOOR), _CEILING) for step in steps]
            handles += axes.plot(shown, color=colour, linestyle=dash, marker="o" if len(steps) < 8 else "")
        # Labels given here may start with an underscore, which would hide a line's own.
        for text in axes.legend(handles, list(lines), fontsize="small").get_texts():
            text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format=suffix.removeprefix("."))
    return image.getvalue()
