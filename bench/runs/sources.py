"""From a suite's `data` setting to its examples."""

from bench.core.examples import Source
from bench.images.data_sets import IMAGE_NAMES, load_image_set
from bench.settings import Settings


def load_source(settings: Settings) -> Source:
    if settings.modality == "text":
        from bench.text.source import load_text_source

        return load_text_source(settings)
    if settings.data in IMAGE_NAMES:
        settings.refuse_own_data_keys()
        return load_image_set(settings.data)
    from bench.images.own_data import load_user_images

    return load_user_images(settings)
