"""The parts of the core that need another package's headers. A core works without them."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path


@dataclass(frozen=True)
class Headers:
    version: str
    folder: Path


@dataclass(frozen=True)
class Part:
    name: str
    sources: str  # a pattern under kernels/
    package: str
    series: str  # how a usable version of the package starts
    folder: str  # of the headers, inside the package
    flags: tuple[str, ...]
    install: str

    def headers(self) -> Headers | None:
        """The installed ones, found without importing their package."""
        try:
            package = distribution(self.package)
        except PackageNotFoundError:
            return None
        folder = Path(str(package.locate_file(self.folder))).absolute()
        usable = package.version.startswith(self.series) and folder.is_dir()
        return Headers(package.version, folder) if usable else None


PARTS = (
    Part(
        name="cutlass",
        sources="vendor/*_sm*.cu",
        package="nvidia-cutlass",
        series="4.2.",
        folder="cutlass_library/source/include",
        flags=("--expt-relaxed-constexpr", "-DNDEBUG"),  # an assert between two wgmma would serialise them
        install="pip install --no-deps 'nvidia-cutlass==4.2.*'",
    ),
    Part(
        name="jax",
        sources="jax/*.cu",
        package="jaxlib",
        series="",
        folder="jaxlib/include",
        flags=(),
        install="pip install jax",
    ),
)


def installed_versions() -> dict[str, str]:
    return {part.name: headers.version for part in PARTS if (headers := part.headers())}
