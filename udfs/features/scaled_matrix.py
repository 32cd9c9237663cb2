"""The input of a per-feature analysis: a matrix of any assay, and the scale on which it is analysed."""

from collections.abc import Callable
from dataclasses import dataclass

from epiduck.common.arrays import Floats
from epiduck.genomics.design import Cohort
from epiduck.genomics.matrix import Matrix

type BlockTransform = Callable[[Floats], Floats]

# The scales that expression is converted to from counts and from linear values.
LOG_CPM, LOG2 = "log_cpm", "log2"


@dataclass(frozen=True)
class ScaledMatrix:
    """`matrix` supplies the feature keys, `value` names the column to read, and `scale` is the result of the transform.

    The transform is created after the samples are selected, because a normalisation such as TMM depends on them.
    """

    matrix: Matrix
    value: str
    scale: str
    create_transform: Callable[[Matrix], BlockTransform] | None = None
    # For read counts, the `min_count` of the filter for low counts.
    min_count: float = 0
    # Whether the prior variance follows the mean. By default it does for LOG2, and counts get voom's weights.
    trend: bool | None = None

    def select_cohort(self, cohort: Cohort) -> tuple[Matrix, BlockTransform | None]:
        """Return the cohort's matrix and the transform for its blocks, or None if the values are used as stored."""
        source = cohort.select_samples(self.matrix)
        return source, self.create_transform(source) if self.create_transform else None
