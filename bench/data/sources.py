"""From a suite's `data` setting to its examples."""

from bench.data.examples import Source
from bench.data.images import IMAGE_NAMES, load_image_set
from bench.errors import BenchError
from bench.settings import Settings


def load_source(settings: Settings) -> Source:
    if settings.modality == "text":
        from bench.data.texts import load_text_source

        return load_text_source(settings)
    if settings.data in IMAGE_NAMES:
        for key in ("test_data", "input_columns", "label_column", "client_column", "image_size"):
            if getattr(settings, key) is not None:
                raise BenchError(f"{key} applies to your own data, and '{settings.data}' is built in.")
        return load_image_set(settings.data)
    from bench.data.user_images import load_user_images

    return load_user_images(settings)
