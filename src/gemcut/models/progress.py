"""Progress on stderr. `transformers.logging.disable_progress_bar()` silences it."""

import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")
QUIET_SECONDS = 1.0  # work that is over sooner shows nothing


def track(items: Collection[Item], doing: str) -> Iterator[Item]:
    if "transformers" in sys.modules:
        from transformers.utils.logging import tqdm
    else:  # a plain torch model should not wait for that import
        from huggingface_hub.utils import tqdm

    live = sys.stderr is not None and sys.stderr.isatty()
    style = "{desc}: {percentage:3.0f}%|{bar:30}| {elapsed}, {remaining} left"
    options = {"delay": QUIET_SECONDS, "mininterval": 0.1 if live else 2.0, "leave": not live}
    with tqdm(total=len(items), desc=doing, bar_format=style, **options) as bar:
        for item in items:
            yield item
            bar.update()
