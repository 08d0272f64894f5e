"""The axes of the datasets in an OpenMC MGXS file."""

from dataclasses import dataclass

import numpy as np

from xsarchive_formats.readers.hdf5 import Hdf5Group


@dataclass(frozen=True, eq=False)
class DatasetLayout:
    """The sizes and the order of the axes of one material's datasets."""

    group_count: int
    family_count: int
    families_last: bool
    directions: np.ndarray | None = None  # [polar, azimuthal] weights, for angle-dependent data

    @property
    def stored_vector_shape(self) -> tuple[int, ...]:
        """The shape of a per-group dataset, including any direction axes."""
        return (*(() if self.directions is None else self.directions.shape), self.group_count)

    def read_array(
        self, data: Hdf5Group, name: str, *shapes: tuple[int, ...], require_finite: bool = True
    ) -> np.ndarray:
        """Read the dataset `name`, averaged over any direction axes. `shapes` defaults to [group]."""
        stored_shapes = (self.stored_vector_shape[:-1] + shape for shape in shapes or [(self.group_count,)])
        values = data.read_dataset(name, *stored_shapes, require_finite=require_finite)
        return values if self.directions is None else np.tensordot(self.directions, values, 2)

    def read_by_family(self, data: Hdf5Group, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
        """Read the dataset `name` as [family, ...]. One without a family axis applies to all families."""
        family_first_shapes = [(self.family_count, *shape) for shape in shapes]
        family_last_shapes = [(*shape, self.family_count) for shape in shapes]
        shared_shapes = [(self.group_count,)] if name == "chi-delayed" else []
        values = self.read_array(data, name, *family_first_shapes, *family_last_shapes, *shared_shapes)
        if values.shape in shared_shapes:
            return np.tile(values, (self.family_count, 1))
        has_family_axis_last = values.shape in family_last_shapes and (
            self.families_last or values.shape not in family_first_shapes
        )
        return np.moveaxis(values, -1, 0) if has_family_axis_last else values
