"""The provenance of a dataset, which every page and figure reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """A dataset's provenance. No field but `path` is derived from a file or directory name.

    Attributes:
        name: the dataset's title.
        synthetic: whether the images are generated.
        credit: the attribution that the dataset's licence requires.
        classes: the name of each class, by label.
        public: whether lungbook generated the data, or identified it as a published dataset.
            It is never read from a user's file.
        input_row_count: the number of input rows, if sampled rows were appended to them.
        left_out: the number of scans that `skip_unusable` skipped.
        modality: the imaging modality.
        path: the input's path, for error messages only.
    """

    name: str = "your data"
    synthetic: bool = False
    credit: str = ""
    classes: tuple[str, ...] = ("non-nodule", "nodule")
    public: bool = False
    input_row_count: int | None = None
    left_out: int = 0
    modality: str = "CT"
    path: str = field(default="", compare=False, repr=False)

    @property
    def kind(self) -> str:
        """The category that pages show: "synthetic", "real CT" or "your own data"."""
        real = f"real {self.modality}" if self.public else "your own data"
        return "synthetic" if self.synthetic else real

    @property
    def display_name(self) -> str:
        """The path or name that identifies the dataset in an error message."""
        return self.path or self.name
