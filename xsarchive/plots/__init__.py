"""Plots. Each function returns a Matplotlib figure, which a notebook displays and `save` writes."""

from xsarchive_formats.support.dependencies import import_optional

import_optional("matplotlib", "plot")

from xsarchive.plots.archives import footprint, operator  # noqa: E402
from xsarchive.plots.cross_section_curves import cross_sections  # noqa: E402
from xsarchive.plots.figures import save  # noqa: E402
from xsarchive.plots.results import flux, spectrum  # noqa: E402
from xsarchive.plots.studies import sweep  # noqa: E402

__all__ = ["cross_sections", "flux", "footprint", "operator", "save", "spectrum", "sweep"]
