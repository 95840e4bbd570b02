"""HTML rendering and plotting for all reports.

Templates escape every value, and plots are embedded as images, which cannot run scripts.
"""

import base64
import io
import threading
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("mefa_server", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.filters["number"] = format
_matplotlib_lock = threading.Lock()  # matplotlib is not thread-safe
_PLOT_STYLE: Any = {
    "text.parse_math": False,  # Names may contain dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}


def render_page(template: str, **values: Any) -> str:
    """Render the Jinja template at the path `template` with `values`."""
    return _templates.get_template(template).render(values)


def render_plot(draw: Callable[[Axes], object], **labels: Any) -> str:
    """Return an SVG data URL of the plot that `draw` draws. `labels` are passed to `Axes.set`."""
    with _matplotlib_lock, matplotlib.rc_context(_PLOT_STYLE):
        figure = Figure((4.6, 3.2), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set(**labels)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=3, fontsize=8, columnspacing=1)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
