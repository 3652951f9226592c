"""From a suite's `data` setting to its examples."""

from bench.data.examples import Source
from bench.data.images import IMAGE_NAMES, load_image_set
from bench.settings import Settings


def load_source(settings: Settings) -> Source:
    if settings.modality == "text":
        from bench.data.texts import load_text_source

        return load_text_source(settings)
    if settings.data in IMAGE_NAMES:
        settings.refuse_own_data_keys()
        return load_image_set(settings.data)
    from bench.data.user_images import load_user_images

    return load_user_images(settings)
