"""Training settings and presets. The command line imports this module, so it has no heavy dependency."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from xsarchive_formats import limits
from xsarchive_formats.archive.reader import NEURAL_MODELS
from xsarchive_formats.codecs.neural.network import TRANSFORMS
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.validation import check_choice, check_count, check_number

_MIN_TRANSFER_ERROR, _MAX_TRANSFER_ERROR = 1e-4, 0.02


def _define_setting(default: Any, help_text: str, kind: type, allowed: tuple[Any, ...] = ()) -> Any:
    """Return a field. `allowed` is the choices of a string, or the minimum and maximum of an integer."""
    return field(default=default, metadata={"help": help_text, "kind": kind, "allowed": allowed})


@dataclass(frozen=True)
class TrainSettings:
    """Validated options of `train`. The "help" metadata of each field describes it."""

    model: str = _define_setting("ae-djinn", "With or without autoencoders around DJINN.", str, NEURAL_MODELS)
    seed: int = _define_setting(0, "Seed of all random numbers.", int, (0, 2**63 - 1))
    accuracy: float | None = _define_setting(
        25.0, "Maximum error of k on a validation problem, in pcm.", float
    )
    search: bool = _define_setting(False, "Search for the smallest archive that meets the accuracy.", bool)

    latent: int = _define_setting(16, "Latent values of a scattering model.", int, (1, 1024))
    fission_latent: int = _define_setting(6, "Latent values of a fission model.", int, (1, 1024))
    hidden: int = _define_setting(
        0, "Width of the autoencoders' hidden layers; 0 makes them linear.", int, (0, 4096)
    )
    trees: int = _define_setting(1, "Trees in each DJINN ensemble.", int, (1, 64))
    depth: int | None = _define_setting(
        None, "Depth of the trees.  [default: 4, or 2 for DJINN alone]", int, (2, 10)
    )
    initialisation: str = _define_setting(
        "carried", "Initialisation of DJINN's weights.", str, ("carried", "djinn", "plain")
    )
    labelled: bool = _define_setting(True, "Give DJINN the atom fractions and the temperature.", bool)
    share: str = _define_setting(
        "entries", "What materials with one model have in common.", str, ("entries", "kind")
    )
    transform: str = _define_setting("cube-root", "Transform of the scattering models.", str, TRANSFORMS)
    fission_transform: str = _define_setting("cube-root", "Transform of the fission models.", str, TRANSFORMS)
    group_scales: bool = _define_setting(True, "Divide each group by its mean before the transform.", bool)

    bands: int | None = _define_setting(
        None, "Scattering bands.  [default: one for 16 groups]", int, (1, limits.MAX_GROUPS)
    )
    fission_bands: int = _define_setting(8, "Fission bands.", int, (1, limits.MAX_GROUPS))
    exact_near: bool = _define_setting(
        True, "Store the transfers near the diagonal, and learn the rest.", bool
    )
    transfer_error: float = _define_setting(
        0.01, "Relative error of a major entry's stored transfers and band rates.", float
    )

    samples: int = _define_setting(
        4096, "Samples in memory at once; they are redrawn during training.", int, (64, 1 << 20)
    )
    perturb: bool = _define_setting(True, "Also learn from blends and perturbations of the fluxes.", bool)
    epochs: int = _define_setting(
        0, "Epochs in which autoencoders and DJINN are pretrained separately.", int, (0, 100_000)
    )
    steps: int = _define_setting(3000, "Steps of joint fine-tuning.", int, (0, 100_000_000))
    rounding: float = _define_setting(
        0.8, "Quantisation error relative to the model's error; 0 keeps float32.", float
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            kind, allowed = setting.metadata["kind"], setting.metadata["allowed"]
            if value is None and name in ("accuracy", "depth", "bands"):
                continue
            if kind is str:
                check_choice(name, value, allowed)
            elif kind is int:
                check_count(name, value, allowed[0])
                limits.check_limit(name, value, allowed[1])
            elif kind is float:
                check_number(name, value, positive=name != "rounding")
            elif value not in (True, False):
                raise InputError(f"{name} must be true or false, not {value!r}")
            # NumPy scalars cannot be serialised in a header.
            object.__setattr__(self, name, kind(value))
        if not (self.epochs or self.steps):
            raise InputError("epochs and steps are both 0, so nothing would be trained")
        if not _MIN_TRANSFER_ERROR <= self.transfer_error <= _MAX_TRANSFER_ERROR:
            raise InputError(
                f"transfer_error must be between {_MIN_TRANSFER_ERROR:g} and {_MAX_TRANSFER_ERROR:g}, "
                f"not {self.transfer_error:g}"
            )
        if self.search and self.accuracy is None:
            raise InputError("search requires an accuracy, but accuracy is None")

    @classmethod
    def create(cls, preset: str | None = None, **changes: Any) -> Self:
        """Build settings from a preset.

        Parameters
        ----------
        preset : str | None
            Key of PRESETS, or None for the defaults.
        **changes : Any
            Settings that override the preset.
        """
        if preset is not None:
            check_choice("preset", preset, list(PRESETS))
        setting_names = [setting.name for setting in fields(cls)]
        for name in changes:
            check_choice("a training setting", name, setting_names)
        values = PRESETS[preset] if preset else {}
        if preset == "paper" and changes.get("model") == "djinn":
            values = values | _PAPER_WITHOUT_AUTOENCODERS
        return cls(**values | changes)

    @property
    def tree_depth(self) -> int:
        return self.depth or (2 if self.model == "djinn" else 4)

    def specialise_for_operator(self, operator: str) -> Self:
        """Return the settings with the `latent`, `transform`, `bands` and `steps` of `operator`."""
        if operator == "scatter":
            return self
        # A fission spectrum depends weakly on the flux, so its model converges in fewer steps.
        return replace(
            self,
            latent=self.fission_latent,
            transform=self.fission_transform,
            bands=self.fission_bands,
            steps=-(-self.steps // 2),
        )


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"samples": 2048, "steps": 750},
    "paper": {
        "accuracy": None,
        "latent": 150,
        "fission_latent": 150,
        "hidden": 300,
        "depth": 2,
        "share": "kind",
        "fission_transform": "min-max",
        "group_scales": False,
        "bands": 1,
        "fission_bands": 1,
        "exact_near": False,
        "transfer_error": 1e-4,
        "steps": 1000,
        "rounding": 0.0,
    },
}
# The paper applies DJINN alone to untransformed fluxes.
_PAPER_WITHOUT_AUTOENCODERS = {"transform": "identity", "fission_transform": "identity", "steps": 3000}
