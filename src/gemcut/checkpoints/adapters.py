"""A PEFT adapter's folder or repository stands for its base model with the adapter on it."""

from gemcut.checkpoints.settings import Settings, read_json
from gemcut.checkpoints.source import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, Source
from gemcut.errors import CheckpointError, GemcutError


def base_and_adapter(files: Source) -> tuple[Source, Source | None]:
    """As in transformers, only a local folder can hold the base model beside its adapter."""
    if (file := files.find(ADAPTER_CONFIG)) is None:
        return files, None
    settings = Settings(read_json(file), file)
    if files.repository is None and files.find(CONFIG) and any(map(files.find, WEIGHT_FILES)):
        return files, files
    name = settings.get("base_model_name_or_path", str)
    if name == files.name and files.find(CONFIG):
        return files, files
    try:
        base = Source.locate(name, settings.get("revision", str, None), access=files.access)
        if base.find(CONFIG) is None:
            raise CheckpointError(f"{base.name} is an adapter too")
    except GemcutError as error:
        raise CheckpointError(
            f"{files.name} is an adapter, and its base model cannot be opened ({error}); correct "
            f"`base_model_name_or_path` in {file}, or load the base and call its `load_adapter`"
        ) from error
    return base, files
