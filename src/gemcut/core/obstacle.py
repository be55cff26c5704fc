"""An error whose problem and remedy `gemcut doctor` can show separately."""

from gemcut.errors import CoreError


class Obstacle(CoreError):
    """Something that keeps the core from being used, and the command that removes it."""

    def __init__(self, problem: str, command: str) -> None:
        super().__init__(problem, command)
        self.problem, self.command = problem, command

    def __str__(self) -> str:
        return f"{self.problem}; run `{self.command}`"
